"""The tables that the terminal and the report share."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from keras_advrobust.evaluation import Evaluation
from keras_advrobust.interfaces import Metrics

KeyPath = tuple[str, ...]

MOST_ABREAST = 2
"""More models than this do not fit side by side, in a table or as a chart's bands."""


@dataclasses.dataclass(frozen=True)
class TableCell:
    text: str
    interval: str = ""
    verdict: str = ""  # "best" of the models, or "better" or "worse" than the baseline beyond doubt
    heat: float | None = None  # 0 to 1 for a score, -1 to 1 for a difference


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    entries: Sequence[TableCell]
    is_total: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]  # the labels' column first
    rows: Sequence[Row]
    palette: str = "scores"  # of the entries' heat, or "differences"


def look_up(tree: Any, path: KeyPath) -> Any:
    """None if the path leads nowhere."""
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def format_value(value: object, sign: str = "") -> str:
    """Fractions appear as percentages, and a pair of them as an interval."""
    if isinstance(value, list):
        return " to ".join(format_value(end, sign) for end in value)
    if isinstance(value, float):
        return f"{100 * value:{sign}z.1f}"
    return "-" if value is None else str(value)


def difference_entry(difference: dict[str, Any], lower_is_better: bool = False) -> TableCell:
    value, interval = difference["value"], difference["interval"]
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    verdict = is_clear and ("better" if (interval[0] > 0) != lower_is_better else "worse")
    return TableCell(format_value(value, "+"), format_value(interval or "", "+"), verdict or "")


def side_by_side(
    evaluation: Evaluation,
    title: str,
    figures: Sequence[tuple[str, KeyPath]],
) -> Table:
    """Each labelled figure of every model, and its difference from the first model's."""
    names = list(evaluation.models)
    entries = {label: _entries(evaluation, path) for label, path in figures}
    if len(names) <= MOST_ABREAST:
        header = ["%", *names, *["difference"] * len(evaluation.differences)]
        return Table(title, header, [Row(*item) for item in entries.items()])
    labels = names + [f"{name} minus {names[0]}" for name in evaluation.differences]
    rows = zip(labels, zip(*entries.values(), strict=True), strict=True)
    return Table(title, ["%", *entries], [Row(*row) for row in rows])


def _entries(evaluation: Evaluation, path: KeyPath) -> list[TableCell]:
    """The models' values, then their differences."""
    lower_is_better = path[-1] in ("CCE", "ACE")
    values = {name: look_up(metrics, path) for name, metrics in evaluation.models.items()}
    defined = {value for value in values.values() if value is not None}
    best = (min if lower_is_better else max)(defined) if len(defined) > 1 else -1
    entries = []
    for name, value in values.items():
        interval = format_value(look_up(evaluation.models[name]["intervals"], path) or "")
        entries.append(TableCell(format_value(value), interval, "best" if value == best else ""))
    differences = (look_up(tree, path) for tree in evaluation.differences.values())
    return entries + [difference_entry(each, lower_is_better) for each in differences]


_SUMMARIES = {
    "CCE": "CCE, error when corrupted",
    "ACE": "ACE, error when also under {attack}",
    "mPC": "mPC, mean {score} when corrupted",
    "rPC": "rPC, share of clean {score} kept",
}
_FEW_UNITS = 20


def words(key: str) -> str:
    return key.replace("_", " ")


def main_score(evaluation: Evaluation) -> str:
    """Its name, to start a title with."""
    name = words(evaluation.plan.eval_spec.scores[0])
    return name[0].upper() + name[1:]


def first_model(evaluation: Evaluation) -> Metrics:
    """All models' figures have the same layout."""
    return next(iter(evaluation.models.values()))


def conditions(evaluation: Evaluation) -> dict[str, KeyPath]:
    """Where the full figures lie: each test set, clean and under each attack."""
    paths: dict[str, KeyPath] = {"Clean": ("clean",)}
    paths |= {str(cell): ("attacks", str(cell.attack)) for cell in evaluation.plan.attacked}
    return paths | {
        f"{name}, {label.replace('Clean', 'clean')}": ("shifted", name, *path)
        for name in first_model(evaluation).get("shifted", ())
        for label, path in paths.items()
    }


def headline(evaluation: Evaluation) -> Table:
    scores = evaluation.plan.eval_spec.scores
    main, (_, *harder) = scores[0], conditions(evaluation).items()
    figures: list[tuple[str, KeyPath]] = [(f"Clean {words(s)}", ("clean", s)) for s in scores]
    summary = first_model(evaluation).get("corruptions", {})
    attack = evaluation.plan.attack_on_corrupted()
    if summary.get("partial"):
        label = f"Partial sweep, mean {main} of {len(evaluation.plan.corrupted)} cells"
        figures.append((label, ("corruptions", "mean")))
        if "attacked" in summary:
            figures.append((f"{label}, under {attack}", ("corruptions", "attacked", "mean")))
    figures += [
        (label.format(score=main, attack=attack), ("corruptions", key))
        for key, label in _SUMMARIES.items()
        if key in summary
    ]
    for label, path in harder:
        shown = scores if path[-1] == "clean" else [main]
        figures += [(f"{label}, {words(score)}", (*path, score)) for score in shown]
    return side_by_side(evaluation, "Headline", figures)


def cautions(evaluation: Evaluation) -> Iterator[str]:
    """What a reader must know before quoting the figures."""
    metrics = first_model(evaluation)
    for name, part in {"the test set": metrics, **metrics.get("shifted", {})}.items():
        images, available = part["images"], part["available_images"]
        if images < available:
            yield f"A quick look: {images} of the {available} images of {name}."
        if limit := part["clean"].get("max_detections"):
            yield f"AP and AR on {name}, AR100 too, count up to {limit} detections an image."
        if 1 < part["independent_units"] < _FEW_UNITS:
            yield (
                f"The intervals on {name} rest on only {part['independent_units']} images or "
                "patients, and may be too narrow."
            )
    if look_up(metrics, ("corruptions", "partial")):
        yield (
            f"A partial sweep: {evaluation.plan.standard_count()} of the 75 cells. Its mean does "
            "not compare with published figures."
        )


def problems(evaluation: Evaluation) -> list[str]:
    """What is wrong with the data. Each names its model or set, unless it is common or the main."""
    models_of: dict[str, dict[str, None]] = {}
    for name, metrics in evaluation.models.items():
        shifted = {f"{title}: ": part for title, part in metrics.get("shifted", {}).items()}
        for prefix, part in {"": metrics, **shifted}.items():
            for problem in part.get("problems", ()):
                models_of.setdefault(prefix + problem, {})[name] = None
    return [
        problem if len(names) == len(evaluation.models) else f"{', '.join(names)}: {problem}"
        for problem, names in models_of.items()
    ]


def shifted_sizes(evaluation: Evaluation) -> str:
    """To follow the number of the main set's images."""
    shifted = first_model(evaluation).get("shifted", {})
    return "".join(f", {part['images']} of {name}" for name, part in shifted.items())


def grids(evaluation: Evaluation) -> dict[str, KeyPath]:
    """Where the sweeps lie: corrupted, and corrupted and then attacked."""
    plan, main = evaluation.plan, main_score(evaluation)
    paths: dict[str, KeyPath] = (
        {f"{main} when corrupted": ("corruptions",)} if plan.corrupted else {}
    )
    if attack := plan.attack_on_corrupted():
        paths[f"{main} when corrupted, under {attack}"] = ("corruptions", "attacked")
    return paths


def heat_maps(evaluation: Evaluation, path: KeyPath) -> list[Table]:
    """Corruption by severity for each model, and for each difference from the baseline."""
    main, grid = evaluation.plan.eval_spec.scores[0], look_up(first_model(evaluation), path)
    severities = list(grid["by_severity"])
    layout: dict[str, list[KeyPath]] = {
        name: [*(("cells", name, level, main) for level in severities), ("by_corruption", name)]
        for name in grid["cells"]
    } | {"mean": [*(("by_severity", level) for level in severities), ("mean",)]}

    def table(title: str, tree: Metrics, make: Callable[[Any], TableCell], palette: str) -> Table:
        rows = [
            Row(words(name), [make(look_up(tree, path + key)) for key in keys], name == "mean")
            for name, keys in layout.items()
        ]
        return Table(title, ["severity", *severities, "mean"], rows, palette)

    def score(value: float | None) -> TableCell:
        return TableCell(format_value(value), heat=value)

    def difference(figure: Metrics) -> TableCell:
        return dataclasses.replace(difference_entry(figure), interval="", heat=figure["value"])

    baseline = next(iter(evaluation.models))
    return [table(name, tree, score, "scores") for name, tree in evaluation.models.items()] + [
        table(f"{name} minus {baseline}", tree, difference, "differences")
        for name, tree in evaluation.differences.items()
    ]


def budgets(evaluation: Evaluation) -> list[Table]:
    plan, main = evaluation.plan, evaluation.plan.eval_spec.scores[0]
    if len(plan.curve) == len(plan.attacked):
        return []
    figures = [(str(c), ("budgets", str(c.attack), f"{c.epsilon:g}", main)) for c in plan.curve]
    return [side_by_side(evaluation, f"{main_score(evaluation)} against the budget", figures)]


def all_figures(evaluation: Evaluation) -> Iterator[Table]:
    """For each model, every figure of the task in every condition, and the same by study."""
    for name, metrics in evaluation.models.items():
        columns = {label: look_up(metrics, path) for label, path in conditions(evaluation).items()}
        yield _figures(name, columns)
        yield from _by_study(evaluation, name, metrics)
        for set_name, part in metrics.get("shifted", {}).items():
            yield from _by_study(evaluation, f"{name} on {set_name}", part)


def per_class(evaluation: Evaluation) -> Iterator[Table]:
    """A table for each condition, or with many models for each of its figures."""
    for label, path in conditions(evaluation).items():
        models = {n: look_up(tree, path)["per_class"] for n, tree in evaluation.models.items()}
        classes = next(iter(models.values()))
        keys = [key for key in next(iter(classes.values())) if key != "count"]
        for shown in [keys] if len(models) <= MOST_ABREAST else [[key] for key in keys]:
            columns = [(name, key) for key in shown for name in models]
            header = [f"{key}\n{name}" if len(models) > 1 else key for name, key in columns]
            rows = [
                Row(
                    item,
                    [TableCell(format_value(models[name][item][key])) for name, key in columns],
                )
                for item in classes
            ]
            yield Table(f"By class: {label}", ["%", *header], rows)


def confusion_matrices(evaluation: Evaluation) -> Iterator[Table]:
    """A row for each true class, shaded by the share of it that gets each answer."""
    for label, path in conditions(evaluation).items():
        for name, metrics in evaluation.models.items():
            figures = look_up(metrics, path)
            if matrix := figures.get("confusion_matrix"):
                rows = [
                    Row(item, [TableCell(str(n), heat=n / max(sum(counts), 1)) for n in counts])
                    for item, counts in zip(figures["per_class"], matrix, strict=True)
                ]
                yield Table(f"{name}: {label}", ["true \\ answer", *figures["per_class"]], rows)


def _by_study(evaluation: Evaluation, title: str, test_set: Metrics) -> Iterator[Table]:
    """One test set's table, unless that would only repeat its figures by slice."""
    clean = test_set["clean"].get("per_study")
    if clean and clean["count"] < test_set["clean"]["count"]:
        count = "1 study" if clean["studies"] == 1 else f"{clean['studies']} studies"
        if clean["count"] > clean["studies"]:
            count += f", scored as {clean['count']}, once for each label"
        attacked = {
            str(cell): test_set["attacks"][cell.attack]["per_study"]
            for cell in evaluation.plan.attacked
        }
        yield _figures(f"{title}, by study: {count}", {"Clean": clean} | attacked)


def _figures(title: str, columns: dict[str, Metrics]) -> Table:
    keys = [
        key
        for key, value in columns["Clean"].items()
        if isinstance(value, float | None) and not key.endswith("_interval")
    ]

    def entry(figures: Metrics, key: str) -> TableCell:
        return TableCell(
            format_value(figures[key]), format_value(figures.get(f"{key}_interval") or "")
        )

    rows = [Row(words(key), [entry(figures, key) for figures in columns.values()]) for key in keys]
    return Table(title, ["%", *columns], rows)
