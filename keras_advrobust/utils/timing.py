"""Times a step. It needs only the standard library, so the peers' benchmarks use it too."""

import resource
import statistics
import sys
import time
from collections.abc import Callable

Step = Callable[[], dict[str, float]]
"""Returns its results as Python numbers, which also waits for the GPU to finish."""

_WARM_UP_STEPS = 2


def time_step(step: Step, repeats: int) -> dict[str, float | None]:
    """Returns the step's results, times and peak memory. With no repeats, it runs only once."""
    times = []
    for _ in range(_WARM_UP_STEPS + repeats if repeats else 1):
        start = time.perf_counter()
        results = step()
        times.append(time.perf_counter() - start)
    return {
        **results,
        "first_s": round(times[0], 2),
        "median_s": round(statistics.median(times[_WARM_UP_STEPS:]), 4) if repeats else None,
        "peak_mb": peak_mb(resource.getrusage(resource.RUSAGE_SELF)),
    }


def peak_mb(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
