"""Det-AdvProp against vanilla training and AutoAugment on BCCD. Run again, it resumes.

    python studies/bccd.py BCCD OUTPUT

`tuning` compares settings of D0 on the validation split, and `results` sweeps the test split.
`variants` trains a very small detector with each variant of the attack.
"""

import statistics

import runner
from runner import Metrics, Study, over_seeds, percent, print_table

SMALL = "IMAGE_SIZE=(192,256)", "EPOCHS=8", "EfficientDet.anchor_scale=3.0", "train.evaluations=2"
TINY = (
    *("EfficientDet.variant='tiny'", "EfficientDet.anchor_scale=3.0", "BACKBONE_WEIGHTS=None"),
    *("IMAGE_SIZE=(128,160)", "STEPS=200", "LEARNING_RATE=1e-2", "train.evaluations=1"),
)
VANILLA, NTG = ("bccd_vanilla.gin", *SMALL), ("bccd_ntg.gin", *SMALL)
TARGETED = "MaxMaxAttack.targeted=True"
HIGH_RATE = "Optimization.backbone_rate_factor=0.2"
AUTOAUGMENT = "variants/autoaugment.gin"
SECOND_STAGE = AUTOAUGMENT, "EPOCHS=3", "LEARNING_RATE=1.5e-3", "train.evaluations=1"
THEN_AUTOAUGMENT = "_then_autoaugment"

SETTINGS = {
    "vanilla": VANILLA,
    "vanilla_seed_1": (*VANILLA, "SEED=1"),
    "vanilla_seed_2": (*VANILLA, "SEED=2"),
    "vanilla_same_time": (*VANILLA, "EPOCHS=27"),
    "autoaugment": (*VANILLA, AUTOAUGMENT),
    "ntg": NTG,
    "ntg_seed_1": (*NTG, "SEED=1"),
    "ntg_seed_2": (*NTG, "SEED=2"),
    "ntg_epsilon_4": (*NTG, "EPSILON=4"),
    "ntg_moving_statistics": (*NTG, "MaxMaxAttack.batch_statistics=False"),
    "tg": (*NTG, TARGETED, "EPSILON=2"),
    "fast": (*NTG, "variants/fast.gin"),
}
AT_HIGH_RATE = {
    f"{name}_high_rate": (*SETTINGS[name], HIGH_RATE)
    for name in ("vanilla", "autoaugment", "ntg", "ntg_moving_statistics", "tg")
}
SETTINGS |= AT_HIGH_RATE
TUNED = (
    *("vanilla", "ntg", "ntg_epsilon_4", *AT_HIGH_RATE),
    *(f"{name}_high_rate{THEN_AUTOAUGMENT}" for name in ("vanilla", "ntg")),
)
TESTED = (
    *("vanilla", "vanilla_seed_1", "vanilla_seed_2", "ntg", "ntg_seed_1", "ntg_seed_2", "fast"),
    *("vanilla_same_time", "tg", "autoaugment", "ntg_then_autoaugment"),
)
NOISES = "gaussian_noise", "shot_noise", "impulse_noise"
OVERLAYS = "loc", "cls", "det", "3bn", "object_anchors", "single_bn", "fast"
VARIANTS = {
    "vanilla": ["bccd_vanilla.gin"],
    "ntg": ["bccd_ntg.gin"],
    "tg": ["bccd_ntg.gin", TARGETED],
    "two_steps": ["bccd_ntg.gin", "ATTACK_STEPS=2", "EPSILON=2"],
    **{name: ["bccd_ntg.gin", f"variants/{name}.gin"] for name in OVERLAYS},
}


def train(study: Study, run: str) -> None:
    first = run.removesuffix(THEN_AUTOAUGMENT)
    further = () if run == first else (*SECOND_STAGE, f"INIT_FROM={study.folder(first)!r}")
    study.train(run, study.data, *SETTINGS[first], *further)


def train_all(study: Study, runs: tuple[str, ...]) -> None:
    study.for_each(train, [run for run in runs if run in SETTINGS])
    study.for_each(train, [run for run in runs if run not in SETTINGS])


def validate(study: Study, run: str) -> list[str]:
    flags = "--split=val", "--corruptions=all", "--severities=3"
    metrics = study.evaluate(f"val-{run}", [run], study.data, *flags)
    return [percent(metrics["clean"]["AP"]), percent(metrics["corruptions"]["mean"])]


def sweep(study: Study, run: str) -> Metrics:
    metrics = study.evaluate(run, [run], study.data, "--corruptions=all", "--attacks=fgsm")
    corrupted = metrics["corruptions"]
    return {
        "AP": metrics["clean"]["AP"],
        "mPC": corrupted["mPC"],
        "rPC": corrupted["rPC"],
        "Noises": statistics.mean(corrupted["by_corruption"][name] for name in NOISES),
        "AP under FGSM": metrics["attacks"]["fgsm"]["AP"],
        **corrupted["by_corruption"],
    }


def tuning(study: Study) -> None:
    train_all(study, TUNED)
    print_table("Validation", ["AP", "Mean AP at severity 3"], study.for_each(validate, TUNED))


def results(study: Study) -> None:
    train_all(study, TESTED)
    recipes: dict[str, list[Metrics]] = {}
    for run, metrics in study.for_each(sweep, TESTED).items():
        recipes.setdefault(run.partition("_seed_")[0], []).append(metrics)
    columns = list(recipes["vanilla"][0])
    rows = {
        name: [over_seeds([100 * seed[column] for seed in seeds]) for column in columns]
        for name, seeds in recipes.items()
    }
    print_table("Test: the mean over seeds, with their range", columns, rows)


def try_variant(study: Study, name: str) -> list[str]:
    run = f"tiny_{name}"
    study.train(run, study.data, *VARIANTS[name], *TINY)
    metrics = study.evaluate(run, [run], study.data, "--attacks=fgsm")
    return [percent(metrics["clean"]["AP"]), percent(metrics["attacks"]["fgsm"]["AP"])]


def variants(study: Study) -> None:
    print_table("Variants", ["AP", "AP under FGSM"], study.for_each(try_variant, VARIANTS))


if __name__ == "__main__":
    runner.main(__doc__, tuning, results, variants)
