"""Times each feature by its command and from Python, on small and large inputs, as table rows.

    python benchmarks/go_wide.py --detector=RUN --boxes=BCCD --photos=FOLDER \\
        --classifier=RUN --slices=INDEX.csv --volume=CT.nii.gz [ROW ...]

A ROW selects those whose names start with it, and needs only its own inputs. Every job has a
process of its own, and its time includes the imports and the tracing.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from compare_with_peer import ROOT, table_head, table_row, timings_of

from keras_advrobust.utils.timing import peak_mb

COLUMNS = "Job", "By", "Seconds", "Peak GB", "Seconds for each further step"
STEPS = 6
STEP_FLAGS = {
    "step_d0_3_classes": ["--classes=3"],
    "step_d0_90_classes": [],
    "step_d2": ["--model=d2"],
    "step_d4": ["--model=d4"],
    "step_retinanet": ["--model=retinanet"],
}

Cells = tuple[str, ...]


def tool(name: str, **flags: Any) -> list[str]:
    words = (f"--{flag}={value}" for flag, value in flags.items())
    return [sys.executable, str(ROOT / "tools" / f"{name}.py"), *words]


def python_job(name: str, *arguments: Any) -> list[str]:
    script = ROOT / "benchmarks" / "python_jobs.py"
    return [sys.executable, str(script), name, json.dumps(arguments, default=str)]


def seconds_and_peak(command: list[str]) -> Cells:
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return f"{time.perf_counter() - started:.1f}", f"{peak_mb(usage) / 1024:.1f}"


def both_ways(command: list[str], job: list[str]) -> Iterator[Cells]:
    yield "command", *seconds_and_peak(command), ""
    yield "Python", *seconds_and_peak(job), ""


def det_advprop_step(flags: list[str], _: Path) -> Iterator[Cells]:
    timings = timings_of([*tool("benchmark", batch=1, repeats=1), "det_advprop", *flags])
    first, peak = timings["first_s"], timings["peak_mb"] / 1024
    yield "first step, batch 1", f"{first:.1f}", f"{peak:.1f}", f"{timings['median_s']:.2f}"


def training(options: argparse.Namespace, out: Path) -> Iterator[Cells]:
    """D0 with Det-AdvProp at batch 4. Both ways leave TensorBoard events, which hold the times."""
    params = f"STEPS={STEPS}", "BATCH_SIZE=4", f"BACKBONE_WEIGHTS={options.weights!r}"
    train = tool("train", gin_file="d0_ntg.gin", data=options.boxes, model_dir=out / "command")
    ways = {
        "command": [*train, *(f"--gin_params={p}" for p in (*params, "train.evaluations=1"))],
        "fit": python_job("fit", options.boxes, options.weights, STEPS, out / "fit"),
    }
    for way, command in ways.items():
        started = time.time()
        _, peak = seconds_and_peak(command)
        steps = timings_of(python_job("step_times", out / way / "train"))
        first, further = steps["first_ended_at"] - started, steps["median_s"]
        yield f"{way}, to the end of its first step", f"{first:.1f}", peak, f"{further:.2f}"


def evaluation(run: Path, data: Path, request: dict[str, Any], out: Path) -> Iterator[Cells]:
    flags = {k: ",".join(map(str, v)) if isinstance(v, list) else v for k, v in request.items()}
    command = tool("evaluate", model_dir=run, data=data, output=out, **flags)
    return both_ways(command, python_job("evaluate", run, data, request))


def prediction(run: Path, source: Path, out: Path) -> Iterator[Cells]:
    """The command also draws its pictures."""
    command = tool("predict", model_dir=run, input=source, output=out / "predictions")
    return both_ways(command, python_job("predict", run, source))


def volume(options: argparse.Namespace, slices: int, out: Path) -> Iterator[Cells]:
    resampled = out / "volume.nii.gz"
    subprocess.check_call(python_job("resample", options.volume, resampled, slices))
    return prediction(options.classifier, resampled, out)


def export(run: Path, out: Path) -> Iterator[Cells]:
    return both_ways(tool("export", model_dir=run, output=out), python_job("export", run, out))


def rows(options: argparse.Namespace) -> dict[str, Callable[[Path], Iterator[Cells]]]:
    """Each is given an empty folder."""
    on_boxes = functools.partial(evaluation, options.detector, options.boxes)
    sweep = {"max_images": 4, "corruptions": ["all"], "severities": [3]}
    return {
        **{name: functools.partial(det_advprop_step, flags) for name, flags in STEP_FLAGS.items()},
        "train_d0": functools.partial(training, options),
        "evaluate_4_images": functools.partial(on_boxes, {"max_images": 4}),
        "evaluate_test_split": functools.partial(on_boxes, {}),
        "evaluate_4_images_15_corruptions": functools.partial(on_boxes, sweep),
        "evaluate_ct_pgd": functools.partial(
            evaluation, options.classifier, options.slices, {"attacks": ["pgd"]}
        ),
        "predict_image": lambda out: prediction(
            options.detector, min(options.photos.glob("*.jpg")), out
        ),
        "predict_folder": functools.partial(prediction, options.detector, options.photos),
        "volume_30_slices": functools.partial(volume, options, 30),
        "volume_300_slices": functools.partial(volume, options, 300),
        "export_detector": functools.partial(export, options.detector),
        "export_classifier": functools.partial(export, options.classifier),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[""])
    for name in "detector", "boxes", "photos", "classifier", "slices", "volume":
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--weights", default="efficientnet_b0.ra_in1k", help="D0's backbone")
    options = parser.parse_args()
    print(table_head(*COLUMNS))
    for name, measure in rows(options).items():
        if name.startswith(tuple(options.rows)):
            with tempfile.TemporaryDirectory() as folder:
                for cells in measure(Path(folder)):
                    print(table_row(f"`{name}`", *cells), flush=True)


if __name__ == "__main__":
    main()
