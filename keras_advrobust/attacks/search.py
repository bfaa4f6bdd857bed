"""The loop of the long attacks, which drops each sample from the batch as soon as it falls."""

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.base import Batch, Report


class SearchState(Protocol):
    """A named tuple of tensors, each with one row per sample."""

    @property
    def best(self) -> tf.Tensor:
        """The candidates to return if the search ended now."""

    @property
    def fooled(self) -> tf.Tensor:
        """bool [B]: whether `best` is within the budget and fools the model."""


State = TypeVar("State", bound=SearchState)


def search(
    step: Callable[[Batch, State, int], State],
    batch: Batch,
    state: State,
    iterations: int,
    report: Report,
) -> tf.Tensor:
    """Applies `step(batch, state, iteration)` in turn, and returns each sample's `best`."""
    found = np.empty(batch.images.shape, np.float32)
    rows = np.arange(len(found))
    for iteration in range(iterations):
        state = step(batch, state, iteration)
        fooled = state.fooled.numpy()
        if fooled.all():
            break
        if fooled.any():
            found[rows[fooled]] = state.best.numpy()[fooled]
            rows = rows[~fooled]
            keep = functools.partial(tf.gather, indices=np.flatnonzero(~fooled))
            batch, state = tf.nest.map_structure(keep, (batch, state))
        report((iteration + 1) / iterations)
    found[rows] = state.best.numpy()
    return tf.constant(found)


def per_image(values: tf.Tensor) -> tf.Tensor:
    """Makes [B] broadcast over images [B, H, W, C]."""
    return values[:, None, None, None]


def choose_rows(condition: tf.Tensor, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """`tf.where` by bool [B] between whole rows, which is many times faster than broadcasting."""
    return tf.raw_ops.Select(condition=condition, x=if_true, y=if_false)


def largest_change(offsets: tf.Tensor) -> tf.Tensor:
    """The L-infinity norms [B] of [B, H, W, C]."""
    return tf.reduce_max(tf.abs(offsets), axis=[1, 2, 3])
