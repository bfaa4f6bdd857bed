"""What go_wide.py does in Python, as a user's script would: FUNCTION '[ARGUMENT, ...]'."""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

import keras_advrobust


def fit(data: str, backbone_weights: str, steps: int, folder: str) -> None:
    import keras

    from keras_advrobust.detection import DetectionTask
    from keras_advrobust.training import WeightAverage

    task = DetectionTask(data, 512, backbone_weights=backbone_weights)
    task.model.compile(keras.optimizers.SGD(1e-4, momentum=0.9))
    events = keras.callbacks.TensorBoard(folder, write_graph=False, update_freq=1)
    callbacks = [WeightAverage(task.model.weights), events]
    task.model.fit(task.batches(4, 0, 0), steps_per_epoch=steps, callbacks=callbacks, verbose=0)


def evaluate(run: str, data: str, request: dict[str, Any]) -> None:
    keras_advrobust.load(run).evaluate(data, **request)


def predict(run: str, source: str) -> None:
    keras_advrobust.load(run).predict(source)


def export(run: str, folder: str) -> None:
    from keras_advrobust.serving.saved_model import export

    export(keras_advrobust.load(run), Path(folder))


def step_times(folder: str) -> None:
    """Prints when a run's first step ended, and how long the others took, from its events."""
    import tensorflow as tf

    ends = [
        event.wall_time
        for file in Path(folder).glob("events.*")
        for event in tf.compat.v1.train.summary_iterator(str(file))
        if any(value.tag in ("loss", "batch_loss") for value in event.summary.value)
    ]
    print(json.dumps({"first_ended_at": ends[0], "median_s": statistics.median(np.diff(ends))}))


def resample(source: str, target: str, slices: int) -> None:
    """Writes a volume with a scanner's 512 pixels a side, over the same space."""
    import SimpleITK as sitk

    volume, size = sitk.ReadImage(source), (512, 512, slices)
    spacing = np.multiply(volume.GetSpacing(), volume.GetSize()) / size
    resampled = sitk.Resample(
        volume,
        size,
        outputOrigin=volume.GetOrigin(),
        outputSpacing=spacing.tolist(),
        outputDirection=volume.GetDirection(),
        useNearestNeighborExtrapolator=True,
    )
    sitk.WriteImage(resampled, target)


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
