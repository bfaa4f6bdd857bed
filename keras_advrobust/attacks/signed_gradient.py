"""The PGD loop and its signed step, shared by the evaluation attacks and adversarial training."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.layers import fused
from keras_advrobust.utils.runtime import scoped_value

EPSILON_UNIT = 1 / 255
"""The unit of `epsilon` and of step sizes in public arguments: one step of an 8-bit pixel value."""

_RESCALED_GRADIENT_MAX = 64.0  # leaves float16 room for values 1e3 times larger and 1e9 smaller

Objective = Callable[[tf.Tensor], Any]
"""Maps candidate images [B, H, W, C] to the per-sample losses [B] that an attack maximises."""

# Not a return value, because attacks run deep inside a training method's `sample_losses`. Every
# method, a user's own included, would have to pass along a count that only float16 needs.
_lost_counts: contextvars.ContextVar[list[tf.Tensor] | None] = contextvars.ContextVar(
    "lost_gradients", default=None
)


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
    """Maximises `objective` by projected signed-gradient steps, and returns the last iterate.

    It is one `tf.while_loop`, so the objective is traced once, whatever `steps` is. No gradient
    flows out of the result.

    Args:
        objective: Maps candidate images to the losses [B] to maximise.
        images: float32 [B, H, W, C] in [0, 1], the centre of the L-infinity ball.
        start: The first iterate, shaped like `images`.
        radius: The largest change to a pixel, on the [0, 1] scale. A scalar, or [B, 1, 1, 1].
        step_size: On the [0, 1] scale. A scalar, or [B, 1, 1, 1].
        steps: How many steps to take. With 0, `start` is returned.
        momentum: Decay of the running sum of normalised gradients. 0 follows the gradient itself.
        unrolled: Trace each step separately, which an objective with collective operations needs.
        steps_past_success: Turns on early stopping. The objective then returns its losses and
            whether each candidate fools the model, bool [B]. A sample stops moving once it has
            fooled the model more than this many times.
    """

    def step(
        current: tf.Tensor, velocity: tf.Tensor, lost: tf.Tensor, successes: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        outputs, losses, direction = _differentiate(objective, _first_output, current)
        lost += count_lost_gradients(losses, direction)
        if momentum:
            direction = without_nan(direction)
            scale = tf.reduce_mean(tf.abs(direction), axis=[1, 2, 3], keepdims=True)
            direction = velocity = momentum * velocity + tf.math.divide_no_nan(direction, scale)
        if steps_past_success is not None:
            successes += tf.cast(outputs[1], tf.int32)
            has_stopped = successes[:, None, None, None] > steps_past_success
            direction = tf.where(has_stopped, 0.0, direction)
        updated = signed_step(current, direction, step_size, images, radius)
        return updated, velocity, lost, successes

    velocity = tf.zeros_like(start) if momentum else tf.zeros([])
    successes = tf.zeros_like(start[:, 0, 0, 0], tf.int32) if steps_past_success is not None else 0
    state: Sequence[tf.Tensor] = tf.stop_gradient(start), velocity, tf.zeros(2), successes
    if unrolled:
        for _ in range(steps):
            state = step(*state)
    else:
        state = tf.while_loop(lambda *_: True, step, state, maximum_iterations=steps)
    record_lost_gradients(state[2])
    return tf.stop_gradient(state[0])


def project(candidates: tf.Tensor, images: tf.Tensor, eps: float | tf.Tensor) -> tf.Tensor:
    """Clips `candidates` to within `eps` of `images`, and to [0, 1]."""
    return tf.clip_by_value(
        candidates, tf.maximum(images - eps, 0.0), tf.minimum(images + eps, 1.0)
    )


def signed_step(
    current: tf.Tensor,
    gradient: tf.Tensor,
    step_size: float | tf.Tensor,
    images: tf.Tensor,
    eps: float | tf.Tensor,
) -> tf.Tensor:
    """Moves `current` along the gradient's sign and projects it. Sizes are on the [0, 1] scale.

    A pixel whose gradient is NaN stays where it is.
    """
    step = _fused_signed_step if fused.is_enabled() else _signed_step
    inputs = current, gradient, step_size, images, eps
    arguments = (tf.convert_to_tensor(value, tf.float32) for value in inputs)
    return tf.stop_gradient(tf.ensure_shape(step(*arguments), current.shape))


def without_nan(gradient: tf.Tensor) -> tf.Tensor:
    # `tf.where` supports broadcasting, which makes it many times slower.
    is_nan = tf.math.is_nan(gradient)
    return tf.raw_ops.Select(condition=is_nan, x=tf.zeros_like(gradient), y=gradient)


def _signed_step(
    current: tf.Tensor, gradient: tf.Tensor, step_size: tf.Tensor, images: tf.Tensor, eps: tf.Tensor
) -> tf.Tensor:
    return project(current + step_size * tf.sign(without_nan(gradient)), images, eps)


_fused_signed_step = fused.kernel(_signed_step)


def uniform_noise(rng: np.random.Generator, shape: Iterable[int]) -> np.ndarray:
    """Returns float32 values in [-1, 1)."""
    return 2 * rng.random(tuple(shape), np.float32) - 1


def random_signs(rng: np.random.Generator, shape: Iterable[int]) -> np.ndarray:
    """Returns float32 values that are each -1 or 1."""
    return np.copysign(np.float32(1), uniform_noise(rng, shape))


def input_gradient(objective: Objective, candidates: tf.Tensor) -> tf.Tensor:
    """Returns the gradient of each sample's loss with respect to its image, with NaN set to 0."""
    _, _, gradient = evaluate_with_gradient(objective, lambda losses: losses, candidates)
    return gradient


def evaluate_with_gradient(
    network: Callable[[tf.Tensor], tf.Tensor],
    loss: Callable[[tf.Tensor], tf.Tensor],
    candidates: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the network's outputs, their losses and the `input_gradient`, from one pass."""
    outputs, losses, gradient = _differentiate(network, loss, candidates)
    return outputs, losses, without_nan(gradient)


def _first_output(outputs: Any) -> tf.Tensor:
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


def track_lost_gradients() -> contextlib.AbstractContextManager[list[tf.Tensor]]:
    """Yields a list that collects the `count_lost_gradients` of every attack traced inside."""
    return scoped_value(_lost_counts, [tf.zeros(2)])


def count_lost_gradients(losses: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Counts the pixels that an attack cannot move, because their gradient is 0, infinite or NaN.

    Returns [sum of each image's lost fraction, number of images], over the images whose loss [B]
    is not 0. Outside `track_lost_gradients` it computes nothing and returns zeros.
    """
    if _lost_counts.get() is None:
        return tf.zeros(2)
    lost = tf.cast((gradient == 0) | ~tf.math.is_finite(gradient), tf.float32)
    counted = tf.cast(losses != 0, tf.float32)
    return tf.stack(
        [tf.reduce_sum(counted * tf.reduce_mean(lost, [1, 2, 3])), tf.reduce_sum(counted)]
    )


def record_lost_gradients(count: tf.Tensor) -> None:
    if (counts := _lost_counts.get()) is not None:
        counts.append(count)


@tf.custom_gradient
def with_rescaled_gradient(logits: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Returns `logits` [B, classes], and rescales each row's gradient to fit in float16.

    That preserves the input gradient's sign, however confident the network is.
    """

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        largest = tf.reduce_max(tf.abs(upstream), -1, keepdims=True)
        return tf.math.divide_no_nan(upstream, largest) * _RESCALED_GRADIENT_MAX

    return tf.identity(logits), backward
