"""The seeded weights and images behind timm_references.npz, and the script that makes that file.

In an environment with PyTorch and timm: python -m tests.backbones.timm_references
"""

import json
import math
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_suffix(".npz")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = 3
LOGIT_WEIGHTS = np.float32([1.0, -2.0, 0.5])  # mix the first image's logits for the gradient

# Each is a timm architecture, an image size and whether BatchNorm uses the batch's statistics.
CASES = {
    "deit": ("deit_tiny_patch16_224", (224, 224), False),
    "deit_resampled": ("deit_tiny_patch16_224", (64, 96), False),
    "visformer": ("visformer_tiny", (224, 224), False),
    "visformer_training": ("visformer_tiny", (224, 224), True),
}


def random_weights(shapes):
    """Weights under timm's names, scaled so that every layer matters and none saturates."""
    random = np.random.RandomState(0)  # NumPy never changes this generator's stream
    weights = {}
    for name, shape in shapes.items():
        values = random.uniform(-1, 1, shape).astype("float32")
        if name.endswith(".weight") and len(shape) > 1:
            weights[name] = values * math.sqrt(1.5 / math.prod(shape[1:]))
        elif name.endswith((".weight", ".running_var")):
            weights[name] = 1 + 0.3 * values
        else:
            weights[name] = 0.3 * values
    return weights


def random_images(size):
    return np.random.RandomState(1).uniform(0, 1, (2, *size, 3)).astype("float32")


def sample(gradient):
    """A few hundred values from all over the first image's gradient, to keep the file small."""
    flat = np.ravel(gradient[0])
    return flat[np.random.RandomState(2).choice(flat.size, 400, replace=False)]


def main():
    import timm
    import torch

    references = {}
    for case, (architecture, size, training) in CASES.items():
        model = timm.create_model(architecture, num_classes=CLASSES).train(training)
        shapes = {name: list(x.shape) for name, x in model.state_dict().items() if x.ndim}
        model.load_state_dict({name: torch.tensor(x) for name, x in random_weights(shapes).items()})
        if size != (224, 224):
            model.set_input_size(size)
        images = torch.tensor(random_images(size), requires_grad=True)
        logits = model(((images - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2))
        (logits[0] * torch.tensor(LOGIT_WEIGHTS)).sum().backward()
        references[f"{architecture}.shapes"] = np.bytes_(json.dumps(shapes))
        references[f"{case}.logits"] = logits.detach().numpy()
        references[f"{case}.gradient"] = sample(images.grad.numpy())
    np.savez_compressed(FILE, **references)


if __name__ == "__main__":
    main()
