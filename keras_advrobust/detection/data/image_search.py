"""Finds the images that labels name, wherever the labelling tool's computer kept them."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_advrobust.detection.data.formats.base import RawImage
from keras_advrobust.detection.data.label_files import (
    as_problems,
    files_under,
    image_names,
    listing_fault,
    subfolder,
    subfolders,
)
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.images import FORMATS, is_image_name
from keras_advrobust.io.path_finder import PathFinder, folded, holds_derived_images
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import WHOLE, split_of

_NAMES_TO_TRY = 20
_IMAGE_FOLDERS = ("jpegimages", "images")
_STAND_IN_CURE = (
    "If such a file is the image, put it beside the others under the name in the labels."
)
_UPLOAD_HASH = re.compile(r"(^|/)[0-9a-f]{8}(?:-|__)(?=[^/]+$)")


class ImageFinder(PathFinder):
    """Also finds an image whose suffix is left out or has changed, or that a tool has renamed."""

    def __init__(self, folder: Path) -> None:
        self.notes: list[str] = []
        super().__init__(folder, self.notes)

    def find(self, written: str) -> str | None:
        path = written.replace("\\", "/")
        if found := super().find(path):
            return found
        if found := next(filter(None, map(super().find, spellings(path)[1:])), None):
            self.searched[path] = found
        return found

    def _fits(self, path: str) -> bool:
        return os.path.isfile(path)  # noqa: PTH113

    def _parts(self, path: str) -> list[str]:
        parts = super()._parts(path)
        return parts[:-1] + [stem_of(name) for name in parts[-1:]]

    def _rank(self, written: str, found: str) -> tuple[int, ...]:
        """Masks and previews share an image's stem, but lie deeper or have another suffix."""
        return found.count(os.sep), not folded(found).endswith(folded(base_name(written)))


def spellings(path: str) -> list[str]:
    """The path, and what it may have been before Label Studio made it a URL and added a hash."""
    decoded = urllib.parse.unquote(path.rpartition("?d=")[2])
    bare = _UPLOAD_HASH.sub(r"\1", decoded)
    folder, slash, name = bare.rpartition("/")
    spaced = folder + slash + name.replace("_", " ") if bare != decoded else bare
    return list(dict.fromkeys([path, decoded, bare, spaced]))


def place_images(
    images: Sequence[RawImage], labels: Path, given: Path | None, split: str, subset: str = ""
) -> list[Problem]:
    """`locate_images` in the folder that `image_folder_for` chooses."""
    folder = image_folder_for(labels, [image.name for image in images], given, split, subset)
    return locate_images(images, ImageFinder(folder), labels)


def locate_images(images: Sequence[RawImage], finder: ImageFinder, origin: object) -> list[Problem]:
    """Replaces each image's name by its path. One that is missing gets the path it should have."""
    paths = {image.name: finder.find(image.name) for image in images}
    found = {written: path for written, path in paths.items() if path}
    searched = {written for written in found if written.replace("\\", "/") in finder.searched}
    stand_ins, strays = _namesakes(found, searched) if searched else ([], [])
    paths |= dict.fromkeys(stand_ins)
    written_as: dict[str, str] = {}
    repeated = []
    for image in images:
        written = image.name
        image.name = paths[written] or str(finder.folder / written)
        if image.name not in written_as:
            written_as[image.name] = written
        elif written_as[image.name] == written:
            repeated.append(image.name)
        else:
            raise UserError(
                f"In {origin}, both {written_as[image.name]!r} and {written!r} seem to be "
                f"{image.name}. Write each image's name one way, and check that none is missing."
            )
    problems = [] if all(paths.values()) else as_problems(finder.notes)
    if repeated:
        problems.append(Problem(f"{origin} lists {len(repeated)} images again", repeated))
    renamed = [w for w in sorted(searched) if paths[w] and _is_renamed(w, found[w])]
    for names, text, cure in [
        (stand_ins, "are missing, and namesakes are not taken for them", _STAND_IN_CURE),
        (strays, "lie in another folder than the rest", ""),
        (renamed, "have another name or suffix", ""),
    ]:
        if pairs := [f"{written} ({found[written]})" for written in names]:
            problems.append(Problem(f"{origin}: {len(pairs)} images {text}", pairs, cure))
    return problems


def _is_renamed(written: str, found: str) -> bool:
    name, actual = folded(urllib.parse.unquote(base_name(written))), folded(base_name(found))
    return name not in (actual, stem_of(actual)) and folded(base_name(written)) != actual


def _namesakes(found: Mapping[str, str], searched: set[str]) -> tuple[list[str], list[str]]:
    """The searched names whose files are not their images, and those that only lie apart.

    Names that are written with one folder belong together. A mask or a preview gives itself away
    by lying among namesakes of the other images, or alone while they lie where they should.
    """
    groups: dict[str, dict[tuple[str, str], list[str]]] = {}
    for written, path in found.items():
        kinds = groups.setdefault(written.removesuffix(base_name(written)), {})
        kinds.setdefault(_kind(path), []).append(written)
    stand_ins, strays = [], []
    for kinds in (kinds for kinds in groups.values() if len(kinds) > 1):
        homes = {folder for (folder, _), names in kinds.items() if not searched.issuperset(names)}
        counts = collections.Counter(folder for (folder, _), names in kinds.items() for _ in names)
        stems = {_stem(found[written]) for names in kinds.values() for written in names}
        for (folder, suffix), names in kinds.items():
            if not (doubtful := [written for written in names if written in searched]):
                continue
            beside = {_stem(n) for n in image_names(Path(folder)) if _kind(n)[1] == suffix}
            has_namesakes = (beside - {_stem(found[written]) for written in names}) & stems
            is_apart = bool(homes) and folder not in homes
            if has_namesakes or (is_apart and counts[folder] == 1):
                stand_ins += doubtful
            elif is_apart:
                strays += doubtful
    return stand_ins, strays


def _kind(path: str) -> tuple[str, str]:
    folder, name = os.path.split(path)
    return os.path.normpath(folder), name.rpartition(".")[2].lower()


def _stem(path: str) -> str:
    return stem_of(folded(base_name(path)))


def image_folder_for(
    labels: Path, names: Sequence[str], given: Path | None, split: str, subset: str = ""
) -> Path:
    """The folder with the images that the file or folder `labels` names: `given`, or one nearby.

    CVAT keeps each subset's images in a folder of its name.
    """
    if not names:
        return given or labels.parent
    sample = names[:: 1 + len(names) // _NAMES_TO_TRY]
    tried = [each for name in sample for each in spellings(name.replace("\\", "/"))]
    unreadable = []

    @functools.cache
    def listing(folder: Path) -> set[str]:
        """With the subfolders of an images folder, unless they belong to other splits."""
        if reason := listing_fault(folder):
            unreadable.append(f" {reason}")
            return set()
        children = subfolders(folder) if folder.name.lower() in _IMAGE_FOLDERS else []
        if children and all(WHOLE in (split, split_of(child.name)) for child in children):
            return set(map(folded, filter(is_image_name, map(base_name, files_under(folder, [])))))
        return set(map(folded, image_names(folder)))

    def has_names(folder: Path) -> bool:
        exists = any(os.path.isfile(folder / name) for name in tried)  # noqa: PTH113
        return exists or any(folded(base_name(name)) in listing(folder) for name in tried)

    def has_stems(folder: Path) -> bool:
        return not set(map(_stem, tried)).isdisjoint(map(stem_of, listing(folder)))

    if given is not None:
        children = _children([given])
        own = [child for child in children if child.name == subset]
        own += [child for child in children if split_of(child.name) == split != WHOLE]
        return next(filter(has_stems, own), given)
    for fits in has_names, has_stems:
        for folders in _places(labels.absolute(), split, subset):
            fitting = sorted(
                {folder.resolve(): folder for folder in folders if fits(folder)}.values()
            )
            if len(fitting) > 1:
                raise UserError(
                    f"The images of {labels} could be in {first_few(fitting)}. "
                    "Name their folder with --images."
                )
            if fitting:
                return fitting[0]
    raise UserError(
        f"Cannot find the images of {labels}, such as {names[0]}. Name their folder with --images. "
        f"They must be {FORMATS}.{''.join(unreadable[:3])}"
    )


def base_name(written: str) -> str:
    return written.replace("\\", "/").rpartition("/")[2]


def stem_of(name: str) -> str:
    """Drops only an image's suffix, since names hold dots."""
    return name.rpartition(".")[0] if is_image_name(name) else name


def _children(bases: Sequence[Path]) -> list[Path]:
    children = (child for base in bases if not listing_fault(base) for child in subfolders(base))
    return [child for child in children if not holds_derived_images(child.name)]


def _places(labels: Path, split: str, subset: str) -> Iterator[list[Path]]:
    """Likeliest first. Splits often reuse file names, so another split's folder is never taken."""
    labels = Path(os.path.normpath(labels))
    own = labels if labels.is_dir() else labels.parent
    near = [own, own.parent]
    yield [own]

    def usual(base: Path) -> list[Path]:
        return list(filter(None, (subfolder(base, n) for n in (*_IMAGE_FOLDERS, "data"))))

    # Labels in annotations/train have their images two levels up, in images/train.
    homes = [*near, own.parent.parent] if split_of(own.name) != WHOLE else near
    around = _children([place for base in homes for place in (base, *usual(base))])
    yield [child for child in around if child.name == (subset or labels.stem)]
    yield [child for child in around if split_of(child.name) == split != WHOLE]
    for base in near:
        yield from ([folder] for folder in (base, *usual(base)))
    yield [child for child in around if WHOLE in (split, split_of(child.name))]
    # Exports without images often lie a few folders below them.
    for base in own.parents[1:3]:
        yield from ([folder] for folder in usual(base) if folder.name.lower() in _IMAGE_FOLDERS)
