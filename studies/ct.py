"""CAP against plain training, AT and TRADES on CT slices. Run again, it resumes.

    python studies/ct.py CT OUTPUT

CT holds sars_cov2/split_by_slice.csv, sars_cov2/split_by_block.csv and the class folders of
ucsd_test. `tuning` compares settings on the validation split, `results` attacks the test splits,
`longer` gives CAP 150 epochs, and `baselines` gives every method a few.
"""

from collections.abc import Iterable
from pathlib import Path

import runner
from runner import Metrics, Study, percent, print_table

CLEAN_EPOCHS, WARM_UP_EPOCHS, METHOD_EPOCHS, BASELINE_EPOCHS = 6, 24, 12, 3
BASE = "sars_small_cap.gin", "train.evaluations=1"
PLAIN = "baselines/plain.gin"
WARM_UP = "Curriculum.clean_share=0", "Curriculum.fast_share=1"
LAST_STAGE = "Curriculum.clean_share=0", "Curriculum.fast_share=0"
TEST_FLAGS = "--attacks=pgd,autoattack", "--queries=300", "--budgets="
TEST_COLUMNS = ["Clean", "PGD-10", "AutoAttack cut to 300 queries"]
OVERLAYS = Path(__file__).resolve().parents[1] / "gin_configs/baselines"


def cap(inner: str, beta: int) -> list[str]:
    return [f"CAP.inner_distance={inner!r}", f"CAP.beta={beta}"]


def trades(inner: str, beta: int) -> list[str]:
    return ["baselines/trades.gin", f"TRADES.inner_distance={inner!r}", f"TRADES.beta={beta}"]


GRID = ("kl", 5), ("ce", 5), ("ce", 2)
TUNED = {
    "at": ["baselines/at.gin"],
    **{f"trades_{inner}_{beta}": trades(inner, beta) for inner, beta in GRID},
    **{f"cap_{inner}_{beta}": cap(inner, beta) for inner, beta in GRID},
    "cap_ce_2_strong_noise": [*cap("ce", 2), "CAP.gamma=2e-3"],
}
METHODS = TUNED | {
    "plain": [],
    "filter": ["ablations/filter.gin", *cap("ce", 2)],
    "filter_noise": ["ablations/filter_noise.gin", *cap("ce", 2)],
}
LONGER = {
    "longer_32": [],
    "longer_64": ["IMAGE_SIZE=64"],
    "longer_64_flips": ["IMAGE_SIZE=64", "ClassificationTask.flip=True"],
}
# Each group is one report, and its first run is the baseline of the others.
GROUPS = {
    "slice_methods": ["trades_ce_2", "cap_ce_2", "trades_kl_5", "at", "plain"],
    "slice_ablation": ["trades_ce_2", "filter", "filter_noise"],
    "block_methods": ["plain", "cap_ce_2"],
}


def index(study: Study, split: str) -> Path:
    return study.data / "sars_cov2" / f"split_by_{split}.csv"


def warm_up(study: Study, split: str) -> None:
    clean, data = f"{split}_clean", index(study, split)
    study.train(clean, data, *BASE, PLAIN, f"EPOCHS={CLEAN_EPOCHS}")
    start = f"INIT_FROM={study.folder(clean)!r}"
    study.train(f"{split}_warm_start", data, *BASE, *WARM_UP, f"EPOCHS={WARM_UP_EPOCHS}", start)


def go_on(study: Study, run: str, epochs: int, settings: Iterable[str]) -> None:
    """Trains `run`, whose name starts with its split, from that split's warm start."""
    split = run.partition("_")[0]
    start = f"INIT_FROM={study.folder(f'{split}_warm_start')!r}"
    stages = [PLAIN] if run.endswith("_plain") else LAST_STAGE
    study.train(run, index(study, split), *BASE, *settings, *stages, f"EPOCHS={epochs}", start)


def train(study: Study, run: str) -> None:
    go_on(study, run, METHOD_EPOCHS, METHODS[run.partition("_")[2]])


def accuracies(metrics: Metrics) -> list[str]:
    scores = metrics["clean"], *metrics["attacks"].values()
    return [percent(x["balanced_accuracy"], x["balanced_accuracy_interval"]) for x in scores]


def gains(differences: Metrics) -> list[str]:
    scores = differences["clean"], *differences["attacks"].values()
    return [percent(**x["balanced_accuracy"], sign="+") for x in scores]


def score(study: Study, run: str, split: str, attacks: str) -> list[str]:
    flags = f"--split={split}", f"--attacks={attacks}", "--budgets="
    return accuracies(study.evaluate(f"{split}-{run}", [run], index(study, "slice"), *flags))


def validate(study: Study, run: str) -> list[str]:
    train(study, run)
    return score(study, run, "val", "pgd,apgd")


def tuning(study: Study) -> None:
    warm_up(study, "slice")
    rows = study.for_each(validate, (f"slice_{name}" for name in TUNED))
    print_table("Validation", ["Clean", "PGD-10", "APGD"], rows)


def runs_of(group: str) -> list[str]:
    return [f"{group.partition('_')[0]}_{name}" for name in GROUPS[group]]


def attack(study: Study, group: str) -> Metrics:
    split = group.partition("_")[0]
    shifted = [f"--shifted={study.data / 'ucsd_test'}"] if split == "block" else []
    return study.evaluate(group, runs_of(group), index(study, split), *TEST_FLAGS, *shifted)


def results(study: Study) -> None:
    study.for_each(warm_up, ["slice", "block"])
    study.for_each(train, (run for group in GROUPS for run in runs_of(group)))
    for group, metrics in study.for_each(attack, GROUPS).items():
        rows = {}
        for run, scores in metrics["models"].items():
            rows[run] = accuracies(scores)
            rows |= {f"{run} on {k}": accuracies(v) for k, v in scores.get("shifted", {}).items()}
        for run, differences in metrics["differences"].items():
            rows[f"{run} less {metrics['baseline']}"] = gains(differences)
        print_table(f"Test: {group}", TEST_COLUMNS, rows)


def try_longer(study: Study, run: str) -> list[str]:
    study.train(run, index(study, "slice"), "sars_longer_cap.gin", *LONGER[run])
    return score(study, run, "val", "pgd,apgd")


def longer(study: Study) -> None:
    rows = study.for_each(try_longer, LONGER)
    print_table("Validation: longer runs of CAP", ["Clean", "PGD-10", "APGD"], rows)
    run = "longer_32"
    rows = {run: accuracies(study.evaluate(run, [run], index(study, "slice"), *TEST_FLAGS))}
    print_table("Test: the best of them", TEST_COLUMNS, rows)


def try_baseline(study: Study, name: str) -> list[str]:
    run = f"slice_brief_{name}"
    settings = cap("ce", 5) if name == "cap" else [f"baselines/{name}.gin"]
    if name == "hat":
        settings.append(f"ClassificationTask.helper_from={study.folder('slice_clean')!r}")
    go_on(study, run, BASELINE_EPOCHS, settings)
    return score(study, run, "test", "pgd")


def baselines(study: Study) -> None:
    warm_up(study, "slice")
    rows = {run: score(study, run, "test", "pgd") for run in ("slice_clean", "slice_warm_start")}
    rows |= study.for_each(try_baseline, ["cap", *sorted(x.stem for x in OVERLAYS.glob("*.gin"))])
    print_table("Test: every method, briefly", ["Clean", "PGD-10"], rows)


if __name__ == "__main__":
    runner.main(__doc__, tuning, results, longer, baselines)
