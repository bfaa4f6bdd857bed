"""Finds the files of a list that may have been written on another computer."""

import collections
import functools
import os
import re
import unicodedata
from pathlib import Path

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import visible_files

_DERIVED = re.compile(
    r"(.*[ _-])?(masks|segmentations?|thumbnails|previews|overlays)|mask|segs?|labels?|gt|depths?"
    r"|segmentation(class|object)|ground[ _-]?truths?|thumbs|visuali[sz]ations?"
)


class PathFinder:
    """Looks under `folder`, and keeps the paths that it had to search for.

    Paths are plain text here, because a set may have millions and pathlib is slow. Folders that
    cannot be searched are named in `problems`, or else in a warning.
    """

    def __init__(self, folder: Path, problems: list[str] | None = None) -> None:
        self.folder, self._problems = folder, problems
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
        by_ending, by_whole = self._index
        own, *shorter = _endings(self._parts(path)) or [""]
        for matches in by_ending.get(own, ()), *(by_whole.get(end, ()) for end in shorter):
            if ranks := {found: self._rank(path, found) for found in filter(self._fits, matches)}:
                break
        else:
            return None
        lowest = min(ranks.values())
        best = sorted(found for found, rank in ranks.items() if rank == lowest)
        if len(best) > 1 and len(set(map(os.path.realpath, best))) > 1:
            raise UserError(
                f"{path} could be {first_few(best)}. Write its whole path, or name its folder "
                "with --images."
            )
        self.searched[path] = best[0]
        return best[0]

    @functools.cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The paths under the folder by each of their endings, and by the whole of them.

        Not by name alone: every patient's or video's folder may hold a 1.png.
        """
        by_ending, by_whole = collections.defaultdict(list), collections.defaultdict(list)
        for place, names in visible_files(self.folder, self._problems):
            parts = place.relative_to(self.folder).parts
            # A mask is found only by a path that names its folder.
            last = next((n for n, part in enumerate(parts) if holds_derived_images(part)), None)
            for inner in [parts] * bool(parts) + [(*parts, name) for name in names]:
                path = os.path.join(self._start, *inner)  # noqa: PTH118
                endings = _endings(self._parts("/".join(inner))) or [""]
                by_whole[endings[0]].append(path)
                for ending in endings if last is None else endings[: last + 1]:
                    by_ending[ending].append(path)
        return by_ending, by_whole


def holds_derived_images(folder_name: str) -> bool:
    """Whether it is a usual name for masks or previews, which take their images' names."""
    return bool(_DERIVED.fullmatch(folder_name.lower()))


def _endings(parts: list[str]) -> list[str]:
    """Longest first."""
    return ["/".join(parts[start:]) for start in range(len(parts))]


def folded(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFKC", name).casefold()
