"""Reads Pascal VOC: one XML file for each image."""

import collections
import contextlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.labels import Label, RawImage, set_from_files, tidy_name
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.images import IMAGE_SUFFIXES, list_images


def list_annotations(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".xml" and not path.name.startswith(".")
    )


def read_voc(folder: Path, image_folder: Path, image_set: Path | None = None) -> DetectionSet:
    """Reads the XML files in `folder`, or those that the text file `image_set` lists.

    VOC has no class ids, so the sorted names are numbered from 1. Difficult boxes are kept.
    """
    paths = list_annotations(folder)
    if image_set is not None:
        paths = _listed(image_set, paths)
    by_stem = collections.defaultdict(list)
    for file in list_images(image_folder):
        by_stem[file.stem].append(file)
    ids: dict[str, int] = {}
    images = [_read_annotation(path, image_folder, by_stem, ids) for path in paths]
    classes = dict(enumerate(sorted(ids), start=1))
    final_id = {ids[name]: class_id for class_id, name in classes.items()}
    for image in images:
        image.labels = [label._replace(class_id=final_id[label.class_id]) for label in image.labels]
    return set_from_files(str(image_set or folder), classes, images)


def _listed(image_set: Path, annotations: Sequence[Path]) -> list[Path]:
    try:
        lines = image_set.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{image_set} is not UTF-8 text. Save it as UTF-8.") from error
    by_stem = {path.stem: path for path in annotations}
    stems = dict.fromkeys(_stem(line.strip()) for line in lines if line.strip())
    if missing := [stem for stem in stems if stem not in by_stem]:
        raise UserError(f"{image_set} lists images with no XML file: {first_few(missing)}.")
    return [by_stem[stem] for stem in stems]


def _stem(entry: str) -> str:
    path = PureWindowsPath(entry)  # takes either kind of slash
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES | {".xml"} else path.name


def _read_annotation(
    path: Path, image_folder: Path, by_stem: Mapping[str, list[Path]], ids: dict[str, int]
) -> RawImage:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not valid XML: {error}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise UserError(f"{path} is not a Pascal VOC annotation: its root is <{root.tag}>.")

    def number(element: ElementTree.Element, tag: str, default: str = "") -> float:
        text = element.findtext(tag) or default
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(text)):
                return value
        raise UserError(f"In {path}, <{tag}> must be a number, not '{text}'.")

    labels = []
    for item in root.findall("object"):
        name = tidy_name(item.findtext("name") or "")
        if not name:
            raise UserError(f"An object in {path} has no <name>.")
        top, left, bottom, right = (
            number(item, f"bndbox/{tag}") for tag in ("ymin", "xmin", "ymax", "xmax")
        )
        labels.append(Label((top, left, bottom, right), ids.setdefault(name, len(ids))))
    # Files get renamed in pairs, which leaves <filename> stale, so the XML's own name comes first.
    stated = PureWindowsPath((root.findtext("filename") or "").strip()).name or f"{path.stem}.jpg"
    candidates = by_stem.get(path.stem) or by_stem.get(_stem(stated)) or [image_folder / stated]
    image = _likeliest(candidates, Path(stated).suffix, path)
    size = int(number(root, "size/height", "0")), int(number(root, "size/width", "0"))
    return RawImage(str(image), size, labels)


def _likeliest(candidates: list[Path], suffix: str, annotation: Path) -> Path:
    """Masks and previews share an image's stem, but lie deeper or have another suffix."""
    ranks = [(len(path.parts), path.suffix.lower() != suffix.lower()) for path in candidates]
    best = [path for path, rank in zip(candidates, ranks, strict=True) if rank == min(ranks)]
    if len(best) > 1:
        raise UserError(
            f"The image of {annotation} could be {first_few(best)}. Name the folder with --images."
        )
    return best[0]
