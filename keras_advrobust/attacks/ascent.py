"""The one signed-gradient loop, shared by the evaluation attacks and by adversarial training."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_advrobust.attacks.lost_gradients import count_lost, report_lost
from keras_advrobust.attacks.signed_gradient import signed_step, without_nan

Objective = Callable[[tf.Tensor], Any]
"""Maps candidate images [B, H, W, C] to the per-sample losses [B] that an attack raises."""


def ascend(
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
