"""Unpacks zip and tar archives, which are not trusted."""

import atexit
import contextlib
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from keras_advrobust.errors import UserError
from keras_advrobust.io.limits import MAX_UNPACKED_BYTES
from keras_advrobust.utils.files import scratch_folder

_UTF8_FLAG = 0x800


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz"))


def unpack_to_temp(archive: Path) -> Path:
    """Unpacks into a temporary folder that is deleted when the process exits."""
    with contextlib.ExitStack() as stack:
        # Deep enough that a search for images nearby never reaches other temporary folders.
        folder = stack.enter_context(scratch_folder()) / "unpacked" / "from" / archive.name
        folder.mkdir(parents=True)
        unpack(archive, folder)
        atexit.register(stack.pop_all().close)
    return folder


def unpack(archive: Path, folder: Path) -> None:
    """Extracts into `folder`, once every member has passed the checks of type, path and size."""
    room, total = min(MAX_UNPACKED_BYTES, shutil.disk_usage(folder).free), 0

    def validate(name: str, size: int) -> str:
        """Returns the name with forward slashes."""
        nonlocal total
        path = PureWindowsPath(name)  # takes either kind of slash
        if path.anchor or ".." in path.parts:
            raise UserError(f"{archive} holds {name}, which leaves its folder. Do not trust it.")
        total += size
        if total > room:
            raise UserError(
                f"{archive} unpacks to more than the {room / 1e9:,.1f} GB that there is room for. "
                "Unpack it yourself, and give the folder."
            )
        return path.as_posix()

    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                files = [m for m in zipped.infolist() if not m.filename.endswith(("/", "\\"))]
                for file in files:
                    file.filename = validate(_decode_name(file), file.file_size)
                zipped.extractall(folder, files)
        else:
            with tarfile.open(archive) as tar:
                for member in tar:
                    if member.isfile():
                        member.name = validate(member.name, member.size)
                    elif not member.isdir():
                        raise UserError(
                            f"{archive} holds the link or device {member.name}. "
                            "Pack plain files only."
                        )
                tar.extractall(folder, [m for m in tar if m.isfile()], filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(
            f"Cannot unpack {archive}: {str(error).splitlines()[0]} Download it again, or unpack "
            "it yourself."
        ) from error


def _decode_name(member: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 names without saying so, and Python then reads them as CP437."""
    if not member.flag_bits & _UTF8_FLAG:
        with contextlib.suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename
