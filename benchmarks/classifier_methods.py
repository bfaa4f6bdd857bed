"""Trains every classification method briefly from one warm start, and prints their test scores.

    python benchmarks/classifier_methods.py DATA FOLDER [NAME ...]

A NAME is `cap` or an overlay in gin_configs/baselines; the default is all of them. Run it again to
go on where it stopped. All runs use sars_small_cap.gin.
"""

import json
import multiprocessing
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras_advrobust
from keras_advrobust import cli
from keras_advrobust.files import write_json

CLEAN_EPOCHS, WARM_UP_EPOCHS, METHOD_EPOCHS = 6, 24, 3
OVERLAYS = Path(__file__).parents[1] / "gin_configs/baselines"


def train_and_score(run: Path, data: str, overlays: Sequence[str], *params: str) -> dict[str, Any]:
    """Each run gets a process of its own: TensorFlow's traces would pile up in a shared one."""
    scores = run / "test.json"
    if not scores.exists():
        flags = [f"--gin_file={name}" for name in ("sars_small_cap", *overlays)]
        flags += [f"--gin_params={param}" for param in ("train.evaluations=1", *params)]
        process = multiprocessing.get_context("spawn").Process(
            target=_train_and_score, args=(run, data, flags, scores)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(process.exitcode)
    return json.loads(scores.read_bytes())


def _train_and_score(run: Path, data: str, flags: Sequence[str], scores: Path) -> None:
    if status := cli.main(["train", f"--data={data}", f"--model_dir={run}", *flags]):
        sys.exit(status)
    write_json(
        scores, keras_advrobust.load(run).evaluate(data, "test", attacks=["pgd"], budgets=[])
    )


def print_row(name: str, metrics: dict[str, Any]) -> None:
    cells = [
        "{:.1f} ({:.1f} to {:.1f})".format(
            *(100 * x for x in (each["balanced_accuracy"], *each["balanced_accuracy_interval"]))
        )
        for each in (metrics["clean"], metrics["attacks"]["pgd"])
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main(data: str, folder: str, *names: str) -> None:
    clean, warm = (Path(folder, name).resolve() for name in ("clean", "warm_start"))
    print("| Run | Clean | PGD-10 |\n|---|---|---|")
    metrics = train_and_score(clean, data, ["baselines/plain"], f"EPOCHS={CLEAN_EPOCHS}")
    print_row("Clean stage", metrics)
    params = f"INIT_FROM={str(clean)!r}", "Curriculum.clean_share=0", "Curriculum.fast_share=1"
    print_row("Warm start", train_and_score(warm, data, [], f"EPOCHS={WARM_UP_EPOCHS}", *params))
    for name in names or ["cap", *sorted(path.stem for path in OVERLAYS.glob("*.gin"))]:
        metrics = train_and_score(
            Path(folder, name),
            data,
            [] if name == "cap" else [f"baselines/{name}"],
            f"EPOCHS={METHOD_EPOCHS}",
            f"INIT_FROM={str(warm)!r}",
            f"Curriculum.clean_share={int(name == 'plain')}",
            "Curriculum.fast_share=0",
            *([f"ClassificationTask.helper_from={str(clean)!r}"] if name == "hat" else []),
        )
        print_row(f"`{name}`", metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
