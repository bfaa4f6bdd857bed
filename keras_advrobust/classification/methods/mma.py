"""Max-margin adversarial training (Ding et al., 2020)."""

from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.attacks.losses import is_fooled, log_odds_of_error
from keras_advrobust.classification.methods.base import MultiStepMethod, Samples, uniform_start
from keras_advrobust.classification.methods.losses import cross_entropy
from keras_advrobust.distributed import global_size
from keras_advrobust.errors import UserError
from keras_advrobust.step import Gradients, Logs
from keras_advrobust.utils.validation import require_count, require_positive

_MIN_EPS = 0.005
_SEARCH_OVERSHOOT = 1.05  # lets the search detect that a margin is over the limit
_MARGINS = "margins"


class MMA(MultiStepMethod):
    """Trains on each image's nearest point of the decision boundary.

    It keeps each training image's margin as that image's next epsilon, so the labels must come as
    `{"labels": ..., "indices": ...}`. The metrics are those of the clean images.

    Args:
        network: A built classifier, which is trained in place.
        training_size: The number of training images. The indices run from 0 to one below it.
        relative_max_margin: Margins are widened only up to this multiple of `epsilon`.
        clean_weight: The weight of the clean cross-entropy. The boundary's is 1 minus this.
        bisections: The steps of the search for the boundary along the attack's direction.
        **kwargs: The arguments of `MultiStepMethod`. The attack's step size for an image is that
            image's own epsilon times `step_size / epsilon`.
    """

    title = "MMA"
    run_arguments = (*MultiStepMethod.run_arguments, "training_size")

    def __init__(
        self,
        network: keras.Model,
        training_size: int,
        *,
        relative_max_margin: float = 4.0,
        clean_weight: float = 1 / 3,
        bisections: int = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_positive("MMA's `epsilon`", self.epsilon)
        require_count("MMA.bisections", bisections)
        self.max_margin = relative_max_margin * self.eps
        self.clean_weight, self.bisections = clean_weight, bisections
        self.margins = self.add_weight(  # on the [0, 1] scale
            (training_size,), "zeros", "float32", trainable=False, autocast=False, name="margins"
        )

    def compute_gradients(self, data: Any) -> tuple[Gradients, Logs]:
        if not isinstance(data[1], dict) or "indices" not in data[1]:
            raise UserError(
                "MMA must know which training image is which. Give the labels as "
                '{"labels": labels, "indices": np.arange(len(labels))}.'
            )
        samples, indices = self.unpack(data), tf.cast(data[1]["indices"], tf.int32)
        size, count = global_size(samples.images), self.margins.shape[0]
        tf.debugging.Assert(
            tf.reduce_all((indices >= 0) & (indices < count)),
            [f"Number the indices from 0 to {count - 1}, or raise MMA's `training_size`."],
        )
        samples = samples._replace(extra=(indices, tf.gather(self.margins.value, indices)))
        gradients, logs = self.sum_over_batch(self._boundary_gradients, samples, size)
        sums, visits = tf.unstack(logs.pop(_MARGINS), axis=1)  # a batch can span two epochs
        self.margins.assign(tf.where(visits > 0, sums / visits, self.margins.value))
        return gradients, logs

    def sample_losses(self, samples: Samples, tape: tf.GradientTape) -> tuple[tf.Tensor, tf.Tensor]:
        boundary, margins = samples.extra
        clean = self(samples.images, training=True)
        losses = cross_entropy(samples.targets, clean)
        at_boundary = cross_entropy(samples.targets, self(boundary, training=True))
        at_boundary = tf.where(margins < self.max_margin, at_boundary, 0.0)
        return self.clean_weight * losses + (1 - self.clean_weight) * at_boundary, clean

    def find_boundary(self, samples: Samples, previous: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns boundary points and their margins [B]. A misclassified image has margin 0."""
        images, labels = samples.images, samples.labels
        largest = _SEARCH_OVERSHOOT * self.max_margin
        sample_eps = tf.minimum(tf.maximum(previous, _MIN_EPS), largest)
        eps = sample_eps[:, None, None, None]
        adversarial = self.pgd_attack(
            lambda candidates: log_odds_of_error(self.attack_logits(candidates), labels),
            images,
            uniform_start(samples, eps),
            radius=eps,
            step_size=eps * self.step_size / self.epsilon,
        )
        direction = (adversarial - images) / eps

        def points_at(margins: tf.Tensor) -> tf.Tensor:
            return tf.clip_by_value(images + margins[:, None, None, None] * direction, 0.0, 1.0)

        def bisect(guess: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
            is_beyond = log_odds_of_error(self(points_at(guess), training=False), labels) > 0
            low, high = tf.where(is_beyond, low, guess), tf.where(is_beyond, guess, high)
            return (low + high) / 2, low, high

        zeros = tf.zeros_like(sample_eps)
        state = sample_eps, zeros, zeros + largest
        found = tf.while_loop(lambda *_: True, bisect, state, maximum_iterations=self.bisections)[0]
        margins = tf.where(is_fooled(self(images, training=False), labels), 0.0, found)
        return points_at(margins), margins

    def _boundary_gradients(self, samples: Samples, size: tf.Tensor) -> tuple[Gradients, Logs]:
        indices, previous = samples.extra
        boundary, margins = self.find_boundary(samples, previous)
        gradients, logs = self.loss_gradients(samples._replace(extra=(boundary, margins)), size)
        visits = tf.stack([margins, tf.ones_like(margins)], 1)
        by_index = tf.math.unsorted_segment_sum(visits, indices, self.margins.shape[0])
        return gradients, logs | {_MARGINS: by_index}
