"""timm's Visformer and DeiT under PGD, and under CAP with the most and the fewest passes."""

import abc
import contextlib
import copy
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from keras_advrobust.utils.timing import Step

TIMM_NAMES = {"visformer": "visformer_tiny", "deit": "deit_tiny_patch16_224"}
RADIUS = 8 / 255
DIVERGENCE_WEIGHT = 3.0
NOISE_SIZE = 1e-4
SMOOTHING = 0.03


def network_and_batch(options: Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    name, side = options.model or "visformer", options.size or 224
    network = timm.create_model(TIMM_NAMES.get(name, name), num_classes=2, img_size=side)
    images = torch.rand(options.batch, side, side, 3).permute(0, 3, 1, 2)
    return network.to(memory_format=torch.channels_last), images, torch.arange(len(images)) % 2


def ten_signed_steps(loss: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    floor, ceiling = (images - RADIUS).clamp(min=0), (images + RADIUS).clamp(max=1)
    point = torch.normal(images, 1e-3).contiguous(memory_format=torch.channels_last)
    for _ in range(10):
        slope = torch.autograd.grad(loss(point.requires_grad_()), point)[0]
        point = point.detach().add(slope.sign(), alpha=RADIUS / 4).clamp_(floor, ceiling)
    return point


def pgd(options: Namespace) -> Step:
    network, images, labels = network_and_batch(options)
    network.eval()

    def step() -> dict[str, float]:
        found = ten_signed_steps(lambda x: functional.cross_entropy(network(x), labels), images)
        return {"images": len(found)}

    return step


def divergence(reference: Tensor, logits: Tensor) -> Tensor:
    gap = reference.log_softmax(1) - logits.log_softmax(1)
    return (reference.softmax(1) * gap).sum(1).mean()


def noisy_weights(network: nn.Module) -> list[Tensor]:
    attentions = [module for name, module in network.named_modules() if name.endswith(".attn")]
    return [layer.weight for each in attentions for layer in (each.qkv, each.proj)]


@contextlib.contextmanager
def shifted(weights: Sequence[Tensor], directions: Sequence[Tensor]) -> Iterator[None]:
    shifts = [
        direction * (NOISE_SIZE * weight.data.norm() / direction.norm().clamp(min=1e-20))
        for weight, direction in zip(weights, directions, strict=True)
    ]
    for weight, shift in zip(weights, shifts, strict=True):
        weight.data += shift
    yield
    for weight, shift in zip(weights, shifts, strict=True):
        weight.data -= shift


class CAP(abc.ABC):
    """The guided filter is left out, in the peer's favour: `filtered` is made once."""

    def __init__(self, options: Namespace) -> None:
        self.network, self.images, self.labels = network_and_batch(options)
        self.filtered = torch.rand_like(self.images)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), lr=1e-4)

    def step(self) -> dict[str, float]:
        attacked = self.attack()
        self.network.train()
        with shifted(noisy_weights(self.network), self.noise_directions()):
            hard = functional.one_hot(self.labels, 2).float()
            goal = hard.lerp(self.filtered_logits().softmax(1), SMOOTHING)
            on_clean = self.network(self.images).softmax(1)
            on_attacked = self.network(attacked).softmax(1)
            error = functional.mse_loss(on_clean, goal)
            loss = error + DIVERGENCE_WEIGHT * functional.mse_loss(on_attacked, on_clean)
            loss.backward()
            self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.item()}

    def surrogate(self, classified: Tensor, clean: Tensor, filtered: Tensor) -> Tensor:
        """What the weight noise raises, from three sets of logits."""
        error = functional.cross_entropy(classified, self.labels)
        return error - DIVERGENCE_WEIGHT * divergence(clean, filtered)

    def filtered_logits(self) -> Tensor:
        return self.network(self.filtered)

    @abc.abstractmethod
    def attack(self) -> Tensor: ...

    @abc.abstractmethod
    def noise_directions(self) -> Sequence[Tensor]: ...


class PublishedCAP(CAP):
    """As in the authors' release: 27 forward passes, and a copy of the network finds the noise."""

    def __init__(self, options: Namespace) -> None:
        super().__init__(options)
        self.twin = copy.deepcopy(self.network)
        self.twin_optimizer = torch.optim.AdamW(self.twin.parameters(), lr=1e-4, maximize=True)

    def attack(self) -> Tensor:
        self.network(self.images)  # the release makes this pass before its attack
        network = self.network.eval()
        return ten_signed_steps(lambda x: divergence(network(self.images), network(x)), self.images)

    def noise_directions(self) -> Sequence[Tensor]:
        self.twin.load_state_dict(self.network.state_dict())
        self.surrogate(*map(self.twin, (self.images, self.images, self.filtered))).backward()
        self.twin_optimizer.step()
        self.twin_optimizer.zero_grad()
        before, after = noisy_weights(self.network), noisy_weights(self.twin)
        return [new.data - old.data for old, new in zip(before, after, strict=True)]


class LeanCAP(CAP):
    """16 forward passes, none of them repeated, and no gradient that goes unused."""

    def attack(self) -> Tensor:
        network = self.network.eval()
        reference = torch.no_grad()(network)(self.images)
        return ten_signed_steps(lambda x: divergence(reference, network(x)), self.images)

    def noise_directions(self) -> Sequence[Tensor]:
        clean, filtered = map(self.network, (self.images, self.filtered))
        rising = self.surrogate(clean, clean, filtered)
        return torch.autograd.grad(rising, noisy_weights(self.network))

    @torch.no_grad()
    def filtered_logits(self) -> Tensor:
        return super().filtered_logits()
