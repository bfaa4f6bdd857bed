"""Walks a data set's folders."""

import os
from collections.abc import Iterator
from pathlib import Path


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder at or under `folder`, with its files' sorted names. Hidden ones are left out.

    Follows links, from which data sets are often assembled, but not in circles.
    """
    place = folder.resolve()
    if place in above or not place.is_dir():
        return
    with os.scandir(folder) as entries:
        is_folder = {
            e.name: e.is_dir() for e in entries if not e.name.startswith((".", "__MACOSX"))
        }
    names = sorted(is_folder)
    yield folder, [name for name in names if not is_folder[name]]
    for name in filter(is_folder.get, names):
        yield from visible_files(folder / name, (*above, place))
