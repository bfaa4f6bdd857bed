"""pyautoattack on a case that autoattack_case.py wrote."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from pyautoattack import AutoAttack
from torch.nn import functional

from keras_advrobust.utils.timing import Step


class Network(torch.nn.Module):
    """The Keras network of autoattack_case.py, from its weights."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        kernels, biases = weights[::2], weights[1::2]
        self.convolutions = [
            (kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last), bias)
            for kernel, bias in zip(kernels[:2], biases[:2], strict=True)
        ]
        self.hidden = kernels[2].T.contiguous(), biases[2]
        self.head = kernels[3].T.contiguous(), biases[3]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = 2 * images - 1
        for kernel, bias in self.convolutions:
            features = functional.conv2d(features, kernel, bias, stride=2).relu()
        features = features.permute(0, 2, 3, 1).flatten(1)
        return functional.linear(functional.linear(features, *self.hidden).relu(), *self.head)


def strongest_autoattack(network: Network, radius: float, class_count: int) -> AutoAttack:
    """The standard version or, where that fails for want of classes, the stages that do run."""
    if class_count >= 4:
        attack = AutoAttack(network, eps=radius, seed=0)
    else:
        stages = ["apgd-ce", *(["apgd-dlr"] if class_count == 3 else []), "fab-t", "square"]
        attack = AutoAttack(network, eps=radius, seed=0, version="custom", attacks=stages)
        attack.apgd.n_restarts = attack.fab.n_restarts = 1
    attack.fab.n_target_classes = attack.apgd_targeted.n_target_classes = min(9, class_count - 1)
    return attack


def autoattack(options: Namespace) -> Step:
    case, weights = (np.load(Path(options.data, name)) for name in ("case.npz", "weights.npz"))
    network = Network([torch.from_numpy(array) for array in weights.values()]).eval()
    images = torch.from_numpy(case["images"]).permute(0, 3, 1, 2).contiguous()
    labels = torch.from_numpy(case["labels"]).long()
    radius, class_count = float(case["epsilon"]) / 255, network(images[:1]).shape[1]
    attack = strongest_autoattack(network, radius, class_count)

    def step() -> dict[str, float]:
        attacked, _ = attack.run_standard_evaluation(images, labels, batch_size=options.batch)
        return {"robust_accuracy": (network(attacked).argmax(1) == labels).double().mean().item()}

    return step
