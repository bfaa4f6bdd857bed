"""Turns the labels in a data set into a model's classes."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from keras_advrobust.errors import UserError, first_few

# A merged class is named after its parts, so a model's class names alone can repeat the merge.
_JOINER = " + "


def name_classes(
    labels: Iterable[str], merge: Sequence[Sequence[str]], problems: list[str]
) -> list[str]:
    """The classes in natural order. Each item of `merge` lists labels that become one class."""
    spellings = collections.defaultdict(list)
    for label, _ in collections.Counter(sorted(labels)).most_common():
        spellings[_loosely(label)].append(label)
    problems += [
        f"The labels {first_few(same)} differ only in case or punctuation and are one class."
        for same in spellings.values()
        if len(same) > 1
    ]
    names = [commonest for commonest, *_ in spellings.values()]
    for wanted in merge:
        parts = {_find(label, names) for label in wanted}
        if None in parts or isinstance(wanted, str):
            raise UserError(
                f"Cannot merge {wanted!r}: the classes are {first_few(sorted(names), 10)}. "
                "Give groups of their names, such as [('CT-3', 'CT-4')]."
            )
        merged = _JOINER.join(sorted(filter(None, parts), key=_natural_order))
        names = [name for name in names if name not in parts] + [merged]
    return sorted(names, key=_natural_order)


def match_classes(labels: Iterable[str], class_names: Sequence[str]) -> Mapping[str, str]:
    """The class of each label, whatever its case and punctuation."""
    classes = {label: _find(label, class_names) for label in sorted(set(labels))}
    if unknown := [label for label, name in classes.items() if name is None]:
        raise UserError(
            f"The labels {first_few(unknown)} are not among the model's classes "
            f"({first_few(class_names, 10)}). Rename them in the data, or with rename_classes, "
            f"such as {{{unknown[0]!r}: {class_names[0]!r}}}."
        )
    return {label: name for label, name in classes.items() if name}


def _find(label: str, class_names: Sequence[str]) -> str | None:
    for fold in (str, _loosely):
        matches = [
            name for name in class_names if fold(label) in map(fold, [name, *name.split(_JOINER)])
        ]
        if len(matches) == 1:
            return matches[0]
    return None


def _loosely(name: str) -> str:
    """Drops case and punctuation, but keeps HER2+ from HER2-, -1 from 1, and 1.5 from 15."""
    meaningful = r"[^\W_]|[+<>≤≥]|^-|-$|(?<=\d)[.,-](?=\d)"
    return "".join(re.findall(meaningful, unicodedata.normalize("NFKC", name).casefold())) or name


def _natural_order(name: str) -> list[str | int]:
    """Puts class 2 before class 10."""
    pieces = re.split(r"(\d+)", name.casefold())
    return [int(piece) if piece.isdecimal() else piece for piece in pieces]
