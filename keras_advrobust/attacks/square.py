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
from keras_advrobust.attacks.noise import random_signs
from keras_advrobust.attacks.search import largest_change, per_image, search
from keras_advrobust.attacks.tracing import trace_for_any_batch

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


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Square(SingleAttack):
    """Starts from vertical stripes, and keeps each random square that helps."""

    name = "square"

    queries: int = _STANDARD_QUERIES

    def perturb(self, batch: Batch, random: np.random.Generator, report: Report) -> tf.Tensor:
        count, height, width, channels = batch.images.shape
        stripes = random_signs(random, (count, 1, width, channels))
        state = _State(
            best=batch.project(batch.images + batch.radius * stripes),
            best_margin=tf.fill([count], -np.inf),
            fooled=tf.zeros([count], tf.bool),
        )

        def step(batch: Batch, state: _State, query: int) -> _State:
            # An empty first square scores the stripes themselves.
            side = square_side(query, self.queries, height, width) if query else 0
            standing = len(batch.labels)
            rows = _random_spans(random, standing, height, side)[:, :, None, None]
            columns = _random_spans(random, standing, width, side)[:, None, :, None]
            signs = random_signs(random, (standing, 1, 1, channels))
            return self._traced_step(batch, state, rows & columns, signs)

        return search(step, batch, state, self.queries, report)

    @functools.cached_property
    def _traced_step(self) -> Callable[..., _State]:
        return trace_for_any_batch(self._step)

    def _step(self, batch: Batch, state: _State, squares: tf.Tensor, signs: tf.Tensor) -> _State:
        def painted(signs: tf.Tensor) -> tf.Tensor:
            return tf.where(squares, batch.project(batch.images + batch.radius * signs), state.best)

        # A square that changes nothing would waste the query, so its opposite is tried.
        unchanged = largest_change(painted(signs) - state.best) == 0
        candidates = painted(tf.where(per_image(unchanged), -signs, signs))
        logits = self.classifier.forward(candidates)
        margin = losses.margin(logits, batch.labels)
        fooled = losses.is_fooled(logits, batch.labels)
        improved = fooled | (margin > state.best_margin)
        return _State(
            best=tf.where(per_image(improved), candidates, state.best),
            best_margin=tf.where(improved, margin, state.best_margin),
            fooled=fooled,
        )


def _random_spans(random: np.random.Generator, count: int, length: int, side: int) -> np.ndarray:
    """bool [count, length], with `side` neighbours set in each row."""
    offsets = np.arange(length) - random.integers(length - side + 1, size=(count, 1))
    return (offsets >= 0) & (offsets < side)
