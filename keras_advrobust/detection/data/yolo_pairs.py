"""Pairs the images of a YOLO split with their label files."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from keras_advrobust.detection.data.folders import files_under, may_hold_data
from keras_advrobust.detection.data.image_search import base_name, spellings, stem_of
from keras_advrobust.detection.data.yolo_folders import (
    YoloSet,
    images_of,
    is_label_file,
    labels_of,
    locate,
)
from keras_advrobust.errors import UserError
from keras_advrobust.reading.images import is_image_name
from keras_advrobust.reading.path_finder import folded, holds_derived_images
from keras_advrobust.reading.split_names import WHOLE, split_of
from keras_advrobust.reading.text_files import read_lines


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Paths are text, and start from their folders."""

    image_folder: Path | None  # None if the export came without its images
    label_folder: Path
    labels: list[tuple[str, str | None]]  # each image, and its label file
    unused: list[str]  # label files with no image
    masks: list[str]  # pictures that are no images of the set
    notes: list[str]  # on folders that cannot be read

    def label_files(self) -> list[str]:
        names = [name for _, name in self.labels if name] + self.unused
        return [f"{self.label_folder}/{name}" for name in names]


def pair_up(yolo: YoloSet, split: str) -> list[Pairs]:
    return [_pairs(yolo, *each) for each in _folders(yolo.splits[split], yolo.root)]


def _folders(sources: Sequence[Path], root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each image folder, with the names that a list takes from it, or none for all."""
    listed = collections.defaultdict(list)
    for source in sources:
        if is_image_name(source.name) and not source.is_dir():
            listed[source.parent].append(source.name)
        elif not source.is_file():
            yield images_of(source), []
        else:
            names = collections.defaultdict(list)
            for _, line in read_lines(source):
                names[line.removesuffix(base_name(line))].append(base_name(line))
            for written, own in names.items():
                folder = locate(written, [source.parent, root])
                if folder is None:
                    raise UserError(
                        f"{source} lists {written}{own[0]}, but there is no such folder in {root}. "
                        "Correct the paths."
                    )
                listed[images_of(folder)] += own
    yield from listed.items()


def _pairs(yolo: YoloSet, folder: Path, listed: list[str]) -> Pairs:
    label_folder = labels_of(folder)
    notes: list[str] = []
    own = list(files_under(folder, notes))
    texts = own if label_folder == folder else files_under(label_folder, notes, may_hold_data)
    files = [name for name in texts if is_label_file(label_folder, name)]
    own = sorted((name for name in own if is_image_name(base_name(name))), key=_parts)
    if folder == yolo.root and not listed:  # where a test folder is a split of its own
        own, files = ([n for n in names if not _lies_in(n, _is_split, 1)] for names in (own, files))
    # A folder that lies elsewhere may hold other splits' images too.
    names = listed or own or [name[:-4] for name in files]
    matched = _match(names, files, own)
    masks = [n for n in names if n not in matched and _lies_in(n, holds_derived_images)]
    left_out = set(masks)
    labels = [(name, matched.get(name)) for name in names if name not in left_out]
    unused = [] if listed else sorted(set(files).difference(matched.values()))
    return Pairs(folder if own else None, label_folder, labels, unused, masks, notes)


def _match(images: Sequence[str], files: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Each image's label file. One under another name must fit one image, and have no rival."""
    by_stem = {folded(name[:-4]): name for name in files} | {name[:-4]: name for name in files}
    found = ((n, by_stem.get(stem_of(n)) or by_stem.get(folded(stem_of(n)))) for n in images)
    matched = {name: file for name, file in found if file}
    if len(matched) == len(images):
        return matched
    taken = {folded(stem_of(name)) for name in (*present, *matched)}
    spare = [name for name in files if folded(name[:-4]) not in taken]
    matched |= _unique_pairs([name for name in images if name not in matched], spare, str)
    if matched:
        return matched
    # Images in subfolders and their labels in one, or the other way round.
    plain = [
        n for n in images if not _lies_in(n, holds_derived_images) and not _lies_in(n, _is_split)
    ]
    is_flat = any(all("/" not in name for name in names) for names in (plain, spare))
    return _unique_pairs(plain, spare, base_name) if is_flat else {}


def _unique_pairs(
    images: Sequence[str], files: Sequence[str], part: Callable[[str], str]
) -> dict[str, str]:
    by_key = collections.defaultdict(set)
    for name in images:
        for spelling in spellings(name)[:2] if "%" in name else [name]:
            by_key[folded(stem_of(part(spelling)))].add(name)
    claims = collections.defaultdict(list)
    for file in files:
        keys = (folded(stem_of(part(spelling))) for spelling in spellings(file[:-4]))
        fitting = next(filter(None, map(by_key.get, keys)), set())
        if len(fitting) == 1:
            claims[min(fitting)].append(file)
    return {name: claimants[0] for name, claimants in claims.items() if len(claimants) == 1}


def _lies_in(path: str, is_such: Callable[[str], bool], depth: int | None = None) -> bool:
    return any(map(is_such, _parts(path)[:-1][:depth]))


def _is_split(name: str) -> bool:
    return split_of(name) != WHOLE


def _parts(path: str) -> list[str]:
    return path.split("/")
