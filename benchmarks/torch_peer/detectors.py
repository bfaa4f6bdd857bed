"""effdet's EfficientDet: its training steps, and its way from pixels to boxes."""

from argparse import Namespace
from typing import Any

import effdet
import torch
from effdet.anchors import AnchorLabeler, Anchors
from effdet.loss import DetectionLoss

from keras_advrobust.utils.timing import Step

RADIUS = 1 / 255
BOXES_AT_512 = (50, 60, 200, 300), (300, 300, 400, 380)  # as in our own workload


def detector_config(options: Namespace) -> Any:
    config = effdet.get_efficientdet_config(f"tf_efficientdet_{options.model or 'd0'}")
    config.num_classes = options.classes
    if options.size:
        config.image_size = options.size, options.size
    return config


def anchor_labeler(config: Any) -> AnchorLabeler:
    return AnchorLabeler(Anchors.from_config(config), config.num_classes)


def network_and_images(options: Namespace) -> tuple[effdet.EfficientDet, torch.Tensor]:
    network = effdet.EfficientDet(detector_config(options), pretrained_backbone=False)
    images = torch.rand(options.batch, *network.config.image_size, 3).permute(0, 3, 1, 2)
    return network.to(memory_format=torch.channels_last), images


def detect(options: Namespace) -> Step:
    network, images = network_and_images(options)
    with_postprocessing = effdet.DetBenchPredict(network).eval()
    return torch.inference_mode()(lambda: {"boxes": len(with_postprocessing(images)[0])})


class Training:
    """Every pass normalises by its batch, so an auxiliary BatchNorm would add no work."""

    def __init__(self, options: Namespace) -> None:
        self.network, self.images = network_and_images(options)
        config = self.network.config
        boxes = torch.tensor([BOXES_AT_512] * options.batch) * (config.image_size[0] / 512)
        classes = torch.ones(boxes.shape[:2])
        self.targets = anchor_labeler(config).batch_label_anchors(boxes, classes)
        self.criterion = DetectionLoss(config)
        self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1e-4, momentum=0.9)

    def vanilla(self) -> dict[str, float]:
        return self._descend([self.images])

    def det_advprop(self) -> dict[str, float]:
        """The paper's Algorithm 1. Its two attacks share one forward pass."""
        return self._descend([self.images, self._most_harmful(self.attack())])

    def losses(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        values = self.criterion(*self.network(images), *self.targets)
        return dict(zip(("total", "class", "box"), values, strict=True))

    def attack(self) -> list[torch.Tensor]:
        source = self.images.detach().requires_grad_()
        losses = self.losses(source)
        slopes = torch.autograd.grad(losses["class"], source, retain_graph=True)
        slopes += torch.autograd.grad(losses["box"], source)
        return [self.images.add(slope.sign(), alpha=RADIUS) for slope in slopes]

    @torch.no_grad()
    def _most_harmful(self, batches: list[torch.Tensor]) -> torch.Tensor:
        totals = torch.stack([self.losses(images)["total"] for images in batches])
        return batches[totals.argmax()]

    def _descend(self, batches: list[torch.Tensor]) -> dict[str, float]:
        """Each batch's graph is freed before the next is built."""
        total = 0.0
        for images in batches:
            loss = self.losses(images)["total"]
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), max_norm=10)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": total}
