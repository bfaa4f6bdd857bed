"""The PyTorch side of compare_autoattack.py, which runs it with CASE.npz RADIUS BATCH_SIZE."""

import json
import sys
import time

import numpy as np
import torch
from pyautoattack import AutoAttack
from torch.nn import functional


class Network(torch.nn.Module):
    """The Keras network of compare_autoattack.py, from its weights."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        kernels, biases = weights[::2], weights[1::2]
        self.convolutions = [
            (kernel.permute(3, 2, 0, 1).contiguous(), bias)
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


def main(path: str, radius: float, batch_size: int) -> None:
    case = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    images, labels = case.pop("images").permute(0, 3, 1, 2).contiguous(), case.pop("labels").long()
    network = Network(list(case.values())).eval()
    attack = strongest_autoattack(network, radius, network(images[:1]).shape[1])
    started = time.perf_counter()
    attacked, _ = attack.run_standard_evaluation(images, labels, batch_size=batch_size)
    seconds = time.perf_counter() - started

    def accuracy(images: torch.Tensor) -> float:
        return (network(images).argmax(1) == labels).double().mean().item()

    figures = {"accuracy": accuracy(attacked), "seconds": seconds, "clean": accuracy(images)}
    print(json.dumps({**figures, "stages": attack.attacks_to_run}))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]))
