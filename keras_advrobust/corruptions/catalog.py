"""The corruptions by name, with their strength at each severity."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from keras_advrobust.corruptions import blur, digital, noise, weather
from keras_advrobust.errors import UserError, did_you_mean

# A function takes uint8 [H, W] or [H, W, 3], an rng, and each list's value for the severity.
_Table = dict[str, tuple[Callable[..., np.ndarray], dict[str, list[Any]]]]

_TEST: _Table = {
    "gaussian_noise": (noise.gaussian_noise, {"stddev": [0.08, 0.12, 0.18, 0.26, 0.38]}),
    "shot_noise": (noise.shot_noise, {"photons": [60, 25, 12, 5, 3]}),
    "impulse_noise": (noise.impulse_noise, {"fraction": [0.03, 0.06, 0.09, 0.17, 0.27]}),
    "defocus_blur": (
        blur.defocus_blur,
        {"radius": [3, 4, 6, 8, 10], "softness": [0.1, 0.5, 0.5, 0.5, 0.5]},
    ),
    "glass_blur": (
        blur.glass_blur,
        {"sigma": [0.7, 0.9, 1, 1.1, 1.5], "reach": [1, 2, 2, 3, 4], "passes": [2, 1, 3, 2, 2]},
    ),
    "motion_blur": (blur.motion_blur, {"taps": [21, 31, 31, 31, 41], "sigma": [3, 5, 8, 12, 15]}),
    "zoom_blur": (
        blur.zoom_blur,
        {"step": [0.01, 0.01, 0.02, 0.02, 0.03], "zooms": [11, 15, 10, 12, 10]},
    ),
    "snow": (
        weather.snow,
        {
            "mean": [0.1, 0.2, 0.55, 0.55, 0.55],
            "flake_size": [3, 2, 4, 4.5, 2.5],
            "threshold": [0.5, 0.5, 0.9, 0.85, 0.85],
            "taps": [21, 25, 25, 25, 25],
            "sigma": [4, 4, 8, 8, 12],
            "whitening": [0.2, 0.3, 0.3, 0.35, 0.45],
        },
    ),
    "frost": (
        weather.frost,
        {"image_weight": [1, 0.8, 0.7, 0.65, 0.6], "frost_weight": [0.4, 0.6, 0.7, 0.7, 0.75]},
    ),
    "fog": (weather.fog, {"density": [1.5, 2, 2.5, 2.5, 3], "decay": [2, 2, 1.7, 1.5, 1.4]}),
    "brightness": (digital.brightness, {"lift": [0.1, 0.2, 0.3, 0.4, 0.5]}),
    "contrast": (digital.contrast, {"factor": [0.4, 0.3, 0.2, 0.1, 0.05]}),
    "elastic_transform": (digital.elastic_transform, {"strength": [12.5, 16.25, 21.25, 25, 30]}),
    "pixelate": (digital.pixelate, {"factor": [0.6, 0.5, 0.4, 0.3, 0.25]}),
    "jpeg_compression": (digital.jpeg_compression, {"quality": [25, 18, 15, 10, 7]}),
}
_VALIDATION: _Table = {
    "speckle_noise": (noise.speckle_noise, {"stddev": [0.15, 0.2, 0.35, 0.45, 0.6]}),
    "gaussian_blur": (blur.gaussian_blur, {"sigma": [1, 2, 3, 4, 6]}),
    "spatter": (
        weather.spatter,
        {
            "mean": [0.65, 0.65, 0.65, 0.65, 0.67],
            "stddev": [0.3, 0.3, 0.3, 0.3, 0.4],
            "drop_size": [4, 3, 2, 1, 1],
            "threshold": [0.69, 0.68, 0.68, 0.65, 0.65],
            "strength": [0.6, 0.6, 0.5, 1.5, 1.5],
            "is_mud": [False, False, False, True, True],
        },
    ),
    "saturate": (digital.saturate, {"factor": [0.3, 0.1, 2, 5, 20], "lift": [0, 0, 0, 0.1, 0.2]}),
}
_CORRUPTIONS = _TEST | _VALIDATION

NAMES = tuple(_TEST)
"""The benchmark's 15, over which mPC is taken."""
VALIDATION_NAMES = tuple(_VALIDATION)
"""Four more, on which to choose settings, so that the 15 stay unseen."""
SEVERITIES = (1, 2, 3, 4, 5)
"""From the mildest to the strongest."""


def corrupt(
    image: np.ndarray, name: str, severity: int, seed: int | Sequence[int] = 0
) -> np.ndarray:
    """Returns a corrupted copy of an image. It is deterministic and thread-safe.

    Args:
        image: uint8, grey [H, W] or [H, W, 1], or RGB [H, W, 3]. The result has the same shape.
        name: One of `NAMES` or `VALIDATION_NAMES`.
        severity: From 1 to 5.
        seed: Seeds the random values. Give each image its own.
    """
    _require_known(name)
    if severity not in SEVERITIES:
        raise UserError(f"A corruption's severity is 1, 2, 3, 4 or 5, not {severity!r}.")
    image = np.asarray(image, order="C")
    is_image = image.ndim >= 2 and image.shape[2:] in ((), (1,), (3,)) and image.size > 0
    if image.dtype != np.uint8 or not is_image:
        raise UserError(
            "An image to corrupt must be uint8 [H, W], [H, W, 1] or [H, W, 3], "
            f"not {image.dtype} {list(image.shape)}."
        )
    function, strengths = _CORRUPTIONS[name]
    settings = {key: values[SEVERITIES.index(severity)] for key, values in strengths.items()}
    pixels = image[..., 0] if image.shape[2:] == (1,) else image
    return function(pixels, np.random.default_rng(seed), **settings).reshape(image.shape)


def require(names: Iterable[str]) -> None:
    """Raises UserError unless all these corruptions can be made. Call it before a long job."""
    for name in names:
        _require_known(name)
        if name == "frost":
            weather.find_frost_photos()


def _require_known(name: str) -> None:
    if name not in _CORRUPTIONS:
        hint = did_you_mean(name, list(_CORRUPTIONS)) or f" Choose from {', '.join(_CORRUPTIONS)}."
        raise UserError(f"There is no corruption named {name!r}.{hint}")
