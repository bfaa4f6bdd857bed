"""Mends what ITK makes of an enhanced multi-frame DICOM file.

ITK rescales every frame as it does the first, and takes the frames' order for granted.
"""

from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from keras_advrobust.errors import UserError


def by_own_frames(image: sitk.Image, path: Path, axes: np.ndarray) -> sitk.Image:
    """Gives each frame its own slope, intercept and place. `axes` are as in `dicom.Series`."""
    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
        frames = header.get("PerFrameFunctionalGroupsSequence", [])
        rescales = [
            (float(item.RescaleSlope), float(item.RescaleIntercept))
            for frame in frames
            for item in frame.get("PixelValueTransformationSequence", [])
        ]
        positions = [
            axes[:, 2] @ np.array(item.ImagePositionPatient, float)
            for frame in frames
            for item in frame.get("PlanePositionSequence", [])
        ]
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise UserError(
            f"The frames of {path} are not described in full. Export it again."
        ) from error
    values = sitk.GetArrayFromImage(image)
    if len(rescales) == len(values) and len(set(rescales)) > 1:
        slopes, intercepts = np.array(rescales, np.float32).T[..., None, None]
        values = (values - intercepts[0]) / slopes[0] * slopes + intercepts
    direction = image.GetDirection()
    if len(positions) == len(values):
        values, direction = values[np.argsort(positions, kind="stable")], axes.ravel().tolist()
    mended = sitk.GetImageFromArray(values, isVector=False)
    mended.SetDirection(direction)
    return mended
