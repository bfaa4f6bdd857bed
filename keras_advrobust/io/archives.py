"""Unpacks zip and tar archives that may come from anywhere."""

import atexit
import contextlib
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, TypeVar

from keras_advrobust.errors import UserError
from keras_advrobust.io.limits import MAX_UNPACKED_BYTES
from keras_advrobust.utils.files import scratch_folder

Member = TypeVar("Member")
_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def unpacked(archive: Path) -> Path:
    """The archive's files, in a folder that lasts as long as the process."""
    with contextlib.ExitStack() as stack:
        # Deep enough that a search for images nearby never reaches other temporary folders.
        folder = stack.enter_context(scratch_folder()) / "unpacked" / "from" / archive.name
        folder.mkdir(parents=True)
        unpack(archive, folder)
        atexit.register(stack.pop_all().close)
    return folder


def unpack(archive: Path, folder: Path) -> None:
    """Writes the archive's files under `folder`. Refuses links, and paths that would leave it."""
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                files = (m for m in zipped.infolist() if not m.filename.endswith(("/", "\\")))
                members = ((member, _name_of(member), member.file_size) for member in files)
                _extract(archive, members, zipped.open, folder)
        else:
            with tarfile.open(archive) as tar:
                _extract(archive, _tar_members(tar, archive), tar.extractfile, folder)
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(
            f"Cannot unpack {archive}: {str(error).splitlines()[0]} Download it again, or unpack "
            "it yourself."
        ) from error


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so, and Python then reads them as CP437."""
    if not member.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


def _tar_members(tar: tarfile.TarFile, archive: Path) -> Iterator[tuple[tarfile.TarInfo, str, int]]:
    for member in tar:
        if member.isfile():
            yield member, member.name, member.size
        elif not member.isdir():
            raise UserError(
                f"{archive} holds the link or device {member.name}. Pack plain files only."
            )


def _extract(
    archive: Path,
    members: Iterator[tuple[Member, str, int]],
    open_member: Callable[[Member], IO[bytes] | None],
    folder: Path,
) -> None:
    """Checks every member's name and size before the first is written."""
    room = min(MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free)
    checked, total = [], 0
    for member, name, size in members:
        path = PureWindowsPath(name)  # takes either kind of slash
        if path.anchor or ".." in path.parts:
            raise UserError(f"{archive} holds {name}, which leaves its folder. Do not trust it.")
        total += size
        if total > room:
            raise UserError(
                f"{archive} unpacks to more than the {room / 1e9:,.1f} GB that there is room for. "
                "Unpack it yourself, and give the folder."
            )
        checked.append((member, folder.joinpath(*path.parts)))
    for member, target in checked:
        target.parent.mkdir(parents=True, exist_ok=True)
        if content := open_member(member):
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)
