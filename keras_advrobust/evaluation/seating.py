"""Puts models before the same images."""

from collections.abc import Mapping
from pathlib import Path

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.evaluation.cache import CellCache, digest
from keras_advrobust.evaluation.sweep import Sitting
from keras_advrobust.exam import Cell, Exam, ExamData
from keras_advrobust.interfaces import Predictor


def seat(
    models: Mapping[str, Predictor],
    max_images: int | None,
    cache: Path | None,
    data: ExamData,
    cells: list[Cell],
    title_suffix: str = "",
) -> dict[str, Sitting]:
    exams = {name: model.open_exam(data) for name, model in models.items()}
    problems = list(dict.fromkeys(text for exam in exams.values() for text in exam.problems))
    _require_comparable(exams, data)
    sittings = {}
    for name, whole in exams.items():
        exam = at_most(whole, max_images)
        kept = CellCache(cache, models[name], exam)
        sittings[name] = Sitting(name + title_suffix, exam, len(whole.keys), problems, cells, kept)
    return sittings


def _require_comparable(exams: Mapping[str, Exam], data: ExamData) -> None:
    (first_name, first), *others = exams.items()
    for name, exam in others:
        if odd := sorted(set(exam.class_names) ^ set(first.class_names)):
            raise UserError(
                f"Only one of {first_name} and {name} knows {first_few(odd)}, so their scores on "
                f"{data.path} would not compare. Evaluate them separately."
            )
        if list(exam.keys) != list(first.keys):
            raise UserError(
                f"{first_name} and {name} select different images of {data.path}, so their scores "
                "would not compare. Evaluate them separately."
            )


def at_most(exam: Exam, count: int | None) -> Exam:
    """A fixed random part, which holds every smaller one."""
    keys = exam.keys
    if count is None or count >= len(keys):
        return exam
    order = sorted(range(len(keys)), key=lambda index: digest([keys[index].encode()]))
    return exam.subset(sorted(order[:count]))
