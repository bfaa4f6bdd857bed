"""The attack settings that all multi-step methods share, and their random starts."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_advrobust.attacks.ascent import Objective, ascend
from keras_advrobust.attacks.inputs import check_epsilon
from keras_advrobust.attacks.signed_gradient import LEVEL, project
from keras_advrobust.classification.training_method import Samples, TrainingMethod
from keras_advrobust.layers import draws
from keras_advrobust.settings import require_count, require_positive


class MultiStepMethod(TrainingMethod):
    """A method whose attack takes several signed steps, in inference mode.

    Args:
        network: As for `TrainingMethod`.
        epsilon: The attack's budget, in 8-bit levels.
        step_size: The attack's step, in 8-bit levels.
        attack_steps: How many steps the attack takes.
        attack_ramp_steps: Their number rises evenly from 1 over this many training steps.
    """

    run_arguments: ClassVar[tuple[str, ...]] = (
        "epsilon",
        "step_size",
        "attack_steps",
        "attack_ramp_steps",
    )

    def __init__(
        self,
        network: keras.Model,
        *,
        epsilon: float = 8.0,
        step_size: float = 2.0,
        attack_steps: int = 10,
        attack_ramp_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        check_epsilon(epsilon)
        require_count("ATTACK_STEPS", attack_steps)
        require_positive("ATTACK_STEP_SIZE", step_size)
        self.epsilon, self.step_size = epsilon, step_size
        self.attack_steps, self.attack_ramp_steps = attack_steps, attack_ramp_steps

    @property
    def radius(self) -> float:
        """The budget on the [0, 1] scale."""
        return self.epsilon * LEVEL

    def climb(
        self, objective: Objective, images: tf.Tensor, start: tf.Tensor, **options: Any
    ) -> tf.Tensor:
        """`ascend` with this step's settings, save those in `options`."""
        steps = self.attack_steps
        if self.attack_ramp_steps:
            added = (steps - 1) * self.steps_taken() // self.attack_ramp_steps
            steps = tf.minimum(1 + added, steps)
        options = {"radius": self.radius, "step_size": self.step_size * LEVEL, **options}
        return ascend(objective, images, start, steps=steps, **options)


def uniform_start(samples: Samples, radius: float | tf.Tensor) -> tf.Tensor:
    """Images drawn evenly from within `radius`, a scalar or [B, 1, 1, 1], and from [0, 1]."""
    images = samples.images
    offset = radius * (2 * draws.uniform(samples.seeds, keras.ops.shape(images)[1:]) - 1)
    return project(images + offset, images, radius)
