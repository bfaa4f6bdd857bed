"""benchmark WORKLOAD: times det_advprop, vanilla, detect, cap or pgd on random images, as JSON."""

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
    flags.DEFINE_integer("repeats", 5, "Timed steps, after two that warm up.", 1, None, values)


def run(values: flags.FlagValues, workload: str) -> None:
    from keras_advrobust.cli.workloads import WORKLOADS

    if workload not in WORKLOADS:
        raise UserError(f"There is no workload '{workload}', only {', '.join(WORKLOADS)}.")
    settings = {name: values[name].value for name in ("model", "batch", "classes", "size")}
    step = WORKLOADS[workload](**settings)
    first, _, *times = (_seconds(step) for _ in range(values.repeats + 2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = {
        "first_s": round(first, 2),
        "median_s": round(statistics.median(times), 4),
        "peak_mb": peak >> (20 if sys.platform == "darwin" else 10),
    }
    print(json.dumps({"workload": workload, **settings, "repeats": values.repeats, **figures}))


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
