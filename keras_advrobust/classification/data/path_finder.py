"""Finds the files of an index that may have been written on another computer."""

import collections
import functools
import os
import unicodedata
from pathlib import Path

from keras_advrobust.errors import UserError, first_few


class PathFinder:
    """Looks under `folder`, and keeps a list of the paths that it had to search for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.searched: list[str] = []

    def find(self, written: str) -> Path | None:
        path = Path(written.replace("\\", "/"))
        starts = [self.folder]
        if path.parts[:1] == (self.folder.resolve().name,):
            starts.append(self.folder.resolve().parent)
        for start in starts:
            # Unlike Path.exists, this is False for a name that is too long.
            if os.path.exists(start / path):  # noqa: PTH110
                return start / path
        return self._search(path) if path.name else None

    def _search(self, path: Path) -> Path | None:
        """One path must end with the whole of the other: `a/1.png` never stands for `b/1.png`."""
        wanted = _folded_parts(path)
        matches = {
            self.folder / found: min(len(parts), len(wanted))
            for found, parts in self._paths_by_name.get(wanted[-1], [])
            if parts[-len(wanted) :] == wanted[-len(parts) :]
        }
        longest = max(matches.values(), default=0)
        best = sorted(found for found, shared in matches.items() if shared == longest)
        if len(best) > 1:
            raise UserError(f"{path} could be {first_few(best)}. Write its folder in the index.")
        if not best:
            return None
        self.searched.append(f"{path} is {best[0]}")
        return best[0]

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[tuple[Path, tuple[str, ...]]]]:
        paths = collections.defaultdict(list)
        for path in self.folder.rglob("*"):
            relative = path.relative_to(self.folder)
            parts = _folded_parts(relative)
            paths[parts[-1]].append((relative, parts))
        return paths


def _folded_parts(path: Path) -> tuple[str, ...]:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return tuple(unicodedata.normalize("NFKC", part).casefold() for part in path.parts)
