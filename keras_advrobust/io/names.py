"""Normalizes and matches the names of classes, files and columns, which people spell freely."""

import collections
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\x1b\u200b\ufeff]")  # colour codes, padding, zero widths
_SIGNIFICANT = re.compile(r"[^\W_]|[+<>≤≥]|^-|-$|(?<=\d)[.,-](?=\d)")


def match_names(
    names: Iterable[str],
    candidates: Sequence[str],
    key: Callable[[str], str],
    aliases: Callable[[str], Iterable[str]] = lambda candidate: (),
) -> dict[str, list[int]]:
    """For each name, the indices of the candidates that equal it, or else that share its `key`."""
    exact, by_key = collections.defaultdict(set), collections.defaultdict(set)
    for index, candidate in enumerate(candidates):
        for spelling in candidate, *aliases(candidate):
            exact[spelling].add(index)
            by_key[key(spelling)].add(index)
    return {name: sorted(exact[name] or by_key[key(name)]) for name in names}


def group_names(names: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    """Groups the names that share a `key`, in their order."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())


@functools.lru_cache(maxsize=1 << 16)
def clean_name(name: str) -> str:
    """Unifies accents, full-width letters and spaces, and drops invisible characters."""
    letters = (
        unicodedata.normalize("NFKC", character) if _is_full_width(character) else character
        for character in _INVISIBLE.sub("", unicodedata.normalize("NFC", name))
    )
    return " ".join("".join(letters).split())


def fold_case(name: str) -> str:
    """A key that ignores case, as Windows does, and how accents are stored, as macOS does."""
    return unicodedata.normalize("NFKC", name).casefold()


def alphanumeric_key(name: str) -> str:
    """A key for columns and splits, which ignores case, spaces and punctuation."""
    return "".join(character for character in name.casefold() if character.isalnum())


def label_key(name: str) -> str:
    """Like `alphanumeric_key`, but separates HER2+ from HER2-, -1 from 1, and 1.5 from 15."""
    return "".join(_SIGNIFICANT.findall(fold_case(name))) or name


def _is_full_width(character: str) -> bool:
    return character.isalnum() and unicodedata.east_asian_width(character) == "F"
