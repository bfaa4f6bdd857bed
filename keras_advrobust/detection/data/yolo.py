"""Reads YOLO labels: a text file for each image, with a class id and a box in fractions a line."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.image_search import base_name, place_images, stem_of
from keras_advrobust.detection.data.labels import set_from_files
from keras_advrobust.detection.data.problems import Problem
from keras_advrobust.detection.data.raw_labels import LARGEST_FRACTION, Label, RawImage, box_around
from keras_advrobust.detection.data.yolo_folders import YoloSet, is_label_name, labels_of, locate
from keras_advrobust.errors import UserError
from keras_advrobust.reading.folders import visible_files
from keras_advrobust.reading.images import list_images
from keras_advrobust.reading.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.reading.path_finder import folded
from keras_advrobust.reading.text_files import read_lines, to_number
from keras_advrobust.terminal import track


def read_yolo(yolo: YoloSet, split: str, image_folder: Path | None) -> DetectionSet:
    origin = ", ".join(map(str, yolo.splits[split]))
    images: list[RawImage] = []
    problems: list[Problem] = []
    unlabelled, unused = [], []
    for folder, listed in _folders(yolo.splits[split], yolo.root):
        label_folder = labels_of(folder)
        files = _label_files(label_folder)
        own = [path.as_posix() for path in _images_under(folder)]
        # A folder that lies elsewhere may hold other splits' images too.
        names = listed or own or list(files)
        by_stem = {folded(stem): path for stem, path in files.items()} | files
        paths = [by_stem.get(stem_of(name)) or by_stem.get(folded(stem_of(name))) for name in names]
        part = [
            RawImage(name, (0, 0), _read_labels(path, yolo) if path else [], in_fractions=True)
            for name, path in track(zip(names, paths, strict=True), "Reading labels", len(names))
        ]
        problems += place_images(part, label_folder, folder if own else image_folder, split)
        images += part
        unlabelled += [image.name for image, path in zip(part, paths, strict=True) if not path]
        unused += [] if listed else sorted(set(files.values()).difference(paths))
    if images and len(unlabelled) == len(images):
        raise UserError(
            f"No image of {origin} has a label file. Put each one's .txt beside it, or in a "
            "labels folder beside the images folder."
        )
    if unlabelled:
        text = f"{origin}: {len(unlabelled)} images have no label file, and count as background"
        problems.append(Problem(text, unlabelled))
    if unused:
        problems.append(
            Problem(f"{origin}: left out {len(unused)} label files with no image", unused)
        )
    if not yolo.names:
        cure = "Put their names in classes.txt, one a line, or in data.yaml."
        problems.append(Problem(f"{origin}: the classes are known only by their ids", cure=cure))
    ids = {int(label.category) for image in images for label in image.labels}
    classes = yolo.names or {class_id: str(class_id) for class_id in sorted(ids)}
    return set_from_files(origin, classes, images, problems)


def _folders(sources: Sequence[Path], root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each image folder, with the names that a list takes from it, or none for all."""
    for source in sources:
        if not source.is_file():
            yield source, []
            continue
        names = collections.defaultdict(list)
        for _, line in read_lines(source):
            name = base_name(line)
            names[line.removesuffix(name)].append(name)
        for written, listed in names.items():
            folder = locate(written, [source.parent, root])
            if folder is None:
                raise UserError(
                    f"{source} lists {written}{listed[0]}, but there is no such folder in {root}. "
                    "Correct the paths."
                )
            yield folder, listed


def _images_under(folder: Path) -> Iterator[PurePosixPath]:
    depth = len(folder.parts)
    return (PurePosixPath(*path.parts[depth:]) for path in list_images(folder))


def _label_files(folder: Path) -> dict[str, str]:
    """Paths, by their part between the folder and the suffix."""
    files: dict[str, str] = {}
    for place, names in visible_files(folder):
        prefix = "".join(f"{part}/" for part in place.relative_to(folder).parts)
        files |= {prefix + n[:-4]: f"{place}/{n}" for n in names if is_label_name(n)}
    return files


def _read_labels(path: str, yolo: YoloSet) -> list[Label]:
    labels = []
    for number, line in read_lines(Path(path), MAX_SMALL_FILE_BYTES):
        try:
            labels.append(_label([to_number(word) for word in line.split()], yolo))
        except ValueError as error:
            raise UserError(f"{path}, line {number}: {error}.") from error
    return labels


def _label(numbers: list[float], yolo: YoloSet) -> Label:
    """From a class id and a centre and size, or the corners of a polygon or rotated box."""
    class_id, *values = numbers[:5] if yolo.has_keypoints else numbers
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"it has {len(numbers)} numbers, not a class id, x, y, width and height")
    if not (class_id.is_integer() and 0 <= class_id < 2**31):
        raise ValueError(f"{class_id:g} is not a class id")
    if yolo.names and class_id not in yolo.names:
        raise ValueError(
            f"class {class_id:g} is not among the {len(yolo.names)} names, which are numbered from "
            f"{min(yolo.names)}"
        )
    if max(values) > LARGEST_FRACTION:
        raise ValueError("the box is in pixels, but YOLO's are in fractions of the image's sides")
    if len(values) > 4:
        return Label(box_around(values[::2], values[1::2]), int(class_id))
    x, y, width, height = values
    return Label((y - height / 2, x - width / 2, y + height / 2, x + width / 2), int(class_id))
