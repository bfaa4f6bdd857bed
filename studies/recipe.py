"""finetune.gin against plain training for the same processor time. Run again, it resumes.

    python studies/recipe.py DATA OUTPUT

DATA holds the folders bccd, cards, kangaroo and blood_pbc. `ablation` takes parts out of the
recipe, and scores on validation splits and the validation corruptions. `results` sweeps the test
splits. `paper` compares exact Det-AdvProp with vanilla training for equal epochs.
"""

import runner
from runner import Metrics, Study, over_seeds, percent, print_table

# What the recipe makes of IMAGE_SIZE=224. Plain training is given the same.
CANVASES = {"bccd": (192, 256), "cards": (256, 192), "kangaroo": (192, 256)}
SHIFTED = {"bccd": "blood_pbc"}

# The steps are set for equal processor time, and the tables give the time that each run took.
RECIPE = "finetune.gin", "IMAGE_SIZE=224", "STEPS=340"
CONVERGED = "EPOCHS=30", "EfficientDet.anchor_scale=3.0"
TRAININGS = {
    "plain": ("finetune_vanilla.gin", "STEPS=1050"),
    "recipe": RECIPE,
    "no_attack": (*RECIPE, "DetAdvProp.attack=None", "STEPS=450", "DetectionTask.head_share=0.3"),
    "no_mosaic": (*RECIPE, "Augmentation.mosaic=0"),
    "paper_vanilla": ("finetune_vanilla.gin", *CONVERGED),
    "paper_exact": ("finetune_ntg.gin", *CONVERGED),
}
ABLATED = (
    *(f"{data}-{name}-0" for data in CANVASES for name in ("plain", "recipe", "no_attack")),
    "cards-no_mosaic-0",
)


def train(study: Study, run: str) -> None:
    """A run's name is SET-TRAINING-SEED. `head_stage` is the recipe, stopped after that stage."""
    data, training, seed = run.split("-")
    until = "Stage: detection" if training == "head_stage" else None
    config, *params = RECIPE if until else TRAININGS[training]
    canvas = [] if config == RECIPE[0] else [f"IMAGE_SIZE={CANVASES[data]}"]
    settings = config, *params, *canvas, f"SEED={seed}", "train.evaluations=2"
    study.train(run, study.data / data, *settings, until=until)


def validate(study: Study, run: str) -> list[str]:
    train(study, run)
    data = run.partition("-")[0]
    flags = "--split=val", "--corruptions=validation", "--severities=2,4", "--attacks=pgd"
    metrics = study.evaluate(f"val-{run}", [run], study.data / data, *flags, "--max_images=44")
    figures = (
        metrics["clean"]["AP"],
        metrics["corruptions"]["mean"],
        metrics["attacks"]["pgd"]["AP"],
    )
    shifted = ""
    if data in SHIFTED:
        other = study.evaluate(f"shifted-{run}", [run], study.data / SHIFTED[data], "--split=val")
        shifted = percent(other["clean"]["AP"])
    return [f"{study.minutes(run):.1f}", *map(percent, figures), shifted]


def sweep(study: Study, run: str) -> Metrics:
    train(study, run)
    data = run.partition("-")[0]
    shifted = [f"--shifted={study.data / SHIFTED[data]}"] if data in SHIFTED else []
    flags = "--corruptions=all", "--attacks=pgd", *shifted
    metrics = study.evaluate(run, [run], study.data / data, *flags)
    figures = {
        "Minutes": study.minutes(run),
        "AP": 100 * metrics["clean"]["AP"],
        "mPC": 100 * metrics["corruptions"]["mPC"],
        "PGD": 100 * metrics["attacks"]["pgd"]["AP"],
    }
    if shifted:
        (other,) = metrics["shifted"].values()
        figures["Shifted"] = 100 * other["clean"]["AP"]
    return figures


def print_means(title: str, figures: dict[str, Metrics]) -> None:
    """One row for the seeds of each set and training."""
    groups: dict[str, list[Metrics]] = {}
    for run, values in figures.items():
        groups.setdefault(run.rpartition("-")[0], []).append(values)
    columns = list(dict.fromkeys(name for values in figures.values() for name in values))
    rows = {
        name: [over_seeds([seed[column] for seed in seeds if column in seed]) for column in columns]
        for name, seeds in groups.items()
    }
    print_table(f"{title}: the mean over seeds, with their range", columns, rows)


def ablation(study: Study) -> None:
    columns = ["Minutes", "AP", "Validation corruptions", "PGD", "Shifted"]
    print_table("Validation", columns, study.for_each(validate, ABLATED))


def results(study: Study) -> None:
    runs = [
        f"{data}-{name}-{seed}"
        for seed in range(study.seeds)
        for data in CANVASES
        for name in ("plain", "recipe")
    ]
    print_means("Test", study.for_each(sweep, runs))
    stopped = [f"{data}-head_stage-0" for data in CANVASES]
    print_means("Test, after the head stage", study.for_each(sweep, stopped))


def paper(study: Study) -> None:
    print_means("Test", study.for_each(sweep, ["bccd-paper_exact-0", "bccd-paper_vanilla-0"]))


if __name__ == "__main__":
    runner.main(__doc__, ablation, results, paper)
