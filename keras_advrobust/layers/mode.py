"""The scope that selects the branch and statistics of every split BatchNorm in a forward pass."""

import contextlib
import contextvars
import dataclasses

import tensorflow as tf

from keras_advrobust.utils.runtime import scoped_value

MAIN = "main"
"""The name of the branch that clean images and inference use."""


@dataclasses.dataclass(frozen=True)
class NormMode:
    branch: str = MAIN
    batch_statistics: bool | None = None
    update_statistics: bool = True
    step: tf.Tensor | None = None
    _decays: dict[float, tf.Tensor] = dataclasses.field(default_factory=dict)

    def decay(self, momentum: float) -> float | tf.Tensor:
        """The moving statistics' decay at this step, computed once for all layers."""
        if self.step is None:
            return momentum
        if momentum not in self._decays:
            self._decays[momentum] = ramped_decay(momentum, self.step)
        return self._decays[momentum]


# A context variable is private to its thread, and each replica is traced in a thread of its own.
_active: contextvars.ContextVar[NormMode | None] = contextvars.ContextVar("mode", default=None)


def current_mode() -> NormMode:
    return _active.get() or NormMode()


def norm_mode(
    branch: str = MAIN,
    *,
    batch_statistics: bool | None = None,
    update_statistics: bool = True,
    step: tf.Tensor | None = None,
) -> contextlib.AbstractContextManager[NormMode]:
    """Sets how split BatchNorm layers behave, however deep in a model they sit.

    The mode is read while tracing, so enter it inside a `tf.function` or replica function.

    Args:
        branch: The branch whose statistics, gamma and beta are used.
        batch_statistics: Whether to normalise by the batch's statistics or the moving ones.
            None follows the call's `training` argument.
        update_statistics: Whether batch statistics update the moving ones.
        step: Training steps taken so far. If given, the momentum ramps up with it, so that the
            moving statistics of a short run do not lag behind the weights.
    """
    return scoped_value(_active, NormMode(branch, batch_statistics, update_statistics, step))


def ramped_decay(decay: float, step: tf.Tensor) -> tf.Tensor:
    """Caps an EMA's decay so that it averages over about the last tenth of the steps so far."""
    step = tf.cast(step, tf.float32)
    return tf.minimum(float(decay), (1 + step) / (10 + step))
