"""The one folder walk behind every reader. It passes over hidden files and our own output."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from keras_advrobust.errors import UserError
from keras_advrobust.utils.terminal import log

SYSTEM_FOLDERS = "lost+found", "system volume information", "$recycle.bin", "#recycle", "@eadir"

OUTPUT_LIST = ".keras-advrobust-output"
"""Names what our commands wrote in its folder, one file or folder to a line."""


class Listing(NamedTuple):
    """Sorted names. A link that leads nowhere counts as a file."""

    folders: list[str]
    files: list[str]


def list_folder(folder: Path) -> Listing:
    """Raises UserError if the folder cannot be read, since it may not be empty."""
    try:
        entries = _entries(folder)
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
    problems: list[str] | None = None,
    is_needed: Callable[[Path], bool] = lambda place: False,
) -> Iterator[tuple[Path, list[str]]]:
    """Each folder at or under `folder`, with its files' sorted names.

    Follows links, from which data sets are often assembled, but not in circles. A subfolder that
    cannot be read is left out, and named in `problems` or else in a warning. If it `is_needed`,
    that is a UserError.
    """
    report = log.warning if problems is None else problems.append

    def walk(place: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, list[str]]]:
        if (target := place.resolve()) in above:
            return
        try:
            listing = list_folder(place)
        except UserError as error:
            if not above or is_needed(place):
                raise
            report(f"{error} It is left out.")
            return
        for name in listing.files:
            if "." not in name and not os.path.exists(place / name):  # noqa: PTH110
                if is_needed(place / name):
                    raise UserError(f"The link {place / name} leads nowhere. Mend or remove it.")
                report(f"The link {place / name} leads nowhere. It is left out.")
        yield place, listing.files
        for name in listing.folders:
            yield from walk(place / name, (*above, target))

    if os.path.isdir(folder):  # noqa: PTH112
        yield from walk(folder, ())


def own_output(folder: Path) -> set[str]:
    """The names of what our commands wrote directly in `folder`."""
    path = folder / OUTPUT_LIST
    if path.is_file():
        return set(path.read_text(encoding="utf-8").splitlines())
    # Release 0.1.0's predict left this mark.
    return {"annotated", "predictions.json"} if (folder / ".annotated").is_file() else set()


def _entries(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    own = own_output(folder)
    return [entry for entry in visible if entry.name not in own]


def _is_output(folder: Path) -> bool:
    """Whether it is a run folder, or holds our output and nothing else."""
    try:
        is_run = (folder / "run.json").is_file() and (folder / "config.gin").is_file()
        return is_run or (bool(own_output(folder)) and not _entries(folder))
    except OSError:
        return False
