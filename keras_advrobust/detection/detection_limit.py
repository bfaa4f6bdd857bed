"""How many detections an image may have, which follows how crowded the data is."""

import math

import numpy as np

from keras_advrobust.detection.data.dataset import DetectionSet

COCO_LIMIT = 100


def detection_limit(*sets: DetectionSet) -> int:
    """COCO's 100 if no image has more objects. Else twice the most, rounded up to a hundred.

    The spare half is for false detections that outrank true ones, and for fuller images to come.
    """
    counts = (np.count_nonzero(~image.crowd) for each in sets for image in each.images)
    most = max(counts, default=0)
    return COCO_LIMIT if most <= COCO_LIMIT else 100 * math.ceil(2 * most / 100)
