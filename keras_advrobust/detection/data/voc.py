"""Reads Pascal VOC as the challenge, labelImg and Roboflow write it: an XML file for each image."""

import functools
from collections.abc import Sequence
from pathlib import Path, PurePath

from keras_advrobust.detection.data.dataset import DetectionSet, Readers
from keras_advrobust.detection.data.folders import files_in, subfolder
from keras_advrobust.detection.data.image_search import (
    ImageFinder,
    base_name,
    image_folder_for,
    locate_images,
    stem_of,
)
from keras_advrobust.detection.data.labels import set_from_files
from keras_advrobust.detection.data.raw_labels import Label, RawImage, number_classes, tidy_name
from keras_advrobust.detection.data.xml_files import parse_xml, root_tag, xml_number
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.reading.images import is_image_name
from keras_advrobust.reading.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.reading.path_finder import folded
from keras_advrobust.reading.split_names import SPLIT_WORDS, WHOLE, split_of
from keras_advrobust.reading.text_files import read_lines
from keras_advrobust.terminal import track


def holds_voc(folder: Path) -> bool:
    return any(root_tag(path) == "annotation" for path in files_in(folder, ".xml")[:10])


def voc_splits(folder: Path, images: Path | None) -> Readers:
    """The splits of the XML files in `folder`, by the lists in the ImageSets folder beside it."""
    image_sets = subfolder(folder, "imagesets") or subfolder(folder.resolve().parent, "imagesets")
    lists = files_in(subfolder(image_sets, "main") or image_sets, ".txt") if image_sets else []
    read = functools.partial(read_voc, folder, images)
    splits = {SPLIT_WORDS[p.stem.lower()]: p for p in lists if p.stem.lower() in SPLIT_WORDS}
    # Scripts leave empty lists for the splits that they skip. An empty train.txt is a mistake.
    return {
        split: functools.partial(read, path)
        for split, path in splits.items()
        if path.stat().st_size or (split == "train" and "trainval" not in splits)
    } or {WHOLE: read}


def read_voc(
    folder: Path, image_folder: Path | None, image_set: Path | None = None
) -> DetectionSet:
    """Reads the XML files in `folder`, or those that the text file `image_set` lists.

    Difficult boxes are kept.
    """
    paths = files_in(folder, ".xml")
    if image_set is not None:
        paths = _listed(image_set, paths)
    images = [_read_annotation(path) for path in track(paths, "Reading labels", len(paths))]
    # Files get renamed in pairs, which leaves <filename> stale, so the XML's own name comes first.
    own = [
        path.stem + (PurePath(image.name).suffix if _needs_suffix(path, image) else "")
        for path, image in zip(paths, images, strict=True)
    ]
    names = own + [image.name for image in images]
    split = split_of((image_set or folder).name)
    finder = ImageFinder(image_folder_for(folder, names, image_folder, split))
    for image, name in zip(images, own, strict=True):
        if not image.name or finder.find(name):
            image.name = name
    origin = str(image_set or folder)
    problems = locate_images(images, finder, origin)
    return set_from_files(origin, number_classes(images), images, problems)


def _needs_suffix(path: Path, image: RawImage) -> bool:
    return is_image_name(image.name) and not is_image_name(path.stem)


def _listed(image_set: Path, annotations: Sequence[Path]) -> list[Path]:
    by_stem = {folded(path.stem): path for path in annotations}
    by_stem |= {path.stem: path for path in annotations}
    stems = [stem_of(base_name(line)).removesuffix(".xml") for _, line in read_lines(image_set)]
    paths = {stem: by_stem.get(stem) or by_stem.get(folded(stem)) for stem in stems}
    if missing := [stem for stem, path in paths.items() if path is None]:
        raise UserError(f"{image_set} lists images with no XML file: {first_few(missing)}.")
    return list(filter(None, paths.values()))


def _read_annotation(path: Path) -> RawImage:
    root = parse_xml(path, MAX_SMALL_FILE_BYTES)
    if root.tag != "annotation":
        raise UserError(
            f"{path} is not a Pascal VOC annotation: its root is <{root.tag}>. Move it elsewhere."
        )
    labels = []
    for item in root.findall("object"):
        name, corners = tidy_name(item.findtext("name") or ""), item.find("bndbox")
        if not name or corners is None:
            raise UserError(f"An object in {path} has no {'<bndbox>' if name else '<name>'}.")
        top, left, bottom, right = (
            xml_number(corners.findtext(tag), tag, path) for tag in ("ymin", "xmin", "ymax", "xmax")
        )
        labels.append(Label((top, left, bottom, right), name))
    height, width = (
        xml_number((root.findtext(f"size/{tag}") or "").strip() or "0", tag, path)
        for tag in ("height", "width")
    )
    return RawImage(base_name((root.findtext("filename") or "").strip()), (height, width), labels)
