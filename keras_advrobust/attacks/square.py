"""The Square attack (Andriushchenko et al., 2020): random search that needs no gradient."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Batch, Report, SingleAttack
from keras_advrobust.attacks.classifier import trace_for_any_batch
from keras_advrobust.attacks.search import choose_rows, largest_change, search
from keras_advrobust.attacks.signed_gradient import random_signs

_FIRST_AREA = 0.8
_STANDARD_QUERIES = 5000
_AREA_HALVES_AFTER = (10, 50, 200, 500, 1000, 2000, 4000)


def square_side(query: int, queries: int, height: int, width: int) -> int:
    """The side in pixels. The standard schedule is stretched to fit the number of queries."""
    halvings = bisect.bisect_left(_AREA_HALVES_AFTER, query * _STANDARD_QUERIES / queries)
    side = round(math.sqrt(_FIRST_AREA / 2**halvings * height * width))
    return min(max(side, 1), height, width)


class _State(NamedTuple):
    best: tf.Tensor
    best_margin: tf.Tensor
    fooled: tf.Tensor
    rows: tf.Tensor  # in the batch as it was before any sample fell


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Square(SingleAttack):
    """Starts from vertical stripes, and keeps each random square that helps."""

    name = "square"

    queries: int = _STANDARD_QUERIES

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        count, height, width, channels = batch.images.shape
        # Each sample draws from its own generator, so its result does not depend on its batch.
        generators = random.spawn(count)
        stripes = np.stack([random_signs(each, (1, width, channels)) for each in generators])
        state = _State(
            best=batch.project(batch.images + batch.radius * stripes),
            best_margin=tf.fill([count], -np.inf),
            fooled=tf.zeros([count], tf.bool),
            rows=tf.range(count),
        )

        def step(batch: Batch, state: _State, query: int) -> _State:
            # An empty first square scores the stripes themselves.
            side = square_side(query, self.queries, height, width) if query else 0
            draws = np.array([generators[row].random(2 + channels) for row in state.rows.numpy()])
            tops, lefts = (draws[:, :2] * [height - side + 1, width - side + 1]).astype(np.int32).T
            signs = np.where(draws[:, None, None, 2:] < 0.5, -1, 1).astype(np.float32)
            return self._traced_step(batch, state, tops * width + lefts, side, signs)

        return search(step, batch, state, self.queries, report)

    @functools.cached_property
    def _traced_step(self) -> Callable[..., _State]:
        return trace_for_any_batch(self._step)

    def _step(
        self, batch: Batch, state: _State, corners: tf.Tensor, side: tf.Tensor, signs: tf.Tensor
    ) -> _State:
        # Most squares are tiny, so only their pixels are touched.
        pixels = _pixel_numbers(batch.images, corners, side)
        clean, before = _read(batch.images, pixels), _read(state.best, pixels)

        def colored(signs: tf.Tensor) -> tf.Tensor:
            return tf.clip_by_value(clean + batch.radius * signs, 0.0, 1.0)

        # A square that changes nothing would waste the query, so its opposite is tried.
        unchanged = largest_change(colored(signs) - before) == 0
        after = colored(choose_rows(unchanged, -signs, signs))
        candidates = _painted(state.best, pixels, after)
        logits = self.classifier.forward(candidates)
        margin = losses.margin(logits, batch.labels)
        fooled = losses.is_fooled(logits, batch.labels)
        improved = fooled | (margin > state.best_margin)
        return _State(
            best=_painted(candidates, pixels, choose_rows(improved, after, before)),
            best_margin=tf.where(improved, margin, state.best_margin),
            fooled=fooled,
            rows=state.rows,
        )


def _pixel_numbers(images: tf.Tensor, corners: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    """[B, side, side], counted through the whole batch. `corners` [B] count within an image."""
    _, height, width, _ = images.shape
    firsts = tf.range(tf.shape(images)[0]) * (height * width) + corners
    return firsts[:, None, None] + (tf.range(side)[:, None] * width + tf.range(side))


def _read(images: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(images, [-1, images.shape[-1]]), pixels)


def _painted(images: tf.Tensor, pixels: tf.Tensor, colors: tf.Tensor) -> tf.Tensor:
    listed = tf.reshape(images, [-1, images.shape[-1]])
    painted = tf.tensor_scatter_nd_update(listed, pixels[..., None], colors)
    return tf.reshape(painted, [-1, *images.shape[1:]])
