"""Times a step. It needs only the standard library, so the peers' benchmarks use it too."""

import resource
import statistics
import sys
import time
from collections.abc import Callable

Step = Callable[[], dict[str, float]]
"""Returns plain numbers about its outcome, which also makes a GPU finish its work."""

_WARM_UP_STEPS = 2


def time_step(step: Step, repeats: int) -> dict[str, float | None]:
    """The figures of a benchmark's JSON line. With no repeats, only the first step is taken."""
    times = []
    for _ in range(_WARM_UP_STEPS + repeats if repeats else 1):
        start = time.perf_counter()
        outcome = step()
        times.append(time.perf_counter() - start)
    return {
        **outcome,
        "first_s": round(times[0], 2),
        "median_s": round(statistics.median(times[_WARM_UP_STEPS:]), 4) if repeats else None,
        "peak_mb": peak_mb(resource.getrusage(resource.RUSAGE_SELF)),
    }


def peak_mb(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
