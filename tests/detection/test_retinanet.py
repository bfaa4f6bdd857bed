import functools
import math

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.cli import config, main
from keras_advrobust.detection import DetAdvProp, DetectionTask, RetinaNet
from keras_advrobust.detection.data.synthetic import generate_shapes
from keras_advrobust.detection.models.fpn import FPN
from keras_advrobust.errors import UserError
from keras_advrobust.layers.precision import precision
from tests.detection.small_training import SIZE, make_batch
from tests.step.steps import gradients_of, take_step


def count(layer):
    return sum(math.prod(weight.shape) for weight in layer.trainable_weights)


def training_model():
    keras.utils.set_random_seed(1)
    network = RetinaNet(3, "tiny")
    for block in network.backbone.blocks:  # from 0, no gradient would pass through the block
        block.expand.norm.gamma.assign_add(0.5)
    return DetAdvProp(network, attack=None), make_batch(network.anchors(SIZE))


def test_sizes_equal_those_of_googles_model():
    with keras.StatelessScope(initialize_variables=False):
        network = RetinaNet(90)
    assert (count(network), count(network.backbone)) == (34_070_414, 23_508_032)
    assert len({weight.path for weight in network.weights}) == len(network.weights)


@pytest.mark.parametrize("pytorch_style", [False, True])
@pytest.mark.parametrize("size", [(33, 47), (100, 65)])
def test_any_input_size_gives_the_prior_for_each_anchor(size, pytorch_style):
    network = RetinaNet(2, "tiny", pytorch_style=pytorch_style, anchor_ratios=(1, 3))
    outputs = network(tf.random.uniform([1, *size, 3]))
    assert outputs["class_logits"].shape == (1, len(network.anchors(size)), 2)
    assert outputs["box_codes"].shape == (1, len(network.anchors(size)), 4)
    np.testing.assert_allclose(tf.sigmoid(outputs["class_logits"]), 0.01, atol=2e-3)


def test_the_pyramid_equals_one_of_keras_layers():
    def conv(layer, x, stride=1):
        return keras.ops.conv(x, layer.kernel, stride, "same") + layer.bias

    pyramid = FPN([2, 3, 4], 5)
    c3, c4, c5 = (tf.random.normal([1, side, side, n]) for side, n in [(16, 2), (8, 3), (4, 4)])
    m5 = conv(pyramid.laterals[2], c5)
    m4 = conv(pyramid.laterals[1], c4) + keras.layers.UpSampling2D()(m5)
    m3 = conv(pyramid.laterals[0], c3) + keras.layers.UpSampling2D()(m4)
    expected = list(map(conv, pyramid.convs, [m3, m4, m5]))
    expected.append(conv(pyramid.convs[3], expected[-1], 2))
    expected.append(conv(pyramid.convs[4], tf.nn.relu(expected[-1]), 2))
    for level, wanted in zip(pyramid([c3, c4, c5]), expected, strict=True):
        np.testing.assert_allclose(level, wanted / math.sqrt(1 + 1e-4), atol=1e-5)


@pytest.mark.slow
def test_xla_with_recomputation_gives_the_same_gradients(smooth):
    plain, _ = take_step(training_model)
    other, _ = take_step(training_model, jit_compile=True, recompute=True)
    first, second = (np.concatenate([np.ravel(g) for g in gradients_of(m)]) for m in (plain, other))
    assert np.linalg.norm(first - second) < 1e-3 * np.linalg.norm(first)


def test_only_the_stem_stays_in_float32_under_mixed_precision():
    network = RetinaNet(3, "tiny")
    with precision(network, "bfloat16"):
        forward = tf.function(functools.partial(network, training=True), autograph=False)
        graph = forward.get_concrete_function(tf.TensorSpec([2, 64, 64, 3])).graph
    products = [op for op in graph.get_operations() if op.type in ("Conv2D", "MatMul")]
    types = [op.outputs[0].dtype.name for op in products]
    assert types == ["float32"] + ["bfloat16"] * (len(types) - 1)
    assert {output.dtype for output in graph.outputs} == {tf.float32}


@pytest.mark.parametrize("mode", ["vanilla", "tg", "ntg"])
def test_configs_match_their_names(mode):
    config.parse([f"retinanet_r50_{mode}.gin"], [])
    bindings = config.gin.get_bindings
    with keras.StatelessScope(initialize_variables=False):
        network = bindings("DetectionTask")["make_network"](1)
    assert (type(network), network.variant) == (RetinaNet, "r50")
    attack = bindings("DetAdvProp")["attack"]
    assert (attack and attack.targeted) == {"vanilla": None, "tg": True, "ntg": False}[mode]


@pytest.mark.slow
def test_it_trains_exports_and_is_fine_tuned_with_autoaugment_on_one_class(tmp_path):
    data = generate_shapes(str(tmp_path / "shapes"), train=40, others=8)

    def train(folder, *params, overlays=()):
        params = "NETWORK=@RetinaNet", "RetinaNet.variant='tiny'", "IMAGE_SIZE=64", *params
        flags = [f"--gin_params={param}" for param in (*params, "train.evaluations=1")]
        files = [f"--gin_file={name}" for name in ("demo.gin", *overlays)]
        return main(["train", *files, f"--data={data}", f"--model_dir={folder}", *flags])

    first, second = tmp_path / "first", tmp_path / "second"
    assert train(first, "STEPS=3") == 0
    stage = f"INIT_FROM='{first}'", "CLASSES=['triangle']", "DetAdvProp.attack=None"
    params = *stage, "STEPS=2", "LEARNING_RATE=1e-9"
    assert train(second, *params, overlays=["variants/autoaugment.gin"]) == 0
    old, new = (keras.saving.load_model(run / "model.keras") for run in (first, second))
    kernels = old.class_head.projection.kernel, new.class_head.projection.kernel
    np.testing.assert_allclose(kernels[0][..., 2::3], kernels[1], atol=1e-6)
    with pytest.raises(UserError, match="`make_network` to be RetinaNet"):
        DetectionTask(data, 64, init_from=first)

    assert main(["export", f"--model_dir={second}", f"--output={tmp_path / 'export'}"]) == 0
    exported = tf.saved_model.load(str(tmp_path / "export/1"))
    found = exported.signatures["pixels"](tf.zeros([2, 50, 70, 3], tf.uint8))
    assert found["detection_boxes"].shape == (2, 100, 4)
