"""Lists and walks folders for every reader, skipping hidden files and our own output."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_advrobust.errors import UserError
from keras_advrobust.io.problems import Problem, WithProblems

OUTPUT_LIST = ".keras-advrobust-output"
"""A file that names what our commands wrote in its folder, one file or folder to a line."""

_SYSTEM_FOLDERS = "lost+found", "system volume information", "$recycle.bin", "#recycle", "@eadir"
_LEFT_OUT = "It is left out."


class Listing(NamedTuple):
    """Sorted names. A broken link counts as a file."""

    folders: list[str]
    files: list[str]


def list_folder(folder: Path) -> Listing:
    """Raises UserError if the folder cannot be read, so that it is not mistaken for empty."""
    try:
        entries = _visible_entries(folder)
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    listing = Listing([], [])
    for entry in sorted(entries, key=lambda entry: entry.name):
        # DirEntry.is_dir raises on a link to itself.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):  # noqa: PTH112
            listing.files.append(entry.name)
        elif not _is_output(folder / entry.name):
            listing.folders.append(entry.name)
    return listing


def visible_files(
    folder: Path,
    on_problem: Callable[[Problem], None] = lambda problem: None,
    is_required: Callable[[Path], bool] = lambda place: False,
    skip_system_folders: bool = False,
) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder at or under `folder`, with the sorted names of its files.

    It follows links, from which data sets are often assembled, but not in circles. An unreadable
    subfolder or a broken link goes to `on_problem`, or raises UserError if it `is_required`.
    """

    def walk(place: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, list[str]]]:
        if (target := place.resolve()) in above:
            return
        try:
            listing = list_folder(place)
        except UserError as error:
            if not above or is_required(place):
                raise
            on_problem(Problem(str(error).removesuffix("."), hint=_LEFT_OUT))
            return
        for name in listing.files:
            if "." not in name and not os.path.exists(place / name):  # noqa: PTH110
                if is_required(place / name):
                    raise UserError(f"The link {place / name} leads nowhere. Mend or remove it.")
                on_problem(Problem(f"The link {place / name} leads nowhere", hint=_LEFT_OUT))
        yield place, listing.files
        for child in (place / name for name in listing.folders):
            if skip_system_folders and is_system_folder(child):
                on_problem(Problem(f"The folder {child} belongs to the system", hint=_LEFT_OUT))
            else:
                yield from walk(child, (*above, target))

    if os.path.isdir(folder):  # noqa: PTH112
        yield from walk(folder, ())


def files_under(
    folder: Path,
    on_problem: Callable[[Problem], None] = lambda problem: None,
    is_required: Callable[[Path], bool] = lambda place: False,
) -> Iterator[str]:
    """Yields the files of `visible_files` as paths relative to `folder`."""
    for place, names in visible_files(folder, on_problem, is_required):
        prefix = "".join(f"{part}/" for part in place.relative_to(folder).parts)
        yield from (prefix + name for name in names)


def list_input_files(
    folder: Path,
    is_input: Callable[[Path], bool],
    description: str,
    label_suffixes: Collection[str],
    skip_system_folders: bool = False,
) -> WithProblems[list[Path]]:
    """The sorted files under `folder` that a model can read: at least one.

    The other files are a problem, unless they have one of `label_suffixes`.
    """
    inputs, others, problems = [], [], list[Problem]()
    walk = visible_files(folder, problems.append, skip_system_folders=skip_system_folders)
    for file in (place / name for place, names in walk for name in names):
        if is_input(file):
            inputs.append(file)
        elif not file.suffix and not os.path.exists(file):  # noqa: PTH110
            continue  # a broken link, which the walk has reported
        elif file.suffix.lower() not in label_suffixes:
            others.append(str(file))
    if not inputs:
        text = f"{folder} holds no {description}. Check the path."
        raise UserError(" ".join([text, *map(str, problems)]))
    if others:
        text = f"{len(others)} files are not {description} and are left out"
        problems.append(Problem(text, sorted(others)))
    return sorted(inputs), problems


def files_in(folder: Path, *endings: str) -> list[Path]:
    """The files directly in `folder` whose lower-case names have one of the endings."""
    names = list_if_present(folder).files
    return [folder / name for name in names if name.lower().endswith(endings)]


def subfolders(folder: Path) -> list[Path]:
    """The folders directly in `folder`, except links that lead back up."""
    children = [folder / name for name in list_if_present(folder).folders]
    above = {os.path.realpath(place) for place in (folder, *folder.parents)}
    return [c for c in children if not (os.path.islink(c) and os.path.realpath(c) in above)]  # noqa: PTH114


def find_subfolder(folder: Path, name: str) -> Path | None:
    """Ignores letter case, unless `folder` can be entered but not listed, as home folders can."""
    try:
        names = list_if_present(folder).folders
    except UserError:
        names = [name] if os.path.isdir(folder / name) else []  # noqa: PTH112
    return next((folder / each for each in names if each.lower() == name.lower()), None)


def list_if_present(folder: Path) -> Listing:
    """An absent folder counts as empty, since labels are often exported without their images."""
    return list_folder(folder) if os.path.isdir(folder) else Listing([], [])  # noqa: PTH112


def listing_error(folder: Path) -> str:
    """Why the folder cannot be listed, or an empty string if it can."""
    try:
        list_if_present(folder)
    except UserError as error:
        return str(error)
    return ""


def is_system_folder(folder: Path) -> bool:
    return folder.name.lower() in _SYSTEM_FOLDERS


def listed_output(folder: Path) -> set[str]:
    """The names of what our commands wrote directly in `folder`."""
    path = folder / OUTPUT_LIST
    if path.is_file():
        return set(path.read_text(encoding="utf-8").splitlines())
    # Release 0.1.0's predict left this marker instead of a list.
    return {"annotated", "predictions.json"} if (folder / ".annotated").is_file() else set()


def _visible_entries(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    output = listed_output(folder)
    return [entry for entry in visible if entry.name not in output]


def _is_output(folder: Path) -> bool:
    """Whether it is a run folder, or holds our output and nothing else."""
    try:
        is_run = (folder / "run.json").is_file() and (folder / "config.gin").is_file()
        return is_run or (bool(listed_output(folder)) and not _visible_entries(folder))
    except OSError:
        return False
