"""Finds the files of a list that may have been written on another computer."""

import collections
import functools
import os
import unicodedata
from pathlib import Path

from keras_advrobust.errors import UserError, first_few


class PathFinder:
    """Looks under `folder`, and keeps the paths that it had to search for.

    Paths are plain text here, because a set may have millions and pathlib is slow.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.searched: dict[str, str] = {}  # as written, and as found
        self._start, self._resolved = str(folder), folder.resolve()

    def find(self, written: str) -> str | None:
        path = written.replace("\\", "/")
        starts = [self._start]
        if path.startswith(f"{self._resolved.name}/"):
            starts.append(str(self._resolved.parent))
        for start in starts:
            if self._fits(found := os.path.join(start, path)):  # noqa: PTH118
                return found
        return self._search(path)

    def _fits(self, path: str) -> bool:
        # Unlike Path.exists, this is False for a name that is too long.
        return os.path.exists(path)  # noqa: PTH110

    def _parts(self, path: str) -> list[str]:
        """The form in which paths are compared."""
        return [part for part in folded(path).split("/") if part not in ("", ".")]

    def _rank(self, written: str, found: str) -> tuple[int, ...]:
        """Decides between matches of the same length. The lowest wins."""
        return ()

    def _search(self, path: str) -> str | None:
        """One path must end with the whole of the other: `a/1.png` never stands for `b/1.png`."""
        wanted = self._parts(path)
        ranks = {
            found: (-min(len(parts), len(wanted)), *self._rank(path, found))
            for found, parts in self._paths_by_name.get(wanted[-1] if wanted else "", [])
            if parts[-len(wanted) :] == wanted[-len(parts) :] and self._fits(found)
        }
        if not ranks:
            return None
        lowest = min(ranks.values())
        best = sorted(found for found, rank in ranks.items() if rank == lowest)
        if len(best) > 1:
            raise UserError(
                f"{path} could be {first_few(best)}. Write its whole path, or name its folder "
                "with --images."
            )
        self.searched[path] = best[0]
        return best[0]

    @functools.cached_property
    def _paths_by_name(self) -> dict[str, list[tuple[str, list[str]]]]:
        paths = collections.defaultdict(list)
        for folder, folders, files in os.walk(self._start):
            for name in folders + files:
                path = os.path.join(folder, name)  # noqa: PTH118
                parts = self._parts(path.removeprefix(self._start))
                paths[parts[-1]].append((path, parts))
        return paths


def folded(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFKC", name).casefold()
