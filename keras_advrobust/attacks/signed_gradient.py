"""The step that every L-infinity gradient attack is made of."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.layers import fused

LEVEL = 1 / 255
"""One 8-bit level: the unit of budgets in configs, flags and public arguments."""


def project(candidates: tf.Tensor, images: tf.Tensor, radius: float | tf.Tensor) -> tf.Tensor:
    """Clips `candidates` to within `radius` of `images`, and to [0, 1]."""
    return tf.clip_by_value(
        candidates, tf.maximum(images - radius, 0.0), tf.minimum(images + radius, 1.0)
    )


def signed_step(
    current: tf.Tensor,
    gradient: tf.Tensor,
    step_size: float | tf.Tensor,
    images: tf.Tensor,
    radius: float | tf.Tensor,
) -> tf.Tensor:
    """Moves `current` up the gradient's sign and projects it. Sizes are on the [0, 1] scale.

    A pixel whose gradient is NaN stays where it is.
    """
    step = _fused_step if fused.is_enabled() else _step
    inputs = current, gradient, step_size, images, radius
    arguments = (tf.convert_to_tensor(value, tf.float32) for value in inputs)
    return tf.stop_gradient(tf.ensure_shape(step(*arguments), current.shape))


def without_nan(gradient: tf.Tensor) -> tf.Tensor:
    # `tf.where` can broadcast, and is many times slower for it.
    is_nan = tf.math.is_nan(gradient)
    return tf.raw_ops.Select(condition=is_nan, x=tf.zeros_like(gradient), y=gradient)


def _step(
    current: tf.Tensor,
    gradient: tf.Tensor,
    step_size: tf.Tensor,
    images: tf.Tensor,
    radius: tf.Tensor,
) -> tf.Tensor:
    return project(current + step_size * tf.sign(without_nan(gradient)), images, radius)


_fused_step = fused.kernel(_step)


def uniform_noise(random: np.random.Generator, shape: Iterable[int]) -> np.ndarray:
    """float32 in [-1, 1)."""
    return 2 * random.random(tuple(shape), np.float32) - 1


def random_signs(random: np.random.Generator, shape: Iterable[int]) -> np.ndarray:
    """float32, each -1 or 1."""
    return np.copysign(np.float32(1), uniform_noise(random, shape))


Objective = Callable[[tf.Tensor], Any]
"""Maps candidate images [B, H, W, C] to the per-sample losses [B] that an attack raises."""


def run_pgd(
    objective: Objective,
    images: tf.Tensor,
    start: tf.Tensor,
    *,
    radius: float | tf.Tensor,
    step_size: float | tf.Tensor,
    steps: int | tf.Tensor,
    momentum: float = 0.0,
    unrolled: bool = False,
    steps_past_success: int | tf.Tensor | None = None,
) -> tf.Tensor:
    """Climbs `objective` from `start` by signed steps and returns the last iterate.

    It is one `tf.while_loop`, so the objective is traced once, whatever `steps` is. No gradient
    flows out of the result.

    Args:
        objective: Gives the losses to raise.
        images: float32 [B, H, W, C] in [0, 1], the centre of the L-infinity ball.
        start: The first iterate, shaped like `images`.
        radius: Of the ball, on the [0, 1] scale. A scalar, or [B, 1, 1, 1].
        step_size: On the [0, 1] scale. A scalar, or [B, 1, 1, 1].
        steps: How many steps to take. With 0, `start` is returned.
        momentum: Decay of the running sum of normalised gradients. 0 follows the gradient itself.
        unrolled: Trace each step apart, which an objective that talks to other replicas needs.
        steps_past_success: If given, the objective returns its losses and whether each candidate
            has succeeded, bool [B]. A sample steps on from this many successes, and stops at the
            next.
    """

    def step(
        current: tf.Tensor, velocity: tf.Tensor, lost: tf.Tensor, successes: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        outputs, losses, direction = _differentiate(objective, _first, current)
        lost += count_lost(losses, direction)
        if momentum:
            direction = without_nan(direction)
            scale = tf.reduce_mean(tf.abs(direction), axis=[1, 2, 3], keepdims=True)
            direction = velocity = momentum * velocity + tf.math.divide_no_nan(direction, scale)
        if steps_past_success is not None:
            successes += tf.cast(outputs[1], tf.int32)
            has_stopped = successes[:, None, None, None] > steps_past_success
            direction = tf.where(has_stopped, 0.0, direction)
        moved = signed_step(current, direction, step_size, images, radius)
        return moved, velocity, lost, successes

    velocity = tf.zeros_like(start) if momentum else tf.zeros([])
    successes = tf.zeros_like(start[:, 0, 0, 0], tf.int32) if steps_past_success is not None else 0
    state: Sequence[tf.Tensor] = tf.stop_gradient(start), velocity, tf.zeros(2), successes
    if unrolled:
        for _ in range(steps):
            state = step(*state)
    else:
        state = tf.while_loop(lambda *_: True, step, state, maximum_iterations=steps)
    report_lost(state[2])
    return tf.stop_gradient(state[0])


def input_gradient(objective: Objective, candidates: tf.Tensor) -> tf.Tensor:
    """The gradient of each sample's loss for its image alone, with no weight gradients."""
    _, _, gradient = evaluate_with_gradient(objective, lambda losses: losses, candidates)
    return gradient


def evaluate_with_gradient(
    network: Callable[[tf.Tensor], tf.Tensor],
    loss: Callable[[tf.Tensor], tf.Tensor],
    candidates: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The network's outputs, their losses and the `input_gradient`, all from one pass."""
    outputs, losses, gradient = _differentiate(network, loss, candidates)
    return outputs, losses, without_nan(gradient)


def _first(outputs: Any) -> tf.Tensor:
    return tf.nest.flatten(outputs)[0]


def _differentiate(
    network: Callable[[tf.Tensor], tf.Tensor],
    loss: Callable[[tf.Tensor], tf.Tensor],
    candidates: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(candidates)
        outputs = network(candidates)
        losses = loss(outputs)
    return outputs, losses, tape.gradient(losses, candidates, unconnected_gradients="zero")


_counts: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar(
    "lost_gradients", default=None
)
_LIFTED_SIZE = 64.0  # float16 then has room for gradients 1,000 times larger and 1e9 times smaller


@contextlib.contextmanager
def watching_gradients() -> Iterator[list[tf.Tensor]]:
    """Yields a list that gets the `count_lost` of every attack traced inside."""
    counts = [tf.zeros(2)]
    token = _counts.set(counts)
    try:
        yield counts
    finally:
        _counts.reset(token)


def count_lost(losses: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """[lost, all] gradient values of the images whose loss [B] is not 0. Free unless watched."""
    if _counts.get() is None:
        return tf.zeros(2)
    lost = tf.cast((gradient == 0) | ~tf.math.is_finite(gradient), tf.float32)
    counted = tf.cast(losses != 0, tf.float32)
    return tf.stack(
        [tf.reduce_sum(counted * tf.reduce_mean(lost, [1, 2, 3])), tf.reduce_sum(counted)]
    )


def report_lost(count: tf.Tensor) -> None:
    if (counts := _counts.get()) is not None:
        counts.append(count)


@tf.custom_gradient
def with_lifted_gradient(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Returns `logits` [B, classes], and brings each row's gradient to a size that float16 holds.

    That keeps every sign, however confident the network is.
    """

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        largest = tf.reduce_max(tf.abs(upstream), -1, keepdims=True)
        return tf.math.divide_no_nan(upstream, largest) * _LIFTED_SIZE

    return tf.identity(logits), backward
