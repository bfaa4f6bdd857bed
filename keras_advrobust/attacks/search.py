"""The loop of APGD, FAB and Square, which drops each sample from the batch once it is fooled."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.base import Batch, BatchProgress


class SearchState(Protocol):
    """A named tuple of tensors, each with one row per sample."""

    @property
    def best(self) -> tf.Tensor:
        """The candidates to return if the search ended now."""

    @property
    def fooled(self) -> tf.Tensor:
        """bool [B]: whether `best` is within epsilon and fools the model."""


State = TypeVar("State", bound=SearchState)


def run_search(
    step: Callable[[Batch, State, int], State],
    batch: Batch,
    state: State,
    iterations: int,
    progress: BatchProgress,
) -> tf.Tensor:
    """Iterates `state = step(batch, state, iteration)`, and returns each sample's `best`."""
    adversarial = np.empty(batch.images.shape, np.float32)
    rows = np.arange(len(adversarial))
    for iteration in range(iterations):
        state = step(batch, state, iteration)
        fooled = state.fooled.numpy()
        if fooled.all():
            break
        if fooled.any():
            adversarial[rows[fooled]] = state.best.numpy()[fooled]
            rows = rows[~fooled]
            keep = functools.partial(tf.gather, indices=np.flatnonzero(~fooled))
            batch, state = tf.nest.map_structure(keep, (batch, state))
        progress((iteration + 1) / iterations)
    adversarial[rows] = state.best.numpy()
    return tf.constant(adversarial)


def per_image(values: tf.Tensor) -> tf.Tensor:
    """Reshapes [B] so that it broadcasts over images [B, H, W, C]."""
    return values[:, None, None, None]


def select_rows(condition: tf.Tensor, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """Selects whole rows by bool [B]. This is many times faster than a broadcasting `tf.where`."""
    return tf.raw_ops.Select(condition=condition, x=if_true, y=if_false)


def linf_norm(perturbations: tf.Tensor) -> tf.Tensor:
    """The L-infinity norms [B] of [B, H, W, C]."""
    return tf.reduce_max(tf.abs(perturbations), axis=[1, 2, 3])
