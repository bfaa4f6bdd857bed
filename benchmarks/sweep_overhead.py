"""Prints a full sweep's time over that of its inference alone, and its memory as it proceeds.

    python benchmarks/sweep_overhead.py DETECTOR_RUN DATA [MAX_IMAGES]

Inference alone is 76 passes over the clean images, with nothing scored: the first with its tracing,
and the others at the median of a few. The sweep also opens the data, corrupts, scores, resamples
and caches its results.
"""

import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from keras_advrobust.cli.process import prepare_process

_CONDITIONS, _PASSES = 76, 5
_MEMORY_AFTER = (1, 16, 31, 46, 61, 76)


def seconds(function: Callable[[], object]) -> np.ndarray:
    """Wall-clock time, and CPU time."""
    start = np.array([time.perf_counter(), time.process_time()])
    function()
    return np.array([time.perf_counter(), time.process_time()]) - start


def main(run: str, data: str, max_images: str | None = None) -> None:
    prepare_process()
    import keras_advrobust
    from keras_advrobust.detection.evaluator import DetectionEvaluator
    from keras_advrobust.evaluation import Request, evaluate
    from keras_advrobust.evaluation.jobs import limit_images
    from keras_advrobust.interfaces import Condition, EvalData

    detector, limit = keras_advrobust.load(run), int(max_images) if max_images else None
    score, peaks = DetectionEvaluator.score, []

    def score_and_note_memory(*arguments: Any) -> Any:
        result = score(*arguments)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
        return result

    request = Request(data, corruptions="all", max_images=limit)
    watching = mock.patch.object(DetectionEvaluator, "score", score_and_note_memory)
    with tempfile.TemporaryDirectory() as cache, watching:
        sweep = seconds(lambda: evaluate({"model": detector}, request, Path(cache)))

    evaluator: Any = limit_images(
        detector.make_evaluator(EvalData(data, trained_on=detector.trained_on)), limit
    )
    first, *others = (
        seconds(lambda: list(evaluator.predict_all(Condition()))) for _ in range(1 + _PASSES)
    )
    inference = first + (_CONDITIONS - 1) * np.median(others, 0)
    summary = {
        "images": len(evaluator.keys),
        "sweep_s": round(sweep[0], 1),
        "inference_s": round(inference[0], 1),
        "ratio": round(sweep[0] / inference[0], 3),
        "cpu_time_ratio": round(sweep[1] / inference[1], 3),
        "peak_mb_after_cells": {count: peaks[count - 1] for count in _MEMORY_AFTER},
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
