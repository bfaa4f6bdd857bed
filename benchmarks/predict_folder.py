"""Prints the time that a folder takes in batches, and one file at a time.

python benchmarks/predict_folder.py RUN FOLDER [MAX_FILES]
"""

import json
import sys
import time
from pathlib import Path

from keras_advrobust.cli.process import prepare_process


def main(run: str, folder: str, max_files: str = "200") -> None:
    prepare_process()
    import keras_advrobust

    model = keras_advrobust.load(run)
    paths = model.find_inputs(Path(folder))[: int(max_files)]
    model.predict(paths[0])  # traces
    ways = {
        "in_batches": model.predict_files,
        "one_by_one": lambda files: map(model.predict, files),
    }
    for name, answers in ways.items():
        wall, cpu = time.perf_counter(), time.process_time()
        count = sum(1 for _ in answers(paths))
        seconds = {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
        print(json.dumps({"way": name, "answers": count} | seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
