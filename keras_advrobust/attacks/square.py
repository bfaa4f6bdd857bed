"""The Square attack (Andriushchenko et al., 2020): random search that needs no gradient."""

import bisect
import dataclasses
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks import losses
from keras_advrobust.attacks.base import Attack, Batch, BatchProgress
from keras_advrobust.attacks.classifier import traced_method
from keras_advrobust.attacks.search import linf_norm, run_search, select_rows
from keras_advrobust.attacks.signed_gradient import random_signs

_P_INIT = 0.8  # the first square's area, as a fraction of the image
_STANDARD_QUERIES = 5000
_AREA_HALVES_AFTER = (10, 50, 200, 500, 1000, 2000, 4000)


class _State(NamedTuple):
    best: tf.Tensor
    best_margin: tf.Tensor
    fooled: tf.Tensor
    rows: tf.Tensor  # each sample's index in the original batch, before fooled ones were dropped


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Square(Attack):
    """Starts from vertical stripes, and keeps each random square that increases the margin loss.

    Args:
        queries: The number of forward passes that it may spend on an image.
    """

    name = "square"

    queries: int = _STANDARD_QUERIES

    def perturb(self, batch: Batch, rng: np.random.Generator, progress: BatchProgress) -> tf.Tensor:
        count, height, width, channels = batch.images.shape
        # Each sample has its own generator, so its result does not depend on its batch.
        generators = rng.spawn(count)
        stripes = np.stack([random_signs(each, (1, width, channels)) for each in generators])
        state = _State(
            best=batch.project(batch.images + batch.eps * stripes),
            best_margin=tf.fill([count], -np.inf),
            fooled=tf.zeros([count], tf.bool),
            rows=tf.range(count),
        )

        def step(batch: Batch, state: _State, query: int) -> _State:
            # An empty first square scores the stripes themselves.
            side = square_side(query, self.queries, height, width) if query else 0
            values = np.array([generators[row].random(2 + channels) for row in state.rows.numpy()])
            tops, lefts = (values[:, :2] * [height - side + 1, width - side + 1]).astype(np.int32).T
            signs = np.where(values[:, None, None, 2:] < 0.5, -1, 1).astype(np.float32)
            return self._step(batch, state, tops * width + lefts, side, signs)

        return run_search(step, batch, state, self.queries, progress)

    @traced_method
    def _step(
        self, batch: Batch, state: _State, corners: tf.Tensor, side: tf.Tensor, signs: tf.Tensor
    ) -> _State:
        # Most squares are tiny, so only their pixels are touched.
        pixels = _square_indices(batch.images, corners, side)
        clean, previous = _gather_pixels(batch.images, pixels), _gather_pixels(state.best, pixels)

        def colors(signs: tf.Tensor) -> tf.Tensor:
            return tf.clip_by_value(clean + batch.eps * signs, 0.0, 1.0)

        # A square that changes nothing would waste the query, so its opposite is tried.
        unchanged = linf_norm(colors(signs) - previous) == 0
        proposed = colors(select_rows(unchanged, -signs, signs))
        candidates = _set_pixels(state.best, pixels, proposed)
        logits = self.classifier.forward(candidates)
        margin = losses.margin(logits, batch.labels)
        fooled = losses.is_fooled(logits, batch.labels)
        improved = fooled | (margin > state.best_margin)
        return _State(
            best=_set_pixels(candidates, pixels, select_rows(improved, proposed, previous)),
            best_margin=tf.where(improved, margin, state.best_margin),
            fooled=fooled,
            rows=state.rows,
        )


def square_side(query: int, queries: int, height: int, width: int) -> int:
    """Returns the square's side in pixels, from the standard schedule stretched to `queries`."""
    halvings = bisect.bisect_left(_AREA_HALVES_AFTER, query * _STANDARD_QUERIES / queries)
    side = round(math.sqrt(_P_INIT / 2**halvings * height * width))
    return min(max(side, 1), height, width)


def _square_indices(images: tf.Tensor, corners: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    """Returns flat pixel indices [B, side, side] into the batch. `corners` [B] index one image."""
    _, height, width, _ = images.shape
    top_left = tf.range(tf.shape(images)[0]) * (height * width) + corners
    return top_left[:, None, None] + (tf.range(side)[:, None] * width + tf.range(side))


def _gather_pixels(images: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.reshape(images, [-1, images.shape[-1]]), pixels)


def _set_pixels(images: tf.Tensor, pixels: tf.Tensor, colors: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(images, [-1, images.shape[-1]])
    updated = tf.tensor_scatter_nd_update(flat, pixels[..., None], colors)
    return tf.reshape(updated, [-1, *images.shape[1:]])
