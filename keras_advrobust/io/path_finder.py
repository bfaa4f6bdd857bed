"""Resolves the paths in label files, which may have been written on another computer."""

import collections
import functools
import os
import re
from pathlib import Path

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import visible_files
from keras_advrobust.io.names import fold_case
from keras_advrobust.io.problems import Problem

_MASK_OR_PREVIEW = re.compile(
    r"(.*[ _-])?(masks|segmentations?|thumbnails|previews|overlays)|mask|segs?|labels?|gt|depths?"
    r"|segmentation(class|object)|ground[ _-]?truths?|thumbs|visuali[sz]ations?"
)


class PathFinder:
    """Finds a written path under `folder`: as it stands, or else by its last components.

    Paths are strings here, because a data set may have millions and pathlib is slow.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.searched: dict[str, str] = {}  # each path that needed a search, and its match
        self.problems: list[Problem] = []  # the folders that could not be searched
        self._start, self._resolved = str(folder), folder.resolve()

    def find(self, written: str) -> str | None:
        path = written.replace("\\", "/")
        starts = [self._start]
        if path.startswith(f"{self._resolved.name}/"):
            starts.append(str(self._resolved.parent))
        for start in starts:
            if self._exists(found := os.path.join(start, path)):  # noqa: PTH118
                return found
        return self._search(path)

    def _exists(self, path: str) -> bool:
        # Unlike Path.exists, this is False for a name that is too long.
        return os.path.exists(path)  # noqa: PTH110

    def _parts(self, path: str) -> list[str]:
        """The path's components, in the form in which they are compared."""
        return [part for part in fold_case(path).split("/") if part not in ("", ".")]

    def _rank(self, written: str, found: str) -> tuple[int, ...]:
        """Decides between matches of the same length. The lowest wins."""
        return ()

    def _search(self, path: str) -> str | None:
        """One path must end with the whole of the other: `a/1.png` never stands for `b/1.png`."""
        by_ending, by_whole = self._index
        own, *shorter = _endings(self._parts(path)) or [""]
        for matches in by_ending.get(own, ()), *(by_whole.get(end, ()) for end in shorter):
            if ranks := {found: self._rank(path, found) for found in filter(self._exists, matches)}:
                break
        else:
            return None
        lowest = min(ranks.values())
        best = sorted(found for found, rank in ranks.items() if rank == lowest)
        if len(best) > 1 and len(set(map(os.path.realpath, best))) > 1:
            raise UserError(
                f"{path} could be {first_few(best)}. Write its whole path, or name its folder "
                "with `images`."
            )
        self.searched[path] = best[0]
        return best[0]

    @functools.cached_property
    def _index(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The paths under the folder, indexed by each of their endings and by the whole path.

        File names alone would not do: every patient's or video's folder may hold a 1.png.
        """
        by_ending, by_whole = collections.defaultdict(list), collections.defaultdict(list)
        for place, names in visible_files(self.folder, self.problems.append):
            parts = place.relative_to(self.folder).parts
            # A mask is found only by a path that names its folder.
            last = next((n for n, part in enumerate(parts) if is_mask_folder(part)), None)
            for inner in [parts] * bool(parts) + [(*parts, name) for name in names]:
                path = os.path.join(self._start, *inner)  # noqa: PTH118
                endings = _endings(self._parts("/".join(inner))) or [""]
                by_whole[endings[0]].append(path)
                for ending in endings if last is None else endings[: last + 1]:
                    by_ending[ending].append(path)
        return by_ending, by_whole


def is_mask_folder(folder_name: str) -> bool:
    """Whether it is a usual name for masks or previews, whose files are named like the images."""
    return bool(_MASK_OR_PREVIEW.fullmatch(folder_name.lower()))


def _endings(parts: list[str]) -> list[str]:
    """For a/b/c, returns a/b/c, b/c and c."""
    return ["/".join(parts[start:]) for start in range(len(parts))]
