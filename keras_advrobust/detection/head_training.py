"""The stage in which a new pyramid and heads learn on a frozen, pretrained backbone."""

from typing import Any

import keras

from keras_advrobust.detection.det_advprop import DetAdvProp
from keras_advrobust.layers import MAIN, split_norms
from keras_advrobust.step import Logs


class HeadTraining(DetAdvProp):
    """Vanilla training of all but the backbone, with the network and the loss of `later`.

    A step costs under half of a full one, and the backbone is spared the gradients of untrained
    heads. The auxiliary BatchNorm branches follow the main one, so `later` starts from it.
    """

    def __init__(self, later: DetAdvProp) -> None:
        options = {name: getattr(later, name) for name in ("weight_decay", "clip_norm", "seed")}
        super().__init__(later.network, None, later.detection_loss, **options)

    @property
    def trainable_weights(self) -> list[keras.Variable]:
        frozen = {id(weight) for weight in self.network.backbone.weights}
        return [weight for weight in super().trainable_weights if id(weight) not in frozen]

    def train_step(self, data: Any) -> Logs:
        logs = super().train_step(data)
        for norm in (each for each in split_norms(self.network) if not each.frozen_statistics):
            for branch in (each for name, each in norm.branches.items() if name != MAIN):
                for copy, weight in zip(branch.weights, norm.branches[MAIN].weights, strict=True):
                    copy.assign(weight)
        return logs
