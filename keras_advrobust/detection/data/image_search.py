"""Finds the image files that labels name, even if the labels were made on another computer."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from keras_advrobust.detection.data.formats.base import RawImage
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import files_under, find_subfolder, listing_error, subfolders
from keras_advrobust.io.images import FORMATS, image_names, is_image_name
from keras_advrobust.io.names import fold_case
from keras_advrobust.io.path_finder import PathFinder, is_mask_folder
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import UNSPLIT, guess_split

_NAMES_TO_TRY = 20
_IMAGE_FOLDERS = ("jpegimages", "images")
_MISMATCH_HINT = "If such a file is the image, put it beside the others under its listed name."
_UPLOAD_HASH = re.compile(r"(^|/)[0-9a-f]{8}(?:-|__)(?=[^/]+$)")


def resolve_image_paths(
    images: Sequence[RawImage], labels: Path, given: Path | None, split: str, subset: str = ""
) -> list[Problem]:
    """Replaces each image's name by the path of its file, in place.

    `labels` is the label file or folder, and `given` is the user's image folder, if any. A missing
    image gets the path that it should have, and is reported when the data set is built.
    """
    folder = find_image_folder(labels, [image.name for image in images], given, split, subset)
    return resolve_with_finder(images, ImageFinder(folder), labels)


def resolve_with_finder(
    images: Sequence[RawImage], finder: "ImageFinder", origin: object
) -> list[Problem]:
    """Like `resolve_image_paths`, for an image folder that is already known."""
    paths = {image.name: finder.find(image.name) for image in images}
    found = {written: path for written, path in paths.items() if path}
    searched = {written for written in found if written.replace("\\", "/") in finder.searched}
    mismatches, elsewhere = _check_matches(found, searched) if searched else ([], [])
    paths |= dict.fromkeys(mismatches)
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
    problems = [] if all(paths.values()) else list(finder.problems)
    if repeated:
        problems.append(Problem(f"{origin} lists {len(repeated)} images again", repeated))
    renamed = [w for w in sorted(searched) if paths[w] and _is_renamed(w, found[w])]
    for names, text, hint in [
        (mismatches, "are missing, and other files of the same name are not used", _MISMATCH_HINT),
        (elsewhere, "lie in another folder than the rest", ""),
        (renamed, "have another name or suffix", ""),
    ]:
        if pairs := [f"{written} ({found[written]})" for written in names]:
            problems.append(Problem(f"{origin}: {len(pairs)} images {text}", pairs, hint))
    return problems


def find_image_folder(
    labels: Path, names: Sequence[str], given: Path | None, split: str, subset: str = ""
) -> Path:
    """The folder with the images that the file or folder `labels` names: `given`, or one nearby.

    CVAT keeps each subset's images in a folder of its name.
    """
    if not names:
        return given or labels.parent
    sample = names[:: 1 + len(names) // _NAMES_TO_TRY]
    tried = [each for name in sample for each in path_variants(name.replace("\\", "/"))]
    unreadable = []

    @functools.cache
    def listing(folder: Path) -> set[str]:
        """The names of its images. An images folder includes subfolders not of other splits."""
        if reason := listing_error(folder):
            unreadable.append(f" {reason}")
            return set()
        children = subfolders(folder) if folder.name.lower() in _IMAGE_FOLDERS else []
        if children and all(UNSPLIT in (split, guess_split(child.name)) for child in children):
            return set(map(fold_case, filter(is_image_name, map(base_name, files_under(folder)))))
        return set(map(fold_case, image_names(folder)))

    def has_names(folder: Path) -> bool:
        exists = any(os.path.isfile(folder / name) for name in tried)  # noqa: PTH113
        return exists or any(fold_case(base_name(name)) in listing(folder) for name in tried)

    def has_stems(folder: Path) -> bool:
        return not set(map(_stem, tried)).isdisjoint(map(stem_of, listing(folder)))

    if given is not None:
        children = _image_subfolders([given])
        own = [child for child in children if child.name == subset]
        own += [child for child in children if guess_split(child.name) == split != UNSPLIT]
        return next(filter(has_stems, own), given)
    for fits in has_names, has_stems:
        for folders in _candidate_folders(labels.absolute(), split, subset):
            fitting = sorted(
                {folder.resolve(): folder for folder in folders if fits(folder)}.values()
            )
            if len(fitting) > 1:
                raise UserError(
                    f"The images of {labels} could be in {first_few(fitting)}. "
                    "Name their folder with `images`."
                )
            if fitting:
                return fitting[0]
    raise UserError(
        f"Cannot find the images of {labels}, such as {names[0]}. Name their folder with `images`. "
        f"They must be {FORMATS}.{''.join(unreadable[:3])}"
    )


class ImageFinder(PathFinder):
    """Also finds an image whose suffix is left out or has changed, or that a tool has renamed."""

    def find(self, written: str) -> str | None:
        path = written.replace("\\", "/")
        if found := super().find(path):
            return found
        if found := next(filter(None, map(super().find, path_variants(path)[1:])), None):
            self.searched[path] = found
        return found

    def _exists(self, path: str) -> bool:
        return os.path.isfile(path)  # noqa: PTH113

    def _parts(self, path: str) -> list[str]:
        parts = super()._parts(path)
        return parts[:-1] + [stem_of(name) for name in parts[-1:]]

    def _rank(self, written: str, found: str) -> tuple[int, ...]:
        """Masks and previews share an image's stem, but lie deeper or have another suffix."""
        return found.count(os.sep), not fold_case(found).endswith(fold_case(base_name(written)))


def path_variants(path: str) -> list[str]:
    """The path, and what it may have been before Label Studio made it a URL and added a hash."""
    decoded = urllib.parse.unquote(path.rpartition("?d=")[2])
    bare = _UPLOAD_HASH.sub(r"\1", decoded)
    folder, slash, name = bare.rpartition("/")
    spaced = folder + slash + name.replace("_", " ") if bare != decoded else bare
    return list(dict.fromkeys([path, decoded, bare, spaced]))


def base_name(written: str) -> str:
    return written.replace("\\", "/").rpartition("/")[2]


def stem_of(name: str) -> str:
    """Drops only an image suffix, since names may hold other dots."""
    return name.rpartition(".")[0] if is_image_name(name) else name


def _is_renamed(written: str, found: str) -> bool:
    name, actual = fold_case(urllib.parse.unquote(base_name(written))), fold_case(base_name(found))
    return name not in (actual, stem_of(actual)) and fold_case(base_name(written)) != actual


def _check_matches(found: Mapping[str, str], searched: set[str]) -> tuple[list[str], list[str]]:
    """Of the `searched` names, returns those matched wrongly, and those that only lie elsewhere.

    Images that the labels put in one folder should be found in one. A match is probably a mask or a
    preview if its folder also has files named like the other images, or if it is alone there while
    the other images are where the labels say.
    """
    groups: dict[str, dict[tuple[str, str], list[str]]] = {}
    for written, path in found.items():
        kinds = groups.setdefault(written.removesuffix(base_name(written)), {})
        kinds.setdefault(_location(path), []).append(written)
    mismatches, elsewhere = [], []
    for kinds in (kinds for kinds in groups.values() if len(kinds) > 1):
        homes = {folder for (folder, _), names in kinds.items() if not searched.issuperset(names)}
        counts = collections.Counter(folder for (folder, _), names in kinds.items() for _ in names)
        stems = {_stem(found[written]) for names in kinds.values() for written in names}
        for (folder, suffix), names in kinds.items():
            if not (unsure := [written for written in names if written in searched]):
                continue
            beside = {_stem(n) for n in image_names(Path(folder)) if _location(n)[1] == suffix}
            has_duplicates = (beside - {_stem(found[written]) for written in names}) & stems
            is_apart = bool(homes) and folder not in homes
            if has_duplicates or (is_apart and counts[folder] == 1):
                mismatches += unsure
            elif is_apart:
                elsewhere += unsure
    return mismatches, elsewhere


def _location(path: str) -> tuple[str, str]:
    """The file's folder and suffix."""
    folder, name = os.path.split(path)
    return os.path.normpath(folder), name.rpartition(".")[2].lower()


def _stem(path: str) -> str:
    return stem_of(fold_case(base_name(path)))


def _image_subfolders(bases: Sequence[Path]) -> list[Path]:
    children = (child for base in bases if not listing_error(base) for child in subfolders(base))
    return [child for child in children if not is_mask_folder(child.name)]


def _candidate_folders(labels: Path, split: str, subset: str) -> Iterator[list[Path]]:
    """Yields groups of folders, likeliest first. Splits reuse file names, so none is another's."""
    labels = Path(os.path.normpath(labels))
    own = labels if labels.is_dir() else labels.parent
    near = [own, own.parent]
    yield [own]

    def usual(base: Path) -> list[Path]:
        return list(filter(None, (find_subfolder(base, n) for n in (*_IMAGE_FOLDERS, "data"))))

    # Labels in annotations/train have their images two levels up, in images/train.
    homes = [*near, own.parent.parent] if guess_split(own.name) != UNSPLIT else near
    around = _image_subfolders([place for base in homes for place in (base, *usual(base))])
    yield [child for child in around if child.name == (subset or labels.stem)]
    yield [child for child in around if guess_split(child.name) == split != UNSPLIT]
    for base in near:
        yield from ([folder] for folder in (base, *usual(base)))
    yield [child for child in around if UNSPLIT in (split, guess_split(child.name))]
    # Exports without images often lie a few folders below them.
    for base in own.parents[1:3]:
        yield from ([folder] for folder in usual(base) if folder.name.lower() in _IMAGE_FOLDERS)
