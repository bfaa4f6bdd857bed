import functools
import json

import numpy as np
import pytest
import safetensors.numpy

from keras_advrobust.detection import EfficientDet, from_imagenet
from keras_advrobust.errors import UserError
from tests.backbones.make_efficientnet_outputs import IMAGE, OUTPUTS, seeded_tensor

TIMM = np.load(OUTPUTS)


def write_timm_folder(folder, architecture, mean, std):
    names, shapes = TIMM[f"{architecture}/names"].astype(str), TIMM[f"{architecture}/shapes"]
    tensors = {n: seeded_tensor(n, tuple(s[s > 0])) for n, s in zip(names, shapes, strict=True)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": mean, "std": std}}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("architecture", "variant", "mean", "std", "normalization"),
    [
        ("efficientnet_b0", "d0", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "imagenet"),
        ("tf_efficientnet_b1", "d1", (0.5,) * 3, (0.5,) * 3, "advprop"),
    ],
)
def test_features_equal_timms(architecture, variant, mean, std, normalization, tmp_path):
    folder = write_timm_folder(tmp_path, architecture, mean, std)
    network = from_imagenet(1, folder, functools.partial(EfficientDet, variant=variant))
    assert network.normalization == normalization
    for level, feature in enumerate(network.backbone(IMAGE)):
        expected = TIMM[f"{architecture}/{level}"]
        np.testing.assert_allclose(feature, expected, atol=1e-4 * np.abs(expected).max())


def test_weights_of_a_deeper_model_are_refused(tmp_path):
    folder = write_timm_folder(tmp_path, "tf_efficientnet_b1", (0.5,) * 3, (0.5,) * 3)
    with pytest.raises(UserError, match="D0 takes B0's"):
        from_imagenet(1, folder)


def test_an_incomplete_folder_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"needs timm's model\.safetensors"):
        from_imagenet(1, str(tmp_path))
