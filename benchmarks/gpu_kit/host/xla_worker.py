"""`compile FOLDER WORK` compiles one of our steps, and `time FOLDER WORK REPEATS` times it."""

import collections
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import jax

from keras_advrobust.utils.timing import Step, time_step

from . import arrays
from .program import Program, device_name
from .workers import DeviceLock, Timings, others_paused, report

_KERNELS_LISTED = 25


def compile_step(folder: Path, compiled: Path) -> Timings:
    # The default allocator would keep the memory that tuning took, while others need it.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    device, start = device_name(), time.perf_counter()
    program = Program(folder)
    seconds = time.perf_counter() - start
    program.save(compiled)
    return {"device": device, "compile_s": round(seconds, 1), "peak_mb": program.peak_bytes() >> 20}


def time_compiled_step(folder: Path, compiled: Path, repeats: int) -> Timings:
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
    program, values = Program(folder, compiled), arrays.draw(folder / "inputs.npz")
    lock = DeviceLock(compiled.parent)
    lock.acquire()
    state = jax.device_put(values)

    def step() -> dict[str, float]:
        return {"loss": float(program(state)["loss"])}

    step()
    with others_paused():
        timings = time_step(step, repeats)
        kernels = profile(step)
    if not math.isfinite(timings["loss"] or 0):
        sys.exit("The loss is not finite, so the time says nothing about training.")
    report({"case": folder.name, "side": "ours", "median_s": timings["median_s"]} | kernels)
    os._exit(0)  # frees the memory along with the lock


def profile(step: Step) -> Timings:
    """One step's milliseconds on a GPU, for the costliest kinds of kernel."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            step()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in trace.planes if plane.name.startswith("/device:GPU")]
    streams = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    events = [event for stream in streams for event in stream.events]
    totals: dict[str, float] = collections.defaultdict(float)
    for event in events:
        totals[re.sub(r"(_+\d+)+$", "", event.name)[:100]] += event.duration_ns / 1e6
    costliest = sorted(totals.items(), key=lambda item: -item[1])[:_KERNELS_LISTED]
    return {
        "launches": len(events),
        "kernels_total_ms": round(sum(totals.values()), 2),
        "kernels_ms": {name: round(total, 2) for name, total in costliest},
    }


if __name__ == "__main__":
    action, folder, work = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    compiled = work / f"{folder.name}.compiled"
    if action == "time":
        time_compiled_step(folder, compiled, int(sys.argv[4]))
    elif not compiled.exists():
        report({"case": folder.name, "side": "ours"} | compile_step(folder, compiled))
