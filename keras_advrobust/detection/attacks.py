"""The attacks that evaluate a detector: FGSM and PGD on its class, box or total loss."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.pgd import PGD
from keras_advrobust.attacks.signed_gradient import LEVEL, project, run_pgd, uniform_noise
from keras_advrobust.detection.anchors import Targets
from keras_advrobust.detection.inference import Inference, Prepared
from keras_advrobust.detection.methods.losses import LOSSES
from keras_advrobust.interfaces import Condition

_TERMS = {"total": (0, 1), "class": (0,), "box": (1,)}  # of `DetectionLoss`'s pair
ATTACKS = ("fgsm", "fgsm_class", "fgsm_box", "pgd", "pgd_class", "pgd_box")


class DetectorAttack(NamedTuple):
    loss: str
    steps: int
    step_share: float  # of epsilon
    random_start: bool

    @classmethod
    def of(cls, cell: Condition) -> "DetectorAttack":
        method, _, loss = str(cell.attack).partition("_")
        if method == "fgsm":
            return cls(loss or "total", 1, 1.0, False)
        steps = cell.steps or PGD.steps
        return cls(loss or "total", steps, max(1 / 4, 1 / steps), True)

    def begin(self, image: Prepared, epsilon: float, seed: list[int]) -> dict[str, np.ndarray]:
        """One image's `start` [H, W, 3] and `radius` [H, W, 1], which is 0 on the padding."""
        start = image["canvas"].numpy()
        height, width = visible_size(image)
        radius = np.zeros((*start.shape[:2], 1), np.float32)
        radius[:height, :width] = epsilon * LEVEL
        if self.random_start:
            start = start + radius * uniform_noise(np.random.default_rng(seed), start.shape)
        return {"start": start, "radius": radius}

    def perturb(
        self,
        inference: Inference,
        canvases: tf.Tensor,
        beginning: dict[str, tf.Tensor],
        targets: Targets,
    ) -> tf.Tensor:
        """The attacked canvases [B, H, W, 3], from a batch of what `begin` gives."""
        loss, radius = LOSSES[inference.loss](), beginning["radius"]

        def objective(candidates: tf.Tensor) -> tf.Tensor:
            terms = loss(inference.outputs(candidates), targets)
            return tf.add_n([terms[index] for index in _TERMS[self.loss]])

        start = project(beginning["start"], canvases, radius)
        step_size = self.step_share * radius
        return run_pgd(
            objective, canvases, start, radius=radius, step_size=step_size, steps=self.steps
        )


def visible_size(image: Prepared) -> tuple[int, int]:
    """The height and width that the image takes up on its canvas."""
    height, width = np.round(image["size"].numpy() * image["scale"].numpy()).astype(int).tolist()
    return height, width
