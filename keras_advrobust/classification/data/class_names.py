"""Turns the labels in a data set into a model's classes."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.names import group_names, label_key, match_names
from keras_advrobust.io.problems import Problem, WithProblems

# A merged class is named after its parts, so a model's class names alone can repeat the merge.
_JOINER = " + "


def make_class_names(
    labels: Iterable[str], merge: Sequence[Sequence[str]] = ()
) -> WithProblems[list[str]]:
    """The classes in natural order. Each item of `merge` lists labels that become one class."""
    by_frequency = (label for label, _ in collections.Counter(sorted(labels)).most_common())
    spellings = group_names(by_frequency, label_key)
    text = "The labels {} differ only in case or punctuation and are one class"
    problems = [Problem(text.format(first_few(same))) for same in spellings if len(same) > 1]
    names = [commonest for commonest, *_ in spellings]
    for wanted in merge:
        parts = set(_find_classes(wanted, names).values())
        if None in parts or isinstance(wanted, str):
            raise UserError(
                f"Cannot merge {wanted!r}: the classes are {first_few(sorted(names), 10)}. "
                "Give groups of their names, such as [('CT-3', 'CT-4')]."
            )
        merged = _JOINER.join(sorted(filter(None, parts), key=_natural_order))
        names = [name for name in names if name not in parts] + [merged]
    return sorted(names, key=_natural_order), problems


def match_classes(labels: Iterable[str], class_names: Sequence[str]) -> Mapping[str, str]:
    """The class of each label, whatever its case and punctuation."""
    classes = _find_classes(sorted(set(labels)), class_names)
    if unknown := [label for label, name in classes.items() if name is None]:
        mapping = {unknown[0]: class_names[0]}
        raise UserError(
            f"The labels {first_few(unknown)} are not among the model's classes "
            f"({first_few(class_names, 10)}). Rename them in the data, or train with "
            f"ClassificationTask.rename_classes = {mapping}, which evaluation then applies too. "
            "In Python, you can instead set a trained model's renamed_classes."
        )
    return {label: name for label, name in classes.items() if name}


def _find_classes(labels: Iterable[str], class_names: Sequence[str]) -> dict[str, str | None]:
    """Each label's class, or None unless exactly one matches. A merged class matches its parts."""
    matches = match_names(labels, class_names, label_key, lambda name: name.split(_JOINER))
    return {label: class_names[x[0]] if len(x) == 1 else None for label, x in matches.items()}


def _natural_order(name: str) -> list[str | int]:
    """Puts class 2 before class 10."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if piece.isdecimal() else piece for piece in pieces]
