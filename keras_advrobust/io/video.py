"""Reads and writes videos a frame at a time."""

import contextlib
import dataclasses
import errno
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np

from keras_advrobust.errors import UserError
from keras_advrobust.io.limits import MAX_PIXELS, TOO_MANY_PIXELS
from keras_advrobust.utils.files import atomic_path
from keras_advrobust.utils.terminal import log

_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})
_DEFAULT_RATE = 30.0  # for a file that states none
_LONGEST_SIDE = 8190  # of an MPEG-4 Part 2 frame
_SLACK_SECONDS = 1.0  # a header's duration is an estimate, and may be the audio's


@dataclasses.dataclass(frozen=True)
class Frame:
    """The position of a frame in a video."""

    number: int  # from 0
    seconds: float
    rate: float  # frames per second
    count: int  # the number of frames, as the video's header estimates it


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def read_frames(path: Path) -> Iterator[tuple[Frame, np.ndarray]]:
    """Each frame as uint8 RGB [H, W, 3], upright as a player shows it. A bad file fails at once."""
    path.open("rb").close()  # OpenCV would not say why a file cannot be opened
    capture = cv2.VideoCapture(_opencv_name(path), cv2.CAP_FFMPEG)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    if capture.get(cv2.CAP_PROP_FRAME_HEIGHT) * capture.get(cv2.CAP_PROP_FRAME_WIDTH) > MAX_PIXELS:
        raise UserError(f"{path} {TOO_MANY_PIXELS}")
    if not (capture.grab() and capture.retrieve()[0]):
        raise UserError(
            f"{path} is damaged, or is not a video that OpenCV can decode. Save it as H.264 in MP4."
        )
    return _frames(capture, path)


@contextlib.contextmanager
def video_writer(
    path: Path, height: int, width: int, rate: float
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends uint8 RGB [height, width, 3] to an MP4 file."""
    count = 0

    def append(pixels: np.ndarray) -> None:
        nonlocal count
        # The codec would cut an odd row or column off.
        even = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        writer.write(cv2.cvtColor(even, cv2.COLOR_RGB2BGR))
        count += 1

    with atomic_path(path) as draft:
        # OpenCV's wheels have no H.264 encoder. MPEG-4 stores the rate to two decimals.
        name, codec = _opencv_name(draft), cv2.VideoWriter.fourcc(*"mp4v")
        size = width + width % 2, height + height % 2
        writer = cv2.VideoWriter(name, cv2.CAP_FFMPEG, codec, round(rate, 2), size)
        try:
            yield append
        finally:
            writer.release()
        # OpenCV reports no write errors, so count the frames in the file.
        if cv2.VideoCapture(name, cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FRAME_COUNT) != count:
            if max(size) > _LONGEST_SIDE:
                raise OSError(f"a side is over {_LONGEST_SIDE} pixels")
            raise OSError(errno.ENOSPC, "the disk seems to be full")


def has_our_video_encoding(path: Path) -> bool:
    """Whether it is MPEG-4 Part 2 in MP4, which cameras and editors no longer write."""
    codec = cv2.VideoCapture(_opencv_name(path), cv2.CAP_FFMPEG).get(cv2.CAP_PROP_FOURCC)
    return path.suffix == ".mp4" and codec in [cv2.VideoWriter.fourcc(*x) for x in ("mp4v", "FMP4")]


def _frames(capture: cv2.VideoCapture, path: Path) -> Iterator[tuple[Frame, np.ndarray]]:
    """Yields the frames of a capture whose first frame has been grabbed."""
    stated_rate, count = capture.get(cv2.CAP_PROP_FPS), int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    rate = stated_rate if stated_rate > 0 else _DEFAULT_RATE
    number, seconds = 0, 0.0
    is_read, pixels = capture.retrieve()
    while is_read:
        seconds = capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        yield Frame(number, seconds, rate, count), cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        number += 1
        is_read, pixels = capture.read()
    if number < count and seconds + _SLACK_SECONDS < (count - 1) / rate:
        log.warning(
            f"{path} ends after {seconds:.1f} s, and its header gives {count / rate:.1f} s. "
            "It may be damaged or cut off."
        )


def _opencv_name(path: Path) -> str:
    """Absolute, so that FFmpeg takes no part of the name for a protocol."""
    name = str(path.absolute())
    try:
        name.encode()
    except UnicodeEncodeError as error:  # OpenCV would crash
        raise UserError(f"The path {name!a} is not UTF-8, which a video's must be.") from error
    return name
