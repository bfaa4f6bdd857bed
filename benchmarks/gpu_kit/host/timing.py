"""Times our training steps and the PyTorch peers'. Run it again to finish what is left."""

import argparse
import collections
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from . import arrays
from .workers import Pool, Timings

Results = dict[str, dict[str, Timings]]
"""By case, and then by side: "ours", or a peer's workload with or without " compiled"."""

_PEER_WORKLOADS = {
    "vanilla": ["vanilla"],
    "det_advprop": ["det_advprop"],
    "cap": ["cap", "cap_lean"],
}


def check(pack: Path) -> None:
    import jax

    from .program import Program, device_name, turn_tf32_off

    turn_tf32_off()
    for folder in sorted((pack / "checks").iterdir()):
        before = arrays.draw(folder / "inputs.npz")
        state = jax.tree.map(jax.numpy.array, before)
        seen = arrays.observations(Program(folder)(state), before, state)
        arrays.compare(folder.name, seen, np.load(folder / "expected.npz"))
    print(f"The check passed on {device_name()}.")


def peer_trials(name: str, case: Timings) -> Iterator[Timings]:
    for workload in _PEER_WORKLOADS.get(case["workload"], []):
        for is_compiled in False, True:
            side = f"{workload} compiled" if is_compiled else workload
            backend = "inductor" if is_compiled else None
            yield case | {"case": name, "side": side, "workload": workload, "backend": backend}


def jobs_left(
    folders: list[Path], results: Results, work: Path, options: argparse.Namespace
) -> dict[str, list[list[str]]]:
    def is_left(name: str, side: str) -> bool:
        is_timed = "median_s" in results.get(name, {}).get(side, {})
        return not is_timed and bool(re.search(options.only, f"{name} {side}"))

    ours, trials = {}, collections.defaultdict(list)
    for folder in folders:
        case = json.loads((folder / "case.json").read_bytes())
        if is_left(folder.name, "ours"):
            paths = [str(folder), str(work)]
            ours[folder.name] = [
                ["xla_worker", "compile", *paths],
                ["xla_worker", "time", *paths, str(options.repeats)],
            ]
        for trial in peer_trials(folder.name, case):
            if is_left(folder.name, trial["side"]):
                if options.rehearse:  # effdet has no tiny detector, and kernels take long to make
                    trial |= {
                        "model": case["model"].replace("tiny", "d0"),
                        "backend": trial["backend"] and "aot_eager",
                    }
                trials["peer_{model}_{precision}_{batch}".format(**case)].append(trial)
    peers = {}
    for name, group in trials.items():
        group.sort(key=lambda trial: bool(trial["backend"]))
        peers[name] = [["peer_worker", str(work), str(options.repeats), json.dumps(group)]]
    return peers | ours  # the longest first


def table(folders: list[Path], results: Results) -> str:
    rows = [
        "| Case | Batch | Side | Compile, s | Step, ms | Peak GB | Ours is this many times as fast "
        "| Images a second | Cores that its input needs |",
        "|---" * 9 + "|",
    ]
    for folder in folders:
        case, sides = json.loads((folder / "case.json").read_bytes()), results.get(folder.name, {})
        ours = sides.get("ours", {}).get("median_s")
        for side, timings in sorted(sides.items(), key=lambda item: (item[0] != "ours", item[0])):
            if seconds := timings.get("median_s"):
                rate = case["batch"] / seconds
                cells = [folder.name, case["batch"], side, timings["compile_s"]]
                cells += [f"{1000 * seconds:.1f}", f"{timings['peak_mb'] / 1024:.1f}"]
                cells += [f"{seconds / ours:.2f}" if ours and side != "ours" else "", f"{rate:.0f}"]
                cells += [f"{rate / case['input_images_per_core']:.1f}" if side == "ours" else ""]
                rows.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(rows) + "\n"


def main(pack: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare steps with TensorFlow's")
    parser.add_argument("--output", type=Path, default=pack / "results")
    parser.add_argument("--only", default="", help="a regular expression to find in 'CASE SIDE'")
    parser.add_argument("--seconds", type=float, default=520, help="stop after this long")
    parser.add_argument("--repeats", type=int, default=7, help="timed steps")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="compiling at once")
    parser.add_argument("--rehearse", action="store_true", help="run the check's small cases")
    options = parser.parse_args()
    if options.check:
        return check(pack)

    kind = "checks" if options.rehearse else "cases"
    folders, work = sorted((pack / kind).iterdir()), pack / "work" / kind
    for folder in work, options.output:
        folder.mkdir(parents=True, exist_ok=True)
    journal = work / "reports.jsonl"
    journal.touch()

    def results() -> Results:
        merged: Results = collections.defaultdict(lambda: collections.defaultdict(dict))
        for timings in map(json.loads, journal.read_text().splitlines()):
            merged[timings.pop("case")][timings.pop("side")] |= timings
        return merged

    def write_results() -> Results:
        merged = results()
        (options.output / "timing.json").write_text(json.dumps(merged, indent=1))
        return merged

    def on_report(timings: Timings) -> None:
        with journal.open("a") as file:
            print(json.dumps(timings), file=file)
        write_results()

    jobs = jobs_left(folders, results(), work, options)
    Pool(pack, work, on_report).run(jobs, options.workers, options.seconds)
    final = write_results()
    text = table(folders, final)
    (options.output / "timing.md").write_text(text)
    print(text)
    if left := jobs_left(folders, final, work, options):
        sys.exit(f"Not finished: {', '.join(left)}. The same command goes on with them.")
    return None
