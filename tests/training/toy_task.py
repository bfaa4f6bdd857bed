"""A task that trains in milliseconds, with everything that a resume must bring back."""

import contextlib
import types

import keras
import numpy as np
import tensorflow as tf

from keras_advrobust.classification import CleanTraining
from keras_advrobust.distributed import worker_shard
from keras_advrobust.interfaces import TrainingInputs, TrainingStage
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.training import Optimization, train

IMAGES = np.random.default_rng(0).random((10, 2, 2, 3), np.float32)
LABELS = np.arange(10) % 2


class ToyTask:
    training_size = len(IMAGES)
    score_path = ("score",)
    backbone_variables = early_variables = ()
    choices = dict
    explain_read_errors = contextlib.nullcontext

    def __init__(self, batch_norm=True):
        keras.utils.set_random_seed(0)
        norm = [keras.layers.BatchNormalization()] if batch_norm else []
        layers = [keras.Input((2, 2, 3)), *norm, keras.layers.Flatten(), keras.layers.Dense(2)]
        self.network = keras.Sequential(layers)
        identity = {
            "task": "toy",
            "classes": ["a", "b"],
            "trained_on": [],
            "validated_on": [*"abc"],
        }
        self.predictor = types.SimpleNamespace(
            network=self.network,
            trained_on=set(),
            validated_on=set("abc"),
            metadata=lambda: identity,
        )
        self.stages = [TrainingStage("clean", lambda steps: CleanTraining(self.network))]

    def restore(self, choices, trained_on, validated_on):
        pass

    def inputs(self):
        return TrainingInputs([], [])

    def batches(self, batch_size, seed, first_step, context=None, stage_starts=(0,)):
        samples = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).repeat()
        samples, size = worker_shard(samples.skip(first_step * batch_size), batch_size, context)
        return samples.batch(size, drop_remainder=True)

    def validate(self):
        probabilities = tf.nn.softmax(self.network(IMAGES)).numpy()
        return {"score": float(probabilities[range(10), LABELS].mean())}

    def write_summaries(self, batch):
        pass


def run_toy(folder, steps=8, task=None, **options):
    options = {"evaluations": 2, "optimization": Optimization("adam", 0.1, 4)} | options
    run = RunFolder(folder)
    train(task or ToyTask(), run, batch_size=4, epochs=1, steps=steps, **options)
    return run


def checkpointed(folder):
    """Every number in a run's latest checkpoint."""
    reader = tf.train.load_checkpoint(str(RunFolder(folder).checkpoints))
    names = [name for name in reader.get_variable_to_shape_map() if "save_counter" not in name]
    return {name: reader.get_tensor(name) for name in names if name.endswith("VARIABLE_VALUE")}
