"""benchmark WORKLOAD: times a step on random images, and prints one line of JSON.

The workloads are det_advprop, det_advprop_fast, vanilla, detect, cap and pgd.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable

from absl import flags

from keras_advrobust.errors import UserError

POSITIONAL_ARGUMENTS = 1


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string(
        "model",
        None,
        "d0 (the default) to d7; visformer_tiny (the default) or deit_tiny_patch16_224.",
        values,
    )
    flags.DEFINE_integer("batch", 4, "Images in a step.", 1, None, values)
    flags.DEFINE_integer("classes", 90, "The detector's classes.", 1, None, values)
    flags.DEFINE_integer("size", None, "The images' side. Default: the model's.", 32, None, values)
    text = "Timed steps, after two that warm up. 0 takes a single step, for its memory."
    flags.DEFINE_integer("repeats", 5, text, 0, None, values)
    flags.DEFINE_integer("micro_batch", None, "Training: as MICRO_BATCH_SIZE.", 1, None, values)
    flags.DEFINE_bool("recompute", False, "Training: as RECOMPUTE.", values)
    flags.DEFINE_string("precision", "float32", "Training: as PRECISION.", values)


def run(values: flags.FlagValues, workload: str) -> None:
    from keras_advrobust.cli.workloads import WORKLOADS, Settings
    from keras_advrobust.training import Execution

    if workload not in WORKLOADS:
        raise UserError(f"There is no workload '{workload}', only {', '.join(WORKLOADS)}.")
    execution = Execution(values.precision, values.micro_batch, values.recompute)
    settings = Settings(values.model, values.batch, values.classes, values.size, execution)
    step = WORKLOADS[workload](settings)
    times = [_seconds(step) for _ in range(values.repeats + 2 if values.repeats else 1)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {
        "first_s": round(times[0], 2),
        "median_s": round(statistics.median(times[2:]), 4) if values.repeats else None,
        "peak_mb": peak >> (20 if sys.platform == "darwin" else 10),
    }
    print(json.dumps({"workload": workload, **values.flag_values_dict(), **figures}))


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
