"""The attacks that evaluate a detector: FGSM and PGD on its class, box or total loss."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.pgd import PGD
from keras_advrobust.attacks.signed_gradient import EPSILON_UNIT, project, run_pgd, uniform_noise
from keras_advrobust.detection.anchors import Targets
from keras_advrobust.detection.inference import Inference, Prepared
from keras_advrobust.detection.methods.losses import LOSSES
from keras_advrobust.interfaces import Condition

_LOSS_TERMS = {"total": (0, 1), "class": (0,), "box": (1,)}  # indices into (class, box)
ATTACKS = ("fgsm", "fgsm_class", "fgsm_box", "pgd", "pgd_class", "pgd_box")


class DetectorAttack(NamedTuple):
    """An attack's settings. The field names are keys in metrics.json."""

    loss: str
    steps: int
    step_share: float  # the step size, as a fraction of epsilon
    random_start: bool

    @classmethod
    def from_condition(cls, condition: Condition) -> "DetectorAttack":
        method, _, loss = str(condition.attack).partition("_")
        if method == "fgsm":
            return cls(loss or "total", 1, 1.0, False)
        steps = condition.steps or PGD.steps
        return cls(loss or "total", steps, max(1 / 4, 1 / steps), True)

    def initial_state(
        self, image: Prepared, epsilon: float, seed: list[int]
    ) -> dict[str, np.ndarray]:
        """Returns one image's `start` [H, W, 3] and `eps` [H, W, 1], which is 0 on the padding."""
        start = image["canvas"].numpy()
        height, width = visible_size(image)
        eps = np.zeros((*start.shape[:2], 1), np.float32)
        eps[:height, :width] = epsilon * EPSILON_UNIT
        if self.random_start:
            start = start + eps * uniform_noise(np.random.default_rng(seed), start.shape)
        return {"start": start, "eps": eps}

    def perturb(
        self,
        inference: Inference,
        canvases: tf.Tensor,
        initial: dict[str, tf.Tensor],
        targets: Targets,
    ) -> tf.Tensor:
        """Returns adversarial canvases [B, H, W, 3]. `initial` is a batch of `initial_state`s."""
        loss, eps = LOSSES[inference.loss](), initial["eps"]

        def objective(candidates: tf.Tensor) -> tf.Tensor:
            terms = loss(inference.outputs(candidates), targets)
            return tf.add_n([terms[index] for index in _LOSS_TERMS[self.loss]])

        start = project(initial["start"], canvases, eps)
        step_size = self.step_share * eps
        return run_pgd(
            objective, canvases, start, radius=eps, step_size=step_size, steps=self.steps
        )


def visible_size(image: Prepared) -> tuple[int, int]:
    """The height and width that the image takes up on its canvas."""
    height, width = np.round(image["size"].numpy() * image["scale"].numpy()).astype(int).tolist()
    return height, width
