"""Distinguishes our output from a user's files, so that a command replaces only what it wrote.

A file is ours if it still has the digest recorded when we wrote it. Where none was recorded, as in
the output of release 0.1.0, a recognizer decides from the content.
"""

import collections
import contextlib
import hashlib
import io
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from PIL import Image

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.folders import OUTPUT_LIST, listed_output
from keras_advrobust.utils.files import clear_leftovers, scratch_folder, write_text
from keras_advrobust.utils.terminal import log

JPEG_QUALITY = 92
_DIGESTS = ".keras-advrobust-digests"

Recognizer = Callable[[Path], bool]
"""Decides from a file's content whether it is ours. A parsing error counts as no."""


class OutputFolder:
    """A command's output folder. Names are relative paths whose first part has a recognizer."""

    def __init__(self, path: Path, recognizers: Mapping[str, Recognizer]) -> None:
        self.path, self._recognizers = path, recognizers
        self._digests = _read_digests(path / _DIGESTS)

    @contextlib.contextmanager
    def claim(self, files: Collection[str], folders: Collection[str] = ()) -> Iterator[None]:
        """Lists these names as our output. Raises UserError if one of them is the user's."""
        self.require_replaceable(files)
        for name in folders:
            if not (self.path / name).is_dir():
                self.require_replaceable([name])
            elif not self.has_output(name) and (foreign := list(self._files(name))):
                raise UserError(
                    f"{self.path / name} holds files that keras-advrobust did not write: "
                    f"{first_few(foreign)}. Move them, or choose another output folder."
                )
        names = {*files, *folders}
        self.path.mkdir(parents=True, exist_ok=True)
        clear_leftovers(self.path)
        for name in folders:
            for place, _, _ in os.walk(self.path / name):
                clear_leftovers(Path(place))
        try:
            list_as_output(self.path, listed_output(self.path) | names)
            yield
        finally:
            # Readers would skip whatever the user later puts under an unused name.
            unused = {name for name in names if not self.has_output(name)}
            with contextlib.suppress(OSError):
                list_as_output(self.path, listed_output(self.path) - unused)

    def has_output(self, name: str) -> bool:
        """Whether there is a file of ours at or under `name`."""
        return any(map(self._is_ours, self._files(name)))

    def require_replaceable(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self.path / name) and not self._is_ours(name):
                raise UserError(
                    f"{self.path / name} was not written by keras-advrobust, or has been changed "
                    "since. Move it, or choose another output folder."
                )

    def remove(self, *names: str) -> None:
        """Deletes our files at or under `names`, and the folders that this leaves empty."""
        kept = []
        for name in names:
            for file in self._files(name):
                if self._is_ours(file):
                    (self.path / file).unlink()
                else:
                    kept.append(self.path / file)
            for place, _, _ in os.walk(self.path / name, topdown=False):
                with contextlib.suppress(OSError):
                    Path(place).rmdir()
        if kept:
            log.warning(f"Keeping what keras-advrobust did not write: {first_few(kept)}.")
        stored = _read_digests(self.path / _DIGESTS)  # another command may have added to them
        self._digests = {file: stored[file] for file in stored if _first_part(file) not in names}
        if len(self._digests) < len(stored):
            lines = (
                _digest_line(file, digest) for file in self._digests for digest in stored[file]
            )
            write_text(self.path / _DIGESTS, "".join(lines))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a scratch path, and moves it to `name` if the block succeeds."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as scratch:
            draft = scratch / target.name
            yield draft
            self.require_replaceable([name])
            digest = _digest(draft)
            try:
                with (self.path / _DIGESTS).open("a") as file:
                    file.write(_digest_line(name, digest))
            except OSError:
                # On a full disk, keep a finished file if it can be recognized without a digest.
                if name in self._digests or not self._recognizes(name, draft):
                    raise
            self._digests.setdefault(name, set()).add(digest)
            draft.replace(target)

    def _files(self, name: str) -> Iterator[str]:
        """The files at or under `name`, without the hidden ones that file managers leave."""
        if (self.path / name).is_file():
            yield name
        for place, folders, files in os.walk(self.path / name):
            folders[:] = [folder for folder in folders if not folder.startswith(".")]
            inside = Path(place).relative_to(self.path)
            yield from ((inside / file).as_posix() for file in files if not file.startswith("."))

    def _is_ours(self, name: str) -> bool:
        path = self.path / name
        if path.is_symlink() or not path.is_file():
            return False
        if name in self._digests:
            return _digest(path) in self._digests[name]
        return self._recognizes(name, path)

    def _recognizes(self, name: str, path: Path) -> bool:
        try:
            return self._recognizers[_first_part(name)](path)
        except (OSError, ValueError, LookupError, TypeError):
            return False


def list_as_output(folder: Path, names: set[str]) -> None:
    """Records `names` as our output in `folder`, so that readers skip them."""
    if not names:
        (folder / OUTPUT_LIST).unlink(missing_ok=True)
    elif names != listed_output(folder):
        write_text(folder / OUTPUT_LIST, "".join(f"{name}\n" for name in sorted(names)))


def has_our_jpeg_encoding(path: Path) -> bool:
    """Whether a JPEG has our quantization tables, and no metadata of a camera or an editor."""
    ours = io.BytesIO()
    Image.new("RGB", (1, 1)).save(ours, "JPEG", quality=JPEG_QUALITY)
    with contextlib.suppress(Image.DecompressionBombError), Image.open(path) as picture:
        reference = Image.open(ours)
        tables = [getattr(each, "quantization", {}).get(0) for each in (picture, reference)]
        return path.suffix == ".jpg" and tables[0] == tables[1] and picture.info == reference.info
    return False


def _first_part(name: str) -> str:
    return name.partition("/")[0]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _digest_line(name: str, digest: str) -> str:
    """The newline comes first, so that a truncated line does not corrupt the next."""
    return "\n" + json.dumps([name, digest])


def _read_digests(path: Path) -> dict[str, set[str]]:
    digests = collections.defaultdict(set)
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):
            name, digest = json.loads(line)
            digests[name].add(digest)
    return dict(digests)
