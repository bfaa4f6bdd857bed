"""Reads Pascal VOC as the challenge, labelImg and Roboflow write it: an XML file for each image."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from xml.etree.ElementTree import Element

from keras_advrobust.detection.data.formats.base import (
    Label,
    RawImage,
    SplitLabels,
    Splits,
    assign_class_ids,
    parse_xml,
    root_tag,
    rotated_hull,
    xml_number,
)
from keras_advrobust.detection.data.image_search import (
    ImageFinder,
    base_name,
    find_image_folder,
    resolve_with_finder,
    stem_of,
)
from keras_advrobust.detection.data.label_checks import dataset_from_files
from keras_advrobust.detection.data.label_files import is_blank, peek_text
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import files_in, files_under, find_subfolder, subfolders
from keras_advrobust.io.images import is_image_name
from keras_advrobust.io.limits import MAX_SMALL_FILE_BYTES
from keras_advrobust.io.names import alphanumeric_key, clean_name, fold_case
from keras_advrobust.io.problems import Problem
from keras_advrobust.io.split_names import SPLIT_WORDS, UNSPLIT, guess_split
from keras_advrobust.io.text import parse_number, read_lines
from keras_advrobust.utils.terminal import track

NAME = "Pascal VOC"


def matches(path: Path) -> bool:
    return root_tag(path) == "annotation"


def find_splits(folder: Path, images: Path | None, parts: Sequence[Path] = ()) -> Splits:
    """Finds the splits of the XML files in `folder` or its subfolders `parts`, by their lists."""
    names = [name for name in files_under(folder) if name.lower().endswith(".xml")]
    stems = _index_by_stem(names)
    lists = _image_sets(folder) or _lists_beside(folder, stems)
    if not lists:
        places = {part.name for part in parts} or {""}
        own = [name for name in names if (name.split("/")[0] if "/" in name else "") in places]
        origin = first_few(parts or [folder])
        read = functools.partial(_read, folder, own, images, origin, guess_split(folder.name))
        return {UNSPLIT: SplitLabels(NAME, origin, read, lambda: (folder / name for name in own))}

    def listed(split: str) -> dict[str, str | None]:
        entries = {line: name for path in lists[split] for line, name in _read_list(path, stems)}
        if any(path.stem.lower() == "default" for path in lists[split]):  # it may list every image
            others = (path for name in ("val", "test") for path in lists.get(name, ()))
            taken = {name for path in others for _, name in _read_list(path, stems)} - {None}
            return {line: name for line, name in entries.items() if name not in taken}
        return entries

    def read_split(split: str) -> DetectionSet:
        entries, origin = listed(split), first_few(lists[split])
        if missing := [line for line, name in entries.items() if name is None]:
            raise UserError(f"{origin} lists images with no XML file: {first_few(missing)}.")
        own = list(dict.fromkeys(filter(None, entries.values())))
        return _read(folder, own, images, origin, split)

    def files(split: str) -> list[Path]:
        every_list = [path for paths in lists.values() for path in paths]
        return every_list + [folder / name for name in listed(split).values() if name]

    return {
        split: SplitLabels(
            NAME,
            first_few(paths),
            functools.partial(read_split, split),
            functools.partial(files, split),
        )
        for split, paths in lists.items()
    }


def _image_sets(folder: Path) -> dict[str, list[Path]]:
    parent = folder.resolve().parent
    sets = find_subfolder(folder, "ImageSets") or find_subfolder(parent, "ImageSets")
    if sets is None:
        return {}
    main = next((child for child in subfolders(sets) if child.name.lower() == "main"), sets)
    return _lists_by_split(files_in(main, ".txt"))


def _lists_beside(folder: Path, stems: Mapping[str, str]) -> dict[str, list[Path]]:
    """A train.txt outside ImageSets counts only if it lists these very files."""
    for place in [folder, folder.resolve().parent] if guess_split(folder.name) == UNSPLIT else []:
        with contextlib.suppress(UserError):
            texts = [path for path in files_in(place, ".txt") if fold_case(path.stem) not in stems]
            lists = _lists_by_split(texts)
            listed = [n for paths in lists.values() for p in paths for _, n in _read_list(p, stems)]
            if listed and all(listed):
                return lists
    return {}


def _lists_by_split(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Names such as train2007.txt count where there is no train.txt."""
    exact, loose = collections.defaultdict(list), collections.defaultdict(list)
    for path in paths:
        split = SPLIT_WORDS.get(alphanumeric_key(path.stem)) or guess_split(path.stem)
        if path.stem.lower() in SPLIT_WORDS:
            exact[split].append(path)
        elif split != UNSPLIT and not _is_class_list(path):
            loose[split].append(path)
    # Scripts leave empty lists for the splits that they skip. An empty train.txt is a mistake.
    lists = {
        split: group
        for split, group in (loose | exact).items()
        if not all(map(is_blank, group)) or (split == "train" and "trainval" not in exact)
    }
    if lists and "trainval" not in lists:  # CVAT's name for what is in no subset
        for path in (path for path in paths if path.stem.lower() == "default"):
            lists.setdefault("train", []).append(path)
    return lists


def _is_class_list(path: Path) -> bool:
    """A file such as cat_train.txt has 1, 0 or -1 after each name."""
    lines = filter(str.strip, peek_text(path).splitlines()[:10])
    return all(re.search(r"\s-?[01]\s*$", line) for line in lines)


def _index_by_stem(names: Sequence[str]) -> dict[str, str]:
    """Maps each path without its suffix, in any case, and each unique file stem, to the path."""
    counts = collections.Counter(fold_case(base_name(name)) for name in names)
    stems = {fold_case(base_name(n))[:-4]: n for n in names if counts[fold_case(base_name(n))] == 1}
    return stems | {fold_case(n)[:-4]: n for n in names} | {n[:-4]: n for n in names}


def _read_list(image_set: Path, stems: Mapping[str, str]) -> list[tuple[str, str | None]]:
    """Each line with its XML file. A line is a stem, a path, or an image's and its XML's paths."""
    entries = []
    for _, line in read_lines(image_set):
        parts = stem_of(line.replace("\\", "/")).removesuffix(".xml").split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        names = (stems.get(ending) or stems.get(fold_case(ending)) for ending in endings)
        entries.append((line, next(filter(None, names), None)))
    return entries


def _read(
    folder: Path, names: Sequence[str], image_folder: Path | None, origin: str, split: str
) -> DetectionSet:
    """Reads the XML files at the paths `names` from `folder`. Difficult boxes are kept."""
    images, own, foreign = [], [], []
    faulty: list[str] = []
    for name in track(names, "Reading labels", len(names)):
        root = parse_xml(folder / name, MAX_SMALL_FILE_BYTES)
        if root.tag != "annotation":
            foreign.append(str(folder / name))
            continue
        images.append(image := _parse_image(root, folder / name, faulty))
        needs_suffix = is_image_name(image.name) and not is_image_name(name[:-4])
        own.append(name[:-4] + (PurePath(image.name).suffix if needs_suffix else ""))
    if len(faulty) > sum(len(image.labels) for image in images):
        raise UserError(
            f"Most objects of {origin} have no <name> or no <bndbox>: {first_few(faulty)}."
        )
    written = own + [image.name for image in images]
    finder = ImageFinder(find_image_folder(folder, written, image_folder, split))
    # Files get renamed or copied, which leaves <filename> stale, so the XML's own name comes first.
    for image, name in zip(images, own, strict=True):
        if (
            not image.name
            or finder.find(name)
            or _belongs_to_another_file(image.name, name, folder, finder)
        ):
            image.name = name
    problems = resolve_with_finder(images, finder, origin)
    if faulty:
        text = f"{origin}: left out {len(faulty)} objects with no <name> or no <bndbox>"
        problems.append(Problem(text, list(dict.fromkeys(faulty))))
    if foreign:
        problems.append(Problem(f"{origin}: left out XML files that are not {NAME}", foreign))
    return dataset_from_files(origin, assign_class_ids(images), images, problems)


def _belongs_to_another_file(stated: str, own: str, folder: Path, finder: ImageFinder) -> bool:
    """Whether the `stated` image has its own XML file, or is not in the folder of `own`."""
    inner = own.removesuffix(base_name(own))
    if inner and (finder.folder / inner).is_dir() and not finder.find(inner + stated):
        return True
    is_renamed = stem_of(stated) != stem_of(base_name(own))
    return is_renamed and os.path.isfile(folder / inner / f"{stem_of(stated)}.xml")  # noqa: PTH113


def _parse_image(root: Element, path: Path, faulty: list[str]) -> RawImage:
    labels = []
    for item in root.findall("object"):
        name, corners = clean_name(item.findtext("name") or ""), item.find("bndbox")
        if not name or corners is None or not len(corners):
            faulty.append(str(path))
            continue
        top, left, bottom, right = (
            xml_number(corners.findtext(tag), tag, path) for tag in ("ymin", "xmin", "ymax", "xmax")
        )
        labels.append(Label(rotated_hull((top, left, bottom, right), _rotation(item)), name))
    height, width = (
        xml_number((root.findtext(f"size/{tag}") or "").strip() or "0", tag, path)
        for tag in ("height", "width")
    )
    return RawImage(base_name((root.findtext("filename") or "").strip()), (height, width), labels)


def _rotation(item: Element) -> float:
    """CVAT writes the box before its rotation, and the degrees as an attribute."""
    for attribute in item.iterfind("attributes/attribute"):
        if (attribute.findtext("name") or "").strip().lower() == "rotation":
            with contextlib.suppress(ValueError):  # a user's own attribute of that name
                return parse_number(attribute.findtext("value") or "")
    return 0.0
