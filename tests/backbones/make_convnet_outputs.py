"""Writes convnet_outputs.npz: timm's features for seeded weights. Needs PyTorch and timm."""

import zlib
from pathlib import Path

import numpy as np

OUTPUTS = Path(__file__).with_name("convnet_outputs.npz")
IMAGE = np.random.default_rng(0).normal(size=(1, 32, 40, 3)).astype("float32")


def seeded_tensor(name, shape):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) == 4:
        return random.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("float32")
    centre = 1 if name.endswith(("weight", "running_var")) else 0
    return (centre + random.uniform(-0.2, 0.2, shape)).astype("float32")


def main():
    import timm
    import torch

    arrays = {}
    for architecture in "efficientnet_b0", "tf_efficientnet_b1", "resnet50":
        model = timm.create_model(architecture, features_only=True, out_indices=(2, 3, 4)).eval()
        shapes = {name: tuple(x.shape) for name, x in model.state_dict().items() if x.ndim}
        weights = {name: torch.tensor(seeded_tensor(name, shape)) for name, shape in shapes.items()}
        model.load_state_dict(weights, strict=False)
        arrays[f"{architecture}/names"] = np.array(list(shapes), "S")
        arrays[f"{architecture}/shapes"] = np.array([(*s, 0, 0, 0)[:4] for s in shapes.values()])
        for level, feature in enumerate(model(torch.tensor(IMAGE).permute(0, 3, 1, 2))):
            arrays[f"{architecture}/{level}"] = feature.detach().permute(0, 2, 3, 1).numpy()
    np.savez_compressed(OUTPUTS, **arrays)


if __name__ == "__main__":
    main()
