"""Runs a study's commands side by side, each on one thread, and skips those that have finished."""

import argparse
import dataclasses
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

TOOLS = Path(__file__).resolve().parents[1] / "tools"
_ONE_THREAD = dict.fromkeys(["TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"], "1")

Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """Keeps runs, their scores and what they print in `output`: runs/, scores/ and logs/."""

    data: Path
    output: Path
    jobs: int = 2
    seeds: int = 3

    def folder(self, run: str) -> str:
        return str(self.output / "runs" / run)

    def train(self, run: str, data: Path, *settings: str, until: str | None = None) -> None:
        """Each setting is a gin file or a binding. The run is stopped when it prints `until`."""
        flags = [f"--gin_{'file' if x.endswith('.gin') else 'params'}={x}" for x in settings]
        paths = f"--data={data}", f"--model_dir={self.folder(run)}"
        self.command(run, "train", *paths, *flags, until=until)

    def evaluate(self, name: str, runs: Iterable[str], data: Path, *flags: str) -> Metrics:
        """Returns metrics.json. The first run is the baseline of its differences."""
        scores = self.output / "scores" / name
        models = [f"--model_dir={self.folder(run)}" for run in runs]
        self.command(name, "evaluate", *models, f"--data={data}", f"--output={scores}", *flags)
        return json.loads((scores / "metrics.json").read_bytes())

    def minutes(self, run: str) -> float:
        """The processor time of a run's `train` commands, start-up and validation included."""
        seconds = (self.output / "logs" / f"train-{run}.seconds").read_text(encoding="utf-8")
        return sum(map(float, seconds.split())) / 60

    def for_each(self, job: Callable[["Study", str], Any], names: Iterable[str]) -> dict[str, Any]:
        names = list(names)
        with ThreadPoolExecutor(self.jobs) as pool:
            return dict(zip(names, pool.map(lambda name: job(self, name), names), strict=True))

    def command(self, name: str, tool: str, *flags: str, until: str | None = None) -> None:
        log, done = (self.output / "logs" / f"{tool}-{name}.{end}" for end in ("log", "done"))
        line = shlex.join(flags)
        if done.exists() and done.read_text(encoding="utf-8") == line:
            return
        print(f"{tool} {name}", file=sys.stderr)
        log.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, str(TOOLS / f"{tool}.py"), *flags]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=os.environ | _ONE_THREAD
        )
        assert process.stdout is not None
        is_stopped = False
        with log.open("ab", buffering=0) as file, process.stdout as output:
            for printed in output:
                file.write(printed)
                if is_stopped := bool(until and until.encode() in printed):
                    os.kill(process.pid, signal.SIGKILL)
                    break
        _, process.returncode, usage = os.wait4(process.pid, 0)
        with log.with_suffix(".seconds").open("a", encoding="utf-8") as file:
            print(usage.ru_utime + usage.ru_stime, file=file)
        if process.returncode and not is_stopped:
            sys.exit(f"{tool} {name} did not finish. See {log}.")
        done.write_text(line, encoding="utf-8")


def main(description: str | None, *parts: Callable[[Study], None]) -> None:
    names = [part.__name__ for part in parts]
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, formatter_class=formatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", choices=names, help="One part of the study. Default: all.")
    parser.add_argument("--jobs", type=int, default=2, help="Commands at a time; 3 GB each.")
    parser.add_argument("--seeds", type=int, default=3, help="For recipe.py's results.")
    options = parser.parse_args()
    study = Study(options.data.resolve(), options.output.resolve(), options.jobs, options.seeds)
    for part in parts:
        if options.only in (None, part.__name__):
            part(study)


def print_table(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    named = ([f"`{name}`", *cells] for name, cells in rows.items())
    lines = ["Run", *columns], ["---"] * (1 + len(columns)), *named
    print(title, "", *(f"| {' | '.join(cells)} |" for cells in lines), "", sep="\n", flush=True)


def percent(value: float, interval: Iterable[float] = (), sign: str = "") -> str:
    ends = " to ".join(percent(end, sign=sign) for end in interval)
    return f"{100 * value:{sign}.1f}" + (f" ({ends})" if ends else "")


def over_seeds(values: Sequence[float]) -> str:
    """The mean, and the range of several. Empty for none."""
    spread = f" ({min(values):.1f} to {max(values):.1f})" if values[1:] else ""
    return f"{statistics.mean(values):.1f}{spread}" if values else ""
