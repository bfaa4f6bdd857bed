import functools
import json

import numpy as np
import pytest
import safetensors.numpy

from keras_advrobust.detection import EfficientDet, RetinaNet, from_imagenet
from keras_advrobust.errors import UserError
from tests.backbones.make_convnet_outputs import IMAGE, OUTPUTS, seeded_tensor

TIMM = np.load(OUTPUTS)
IMAGENET, ADVPROP = [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], [(0.5,) * 3] * 2
D1 = functools.partial(EfficientDet, variant="d1")
TINY_RETINANET = functools.partial(RetinaNet, variant="tiny")


def write_timm_folder(folder, architecture, mean, std):
    names, shapes = TIMM[f"{architecture}/names"].astype(str), TIMM[f"{architecture}/shapes"]
    tensors = {n: seeded_tensor(n, tuple(s[s > 0])) for n, s in zip(names, shapes, strict=True)}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": mean, "std": std}}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("architecture", "make_network", "scaling", "normalization"),
    [
        ("efficientnet_b0", EfficientDet, IMAGENET, "imagenet"),
        ("tf_efficientnet_b1", D1, IMAGENET, "imagenet"),  # vanilla and Noisy Student weights
        ("tf_efficientnet_b1", D1, ADVPROP, "advprop"),
        ("resnet50", RetinaNet, IMAGENET, "imagenet"),
    ],
)
def test_features_equal_timms(architecture, make_network, scaling, normalization, tmp_path):
    network = from_imagenet(1, write_timm_folder(tmp_path, architecture, *scaling), make_network)
    assert network.normalization == normalization
    for level, feature in enumerate(network.backbone(IMAGE)):
        expected = TIMM[f"{architecture}/{level}"]
        np.testing.assert_allclose(feature, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("make_network", "message"),
    [(EfficientDet, "D0 takes B0's"), (TINY_RETINANET, "to a resnet14's")],
)
def test_weights_of_another_model_are_refused(make_network, message, tmp_path):
    folder = write_timm_folder(tmp_path, "tf_efficientnet_b1", *ADVPROP)
    with pytest.raises(UserError, match=message):
        from_imagenet(1, folder, make_network)


def test_an_incomplete_folder_is_explained(tmp_path):
    with pytest.raises(UserError, match=r"needs timm's model\.safetensors"):
        from_imagenet(1, str(tmp_path))
