"""The imagecorruptions-imaug side of compare_corruptions.py, and how the two are compared.

Run as a script, it replies to each pickled call on its input with the image and the seconds taken.
"""

import contextlib
import pickle
import sys
import time

import cv2
import numpy as np

DETERMINISTIC = (
    "defocus_blur",
    "zoom_blur",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg_compression",
    "gaussian_blur",
    "saturate",
)


def peer_corrupt(image: np.ndarray, name: str, severity: int, seed: int) -> np.ndarray:
    import imagecorruptions

    np.random.seed(seed)
    own_generator = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
    return imagecorruptions.corrupt(image, severity, name, **own_generator)


def error_statistics(clean: np.ndarray, corrupted: np.ndarray) -> list[float]:
    """The error's mean, mean size and deviation, and its roughness along each axis, in levels."""
    error = corrupted.astype(np.float32) - clean
    roughness = [np.abs(np.diff(error, axis=axis)).mean() for axis in range(error.ndim)]
    return [float(value) for value in (error.mean(), np.abs(error).mean(), error.std(), *roughness)]


def main() -> None:
    cv2.setNumThreads(1)
    replies = sys.stdout.buffer
    with contextlib.redirect_stdout(sys.stderr):
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            arguments = pickle.load(sys.stdin.buffer)
            started = time.process_time()
            image = peer_corrupt(*arguments)
            pickle.dump((image, time.process_time() - started), replies)
            replies.flush()


if __name__ == "__main__":
    main()
