"""Times one of our workloads in turns with its rivals, and prints a table row for each.

    python benchmarks/compare_with_peer.py cap --batch=8 --peer_python=PEERS/bin/python \\
        --against=peer --against=peer:cap_lean

A rival is `peer` (see torch_peer), `foolbox` or `art` (see pgd_libraries.py), or `ours`. A colon
gives it another workload, and flags of its own may follow, as in --against='peer --workers=3'.
Anything else is a command that prints a JSON line as tools/benchmark.py does. Every command gets
the workload and the flags not listed here. With --repeats=0, first steps are compared.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
COLUMNS = "Workload", "Against", "Seconds", "Its seconds", "Times as fast", "Peak GB", "Its peak"

Timings = dict[str, Any]


def contenders(peer_python: str) -> dict[str, list[str]]:
    libraries = [sys.executable, str(ROOT / "benchmarks" / "pgd_libraries.py")]
    return {
        "ours": [sys.executable, str(ROOT / "tools" / "benchmark.py")],
        "peer": [peer_python, "-m", "benchmarks.torch_peer"],
        "foolbox": [*libraries, "foolbox"],
        "art": [*libraries, "art"],
    }


def timings_of(command: list[str]) -> Timings:
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": path})
    return json.loads(output.splitlines()[-1])


def table_row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(*columns: str) -> str:
    return f"{table_row(*columns)}\n{'|---' * len(columns)}|"


def _command(rival: str, workload: str, flags: list[str], peer_python: str) -> list[str]:
    first, *rest = shlex.split(rival)
    name, _, own_workload = first.partition(":")
    if program := contenders(peer_python).get(name):
        return [*program, own_workload or workload, *flags, *rest]
    return [first, *rest, workload, *flags]


def _seconds(rounds: list[Timings]) -> list[float]:
    return [timings["median_s"] or timings["first_s"] for timings in rounds]


def _compared(ours: list[Timings], theirs: list[Timings]) -> list[str]:
    """The cells: medians over the rounds, each with its range in brackets."""
    our_times, their_times = _seconds(ours), _seconds(theirs)
    ratios = [their / our for our, their in zip(our_times, their_times, strict=True)]
    middles = [statistics.median(our_times), statistics.median(their_times)]
    middles.append(middles[1] / middles[0])
    return [
        f"{middle:.3g} ({min(values):.3g}\N{EN DASH}{max(values):.3g})"
        for middle, values in zip(middles, (our_times, their_times, ratios), strict=True)
    ] + [f"{max(each['peak_mb'] for each in side) / 1024:.1f}" for side in (ours, theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("workload")
    parser.add_argument("--against", action="append", help="default: peer. Repeat it for more")
    parser.add_argument("--peer_python", default=sys.executable, help="the Python that has torch")
    parser.add_argument("--rounds", type=int, default=3)
    options, flags = parser.parse_known_args()
    rivals = options.against or ["peer"]
    results: dict[str, list[Timings]] = {name: [] for name in ("ours", *rivals)}
    for _ in range(options.rounds):
        for name, rounds in results.items():
            rounds.append(timings_of(_command(name, options.workload, flags, options.peer_python)))
            print(name, json.dumps(rounds[-1]), file=sys.stderr)
    print(table_head(*COLUMNS))
    title = f"`{shlex.join([options.workload, *flags])}`"
    for rival in rivals:
        print(table_row(title, rival, *_compared(results["ours"], results[rival])))


if __name__ == "__main__":
    main()
