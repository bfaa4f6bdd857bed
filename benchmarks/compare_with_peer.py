"""Times a workload here and in a peer, in turns, and prints the ratio of their medians.

    python benchmarks/compare_with_peer.py --peer='PYTHON PEER_SCRIPT' det_advprop --batch=4

The peer's command gets the same arguments, and must print a JSON line as tools/benchmark.py does.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[1] / "tools" / "benchmark.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--peer", required=True, type=shlex.split)
    parser.add_argument("--rounds", type=int, default=3)
    options, workload = parser.parse_known_args()
    commands = {"ours": [sys.executable, str(BENCHMARK)], "peer": options.peer}
    medians: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():
            line = subprocess.check_output([*command, *workload], text=True).splitlines()[-1]
            print(name, line, flush=True)
            medians[name].append(json.loads(line)["median_s"])
    ratio = statistics.median(medians["peer"]) / statistics.median(medians["ours"])
    print(f"{ratio:.2f} times as fast as the peer")


if __name__ == "__main__":
    main()
