import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.detection import EfficientDet
from keras_advrobust.detection.models.efficientdet import VARIANTS
from keras_advrobust.errors import UserError


@pytest.mark.parametrize(
    ("variant", "parameters", "anchors"),
    [
        ("d0", 3_880_067, 49_104),
        ("d1", 6_625_898, 76_725),
        ("d2", 8_097_039, 110_484),
        ("d3", 12_032_296, 150_381),
        ("d4", 20_723_675, 196_416),
        ("d5", 33_653_315, 306_900),
        ("d6", 51_871_782, 306_900),
        ("d7", 51_871_782, 441_936),
    ],
)
def test_sizes_equal_the_published_ones(variant, parameters, anchors):
    with keras.StatelessScope(initialize_variables=False):
        network = EfficientDet(90, variant)
    assert sum(math.prod(weight.shape) for weight in network.trainable_weights) == parameters
    assert len(network.anchors((VARIANTS[variant].image_size,) * 2)) == anchors
    assert len({weight.path for weight in network.weights}) == len(network.weights)


@pytest.mark.parametrize("pytorch_style", [False, True])
@pytest.mark.parametrize("size", [(33, 47), (100, 65)])
def test_any_input_size_gives_one_output_for_each_anchor(size, pytorch_style):
    network = EfficientDet(2, "tiny", pytorch_style=pytorch_style, anchor_ratios=(1, 3))
    outputs = network(tf.random.uniform([1, *size, 3]))
    assert outputs["class_logits"].shape == (1, len(network.anchors(size)), 2)
    assert outputs["box_codes"].shape == (1, len(network.anchors(size)), 4)


def test_keras_file_round_trip(tmp_path):
    network = EfficientDet(2, "tiny", "advprop", pytorch_style=True, anchor_scale=3)
    network.set_weights([np.random.uniform(0.1, 0.3, w.shape) for w in network.weights])
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_config() == network.get_config()
    np.testing.assert_equal(loaded.get_weights(), network.get_weights())


def test_all_but_each_stages_first_block_are_residual():
    with keras.StatelessScope(initialize_variables=False):
        blocks = EfficientDet(1, "d1").backbone.blocks
    assert [i for i, block in enumerate(blocks) if not block.residual] == [0, 2, 5, 8, 12, 16, 21]


def test_integer_images_are_refused():
    with pytest.raises(UserError, match=r"floats in \[0, 1\]"):
        EfficientDet(1, "tiny")(tf.zeros([1, 32, 32, 3], tf.uint8))
