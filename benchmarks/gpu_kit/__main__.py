"""Builds the GPU kit, or turns the CAP pack's results into a run folder. See docs/gpu.md.

    python -m benchmarks.gpu_kit build KIT --photographs=COCO --slices=split_by_slice.csv
    python -m benchmarks.gpu_kit collect RESULTS --method=cap --model_dir=runs/cap_deit

A build keeps the parts that KIT has already, so delete KIT after changing the code.
"""

import argparse
import functools
import re
import sys
from pathlib import Path

from keras_advrobust.cli.process import prepare_process
from keras_advrobust.errors import UserError


def build(options: argparse.Namespace) -> None:
    from . import cap_pack, timing_pack
    from .lowering import finish_pack

    def is_left(last_file: Path) -> bool:
        part = last_file.parent.relative_to(options.kit)
        if last_file.exists() or not re.search(options.only, str(part)):
            return False
        print(f"Lowering {part}.", flush=True)
        return True

    timing, cap = options.kit / "timing", options.kit / "cap"
    rate = functools.cache(
        functools.partial(timing_pack.input_rate, options.photographs, options.slices)
    )
    for kind, cases in ("checks", timing_pack.CHECKS), ("cases", timing_pack.CASES):
        for case in cases:
            if is_left((folder := timing / kind / case.name) / "case.json"):
                timing_pack.write_case(folder, case, rate(case.model, case.size), kind == "checks")
    for method in cap_pack.METHODS:
        if is_left(cap / method / "run.json"):
            cap_pack.write_method(cap, method, options.slices, options.gin_params)
    if timing.exists():
        timing_pack.add_peer_packages(timing)
        finish_pack(timing, "timing")
    if cap.exists():
        finish_pack(cap, "cap")


def collect(options: argparse.Namespace) -> None:
    from .cap_pack import write_run_folder

    write_run_folder(options.results, options.method, options.model_dir)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    building, collecting = commands.add_parser("build"), commands.add_parser("collect")
    building.set_defaults(command=build)
    building.add_argument("kit", type=Path)
    building.add_argument("--photographs", type=Path, required=True, help="a detection set")
    building.add_argument("--slices", type=Path, required=True, help="a CT set with a test split")
    building.add_argument("--only", default="", help="a regular expression for the parts' folders")
    building.add_argument("--gin_params", action="append", default=[], help="for the CAP pack")
    collecting.set_defaults(command=collect)
    collecting.add_argument("results", type=Path)
    collecting.add_argument("--method", default="cap")
    collecting.add_argument("--model_dir", type=Path, required=True)
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_options()
    prepare_process()
    try:
        arguments.command(arguments)
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
