"""Finds the images that labels name, wherever the labelling tool's computer kept them."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_advrobust.detection.data.folders import image_names, subfolder, subfolders
from keras_advrobust.detection.data.problems import Problem
from keras_advrobust.detection.data.raw_labels import RawImage
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.images import FORMATS, is_image_name, list_images
from keras_advrobust.reading.path_finder import PathFinder, folded
from keras_advrobust.reading.split_names import WHOLE, split_of

_NAMES_TO_TRY = 20
_IMAGE_FOLDERS = ("jpegimages", "images")


class ImageFinder(PathFinder):
    """Also finds an image whose suffix is left out, or has changed."""

    def _fits(self, path: str) -> bool:
        return os.path.isfile(path)  # noqa: PTH113

    def _parts(self, path: str) -> list[str]:
        parts = super()._parts(path)
        return parts[:-1] + [stem_of(name) for name in parts[-1:]]

    def _rank(self, written: str, found: str) -> tuple[int, ...]:
        """Masks and previews share an image's stem, but lie deeper or have another suffix."""
        return found.count(os.sep), not folded(found).endswith(folded(base_name(written)))


def place_images(
    images: Sequence[RawImage], labels: Path, given: Path | None, split: str
) -> list[Problem]:
    """`locate_images` in the folder that `image_folder_for` chooses."""
    folder = image_folder_for(labels, [image.name for image in images], given, split)
    return locate_images(images, ImageFinder(folder), labels)


def locate_images(images: Sequence[RawImage], finder: ImageFinder, origin: object) -> list[Problem]:
    """Replaces each image's name by its path. One that is missing gets the path it should have."""
    written_as: dict[str, str] = {}
    repeated = []
    for image in images:
        written = image.name
        image.name = finder.find(written) or str(finder.folder / written)
        if image.name not in written_as:
            written_as[image.name] = written
        elif written_as[image.name] == written:
            repeated.append(image.name)
        else:
            raise UserError(
                f"In {origin}, both {written_as[image.name]!r} and {written!r} seem to be "
                f"{image.name}. Write each image's name one way, and check that none is missing."
            )
    problems = []
    if repeated:
        problems.append(Problem(f"{origin} lists {len(repeated)} images again", repeated))
    if matched := [
        f"{written} is {found}"
        for written, found in finder.searched.items()
        if is_image_name(base_name(written))
        and folded(base_name(written)) != folded(base_name(found))
    ]:
        problems.append(Problem(f"{origin}: {len(matched)} images have another suffix", matched))
    return problems


def image_folder_for(labels: Path, names: Sequence[str], given: Path | None, split: str) -> Path:
    """The folder with the images that the file or folder `labels` names: `given`, or one nearby."""
    if not names:
        return given or labels.parent
    tried = [name.replace("\\", "/") for name in names[:: 1 + len(names) // _NAMES_TO_TRY]]

    @functools.cache
    def listing(folder: Path) -> set[str]:
        """With the subfolders of an images folder, unless they belong to other splits."""
        children = subfolders(folder) if folder.name.lower() in _IMAGE_FOLDERS else []
        if children and all(WHOLE in (split, split_of(child.name)) for child in children):
            return {folded(path.name) for path in list_images(folder)}
        return set(map(folded, image_names(folder)))

    def has_names(folder: Path) -> bool:
        exists = any(os.path.isfile(folder / name) for name in tried)  # noqa: PTH113
        return exists or any(folded(base_name(name)) in listing(folder) for name in tried)

    def has_stems(folder: Path) -> bool:
        stems = {stem_of(folded(base_name(name))) for name in tried}
        return not stems.isdisjoint(map(stem_of, listing(folder)))

    if given is not None:
        own = (child for child in subfolders(given) if split_of(child.name) == split != WHOLE)
        return next(filter(has_stems, own), given)
    for fits in has_names, has_stems:
        for folders in _places(labels.absolute(), split):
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
        f"They must be {FORMATS}."
    )


def base_name(written: str) -> str:
    return written.replace("\\", "/").rpartition("/")[2]


def stem_of(name: str) -> str:
    """Drops only an image's suffix, since names hold dots."""
    return name.rpartition(".")[0] if is_image_name(name) else name


def _places(labels: Path, split: str) -> Iterator[list[Path]]:
    """Likeliest first. Splits often reuse file names, so another split's folder is never taken."""
    labels = Path(os.path.normpath(labels))
    own = labels if labels.is_dir() else labels.parent
    near = [own, own.parent]
    yield [own]

    def usual(base: Path) -> list[Path]:
        return list(filter(None, (subfolder(base, n) for n in (*_IMAGE_FOLDERS, "data"))))

    def children(bases: Sequence[Path]) -> list[Path]:
        return [child for base in bases for child in subfolders(base)]

    # Labels in annotations/train have their images two levels up, in images/train.
    homes = [*near, own.parent.parent] if split_of(own.name) != WHOLE else near
    around = children([place for base in homes for place in (base, *usual(base))])
    yield [child for child in around if child.name == labels.stem.removeprefix("instances_")]
    yield [child for child in around if split_of(child.name) == split != WHOLE]
    for base in near:
        yield from ([folder] for folder in (base, *usual(base)))
    yield [child for child in around if WHOLE in (split, split_of(child.name))]
    # Exports without images often lie a few folders below them.
    for base in own.parents[1:3]:
        yield from ([folder] for folder in usual(base) if folder.name.lower() in _IMAGE_FOLDERS)
