"""The tables of the terminal and the report. One whose metrics a task lacks is left out."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from keras_advrobust.evaluation import Evaluation
from keras_advrobust.interfaces import Metrics

KeyPath = tuple[str, ...]
"""The keys that lead to a value in nested metrics."""

MAX_SIDE_BY_SIDE = 2
"""More models than this do not fit side by side, in a table or as a chart's bands."""

_SUMMARIES = {
    "CCE": "CCE, error when corrupted",
    "ACE": "ACE, error when also under {attack}",
    "mPC": "mPC, mean {score} when corrupted",
    "rPC": "rPC, fraction of clean {score} kept",
}
_MIN_UNITS_FOR_INTERVALS = 20


@dataclasses.dataclass(frozen=True)
class TableCell:
    text: str
    interval: str = ""
    highlight: str = ""  # "best" of the models, or significantly "better" or "worse" than the first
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


def look_up(metrics: Any, path: KeyPath) -> Any:
    """The value at `path`, or None if there is none."""
    for key in path:
        metrics = metrics.get(key) if isinstance(metrics, dict) else None
    return metrics


def with_spaces(key: str) -> str:
    return key.replace("_", " ")


def main_score(evaluation: Evaluation) -> str:
    """The main score's name, capitalised."""
    name = with_spaces(evaluation.plan.eval_spec.scores[0])
    return name[0].upper() + name[1:]


def first_model(evaluation: Evaluation) -> Metrics:
    """All models' metrics have the same layout."""
    return next(iter(evaluation.models.values()))


def condition_paths(evaluation: Evaluation) -> dict[str, KeyPath]:
    """The paths of the full metrics by label: each test set, clean and under each attack."""
    paths: dict[str, KeyPath] = {"Clean": ("clean",)}
    paths |= {str(c): ("attacks", str(c.attack)) for c in evaluation.plan.attacked}
    return paths | {
        f"{name}, {label.replace('Clean', 'clean')}": ("shifted", name, *path)
        for name in first_model(evaluation).get("shifted", ())
        for label, path in paths.items()
    }


def headline(evaluation: Evaluation) -> Table:
    scores = evaluation.plan.eval_spec.scores
    main, (_, *others) = scores[0], condition_paths(evaluation).items()
    rows: list[tuple[str, KeyPath]] = [(f"Clean {with_spaces(s)}", ("clean", s)) for s in scores]
    summary = first_model(evaluation).get("corruptions", {})
    attack = evaluation.plan.attack_on_corrupted()
    if summary.get("partial"):
        label = f"Partial sweep, mean {main} of {len(evaluation.plan.corrupted)} conditions"
        rows.append((label, ("corruptions", "mean")))
        if "attacked" in summary:
            rows.append((f"{label}, under {attack}", ("corruptions", "attacked", "mean")))
    rows += [
        (label.format(score=main, attack=attack), ("corruptions", key))
        for key, label in _SUMMARIES.items()
        if key in summary
    ]
    for label, path in others:
        shown = scores if path[-1] == "clean" else [main]
        rows += [(f"{label}, {with_spaces(score)}", (*path, score)) for score in shown]
    return _comparison(evaluation, "Headline", rows)


def caveats(evaluation: Evaluation) -> Iterator[str]:
    """What a reader must know before quoting the metrics."""
    metrics = first_model(evaluation)
    for name, part in {"the data set": metrics, **metrics.get("shifted", {})}.items():
        images, available = part["images"], part["available_images"]
        if images < available:
            yield f"A quick look: {images} of the {available} images of {name}."
        if caveat := evaluation.plan.eval_spec.caveat(name, part["clean"]):
            yield caveat
        if 1 < part["independent_units"] < _MIN_UNITS_FOR_INTERVALS:
            yield (
                f"The intervals on {name} rest on only {part['independent_units']} images or "
                "patients, and may be too narrow."
            )
    if look_up(metrics, ("corruptions", "partial")):
        count = evaluation.plan.benchmark_count()
        scope = f"A partial sweep: {count} of the 75 conditions"
        scope = scope if count else "These corruptions are outside the standard benchmark"
        yield f"{scope}. The mean is not comparable with published results."


def problems(evaluation: Evaluation) -> list[str]:
    """The data's problems, prefixed with their shifted set, and their models unless all have it."""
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
    """The shifted sets' sizes, as in ", 40 of night", to append to that of the main set."""
    shifted = first_model(evaluation).get("shifted", {})
    return "".join(f", {part['images']} of {name}" for name, part in shifted.items())


def sweep_paths(evaluation: Evaluation) -> dict[str, KeyPath]:
    """The paths of the corruption sweeps by title: without an attack, and with one."""
    plan, main = evaluation.plan, main_score(evaluation)
    paths: dict[str, KeyPath] = {}
    if plan.corrupted:
        paths[f"{main} when corrupted"] = ("corruptions",)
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

    def table(title: str, metrics: Metrics, palette: str) -> Table:
        rows = []
        for name, keys in layout.items():
            cells = [_heat_cell(look_up(metrics, path + key)) for key in keys]
            rows.append(Row(with_spaces(name), cells, is_total=name == "mean"))
        return Table(title, ["severity", *severities, "mean"], rows, palette)

    baseline = next(iter(evaluation.models))
    return [table(name, metrics, "scores") for name, metrics in evaluation.models.items()] + [
        table(f"{name} minus {baseline}", metrics, "differences")
        for name, metrics in evaluation.differences.items()
    ]


def by_epsilon(evaluation: Evaluation) -> list[Table]:
    plan, main = evaluation.plan, evaluation.plan.eval_spec.scores[0]
    if len(plan.curve) == len(plan.attacked):
        return []
    rows = [(str(c), ("budgets", str(c.attack), f"{c.epsilon:g}", main)) for c in plan.curve]
    return [_comparison(evaluation, f"{main_score(evaluation)} against epsilon", rows)]


def all_metrics(evaluation: Evaluation) -> Iterator[Table]:
    """For each model, every metric of the task in every condition, and the same by study."""
    for name, metrics in evaluation.models.items():
        paths = condition_paths(evaluation)
        columns = {label: look_up(metrics, path) for label, path in paths.items()}
        yield _metrics_table(name, columns)
        yield from _by_study(evaluation, name, metrics)
        for set_name, part in metrics.get("shifted", {}).items():
            yield from _by_study(evaluation, f"{name} on {set_name}", part)


def per_class(evaluation: Evaluation) -> Iterator[Table]:
    """A table for each condition, or with many models for each of its metrics."""
    for label, path in condition_paths(evaluation).items():
        models = {n: look_up(each, path)["per_class"] for n, each in evaluation.models.items()}
        classes = next(iter(models.values()))
        keys = [key for key in next(iter(classes.values())) if key != "count"]
        for shown in [keys] if len(models) <= MAX_SIDE_BY_SIDE else [[key] for key in keys]:
            columns = [(name, key) for key in shown for name in models]
            header = [f"{key}\n{name}" if len(models) > 1 else key for name, key in columns]
            rows = [
                Row(item, [TableCell(_format(models[n][item][key])) for n, key in columns])
                for item in classes
            ]
            yield Table(f"By class: {label}", ["%", *header], rows)


def confusion_matrices(evaluation: Evaluation) -> Iterator[Table]:
    """A row for each true class, shaded by the fraction of it that gets each prediction."""
    for label, path in condition_paths(evaluation).items():
        for name, metrics in evaluation.models.items():
            result = look_up(metrics, path)
            if matrix := result.get("confusion_matrix"):
                rows = [
                    Row(item, [TableCell(str(n), heat=n / max(sum(counts), 1)) for n in counts])
                    for item, counts in zip(result["per_class"], matrix, strict=True)
                ]
                yield Table(f"{name}: {label}", ["true \\ predicted", *result["per_class"]], rows)


def _format(value: object, sign: str = "") -> str:
    """Fractions appear as percentages, and a pair of them as an interval."""
    if isinstance(value, list):
        return " to ".join(_format(end, sign) for end in value)
    if isinstance(value, float):
        return f"{100 * value:{sign}z.1f}"
    return "-" if value is None else str(value)


def _difference_cell(difference: dict[str, Any], lower_is_better: bool = False) -> TableCell:
    value, interval = difference["value"], difference["interval"]
    is_clear = interval is not None and (interval[0] > 0 or interval[1] < 0)
    highlight = is_clear and ("better" if (interval[0] > 0) != lower_is_better else "worse")
    return TableCell(_format(value, "+"), _format(interval or "", "+"), highlight or "")


def _heat_cell(value: Metrics | float | None) -> TableCell:
    """`value` is a score, or a difference with its interval."""
    if isinstance(value, dict):
        return dataclasses.replace(_difference_cell(value), interval="", heat=value["value"])
    return TableCell(_format(value), heat=value)


def _comparison(evaluation: Evaluation, title: str, paths: Sequence[tuple[str, KeyPath]]) -> Table:
    """Each labelled metric of every model, and its difference from the first model's."""
    names = list(evaluation.models)
    entries = {label: _entries(evaluation, path) for label, path in paths}
    if len(names) <= MAX_SIDE_BY_SIDE:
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
        interval = _format(look_up(evaluation.models[name]["intervals"], path) or "")
        entries.append(TableCell(_format(value), interval, "best" if value == best else ""))
    differences = (look_up(metrics, path) for metrics in evaluation.differences.values())
    return entries + [_difference_cell(each, lower_is_better) for each in differences]


def _by_study(evaluation: Evaluation, title: str, test_set: Metrics) -> Iterator[Table]:
    """One test set's table, unless that would only repeat its metrics by slice."""
    clean = test_set["clean"].get("per_study")
    if clean and clean["count"] < test_set["clean"]["count"]:
        count = "1 study" if clean["studies"] == 1 else f"{clean['studies']} studies"
        if clean["count"] > clean["studies"]:
            count += f", scored as {clean['count']}, once for each label"
        attacked = {
            str(c): test_set["attacks"][c.attack]["per_study"] for c in evaluation.plan.attacked
        }
        yield _metrics_table(f"{title}, by study: {count}", {"Clean": clean} | attacked)


def _metrics_table(title: str, columns: dict[str, Metrics]) -> Table:
    keys = [
        key
        for key, value in columns["Clean"].items()
        if isinstance(value, float | None) and not key.endswith("_interval")
    ]

    def entry(metrics: Metrics, key: str) -> TableCell:
        interval = metrics.get(f"{key}_interval")
        return TableCell(_format(metrics[key]), _format(interval or ""))

    rows = [Row(with_spaces(key), [entry(each, key) for each in columns.values()]) for key in keys]
    return Table(title, ["%", *columns], rows)
