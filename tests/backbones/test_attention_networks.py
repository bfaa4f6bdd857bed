import contextlib
import functools
import json

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from keras_advrobust.classification.models import layers
from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.classification.models.visformer import Visformer
from keras_advrobust.errors import UserError
from keras_advrobust.layers.fused import fast_gradients
from tests.backbones import timm_references
from tests.classification.small_training import attention_kernels

DEIT, VISFORMER = "deit_tiny_patch16_224", "visformer_tiny"
NETWORKS = {DEIT: DeiT, VISFORMER: Visformer}
REFERENCES = dict(np.load(timm_references.FILE))

each_small_network = pytest.mark.parametrize(
    "build",
    [
        lambda: DeiT(3, (32, 48), width=12, depth=2, heads=2, patch_size=8, mean=(0.5, 0.4, 0.3)),
        lambda: Visformer(3, (32, 64), width=16, depths=(1, 1, 1), heads=2, stem_width=4),
    ],
    ids=["deit", "visformer"],
)


def seeded_weights(architecture):
    return timm_references.random_weights(json.loads(REFERENCES[f"{architecture}.shapes"].item()))


def write_checkpoint(folder, architecture, weights, mean=timm_references.MEAN):
    preprocessing = {"mean": mean, "std": timm_references.STD}
    config = {"architecture": architecture, "pretrained_cfg": preprocessing}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def folder_of(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        return write_checkpoint(folder, architecture, seeded_weights(architecture))

    return folder_of


def logits_and_gradients(network, images, training=False):
    """The first gradient is the images'."""
    images = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(images)
        logits = network(images, training=training)
        mix = logits[0] * timm_references.LOGIT_WEIGHTS
    return logits, tape.gradient(mix, [images, *network.trainable_variables])


def count(variables):
    return sum(np.prod(variable.shape) for variable in variables)


@pytest.mark.parametrize(
    ("network_class", "parameters", "kernels", "kernel_values"),
    [(DeiT, 5_717_416, 24, 1_769_472), (Visformer, 10_321_368, 16, 2_949_120)],
)
def test_sizes_are_the_published_ones(network_class, parameters, kernels, kernel_values):
    network = network_class()
    assert count(network.trainable_weights) == parameters
    assert len(attention_kernels(network)) == kernels
    assert count(attention_kernels(network)) == kernel_values


@pytest.mark.parametrize("case", timm_references.CASES)
def test_logits_and_input_gradients_match_timm(case, checkpoint):
    architecture, size, training = timm_references.CASES[case]
    network = NETWORKS[architecture].from_timm(checkpoint(architecture), 3, size)
    logits, gradients = logits_and_gradients(network, timm_references.random_images(size), training)
    np.testing.assert_allclose(logits, REFERENCES[f"{case}.logits"], rtol=0, atol=1e-4)
    expected = REFERENCES[f"{case}.gradient"]
    # Input gradients are far below 1, so the tolerance is relative to the largest.
    tolerance = 1e-4 * min(1, np.abs(expected).max())
    found = timm_references.sample(gradients[0])
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("architecture", "shallow"), [(DEIT, {"depth": 1}), (VISFORMER, {"depths": (1, 1, 1)})]
)
def test_another_class_count_renews_only_the_head(architecture, shallow, checkpoint):
    same, other = (
        NETWORKS[architecture].from_timm(checkpoint(architecture), classes, (64, 32), **shallow)
        for classes in (3, 2)
    )
    for loaded, expected in zip(other.weights[:-2], same.weights[:-2], strict=True):
        np.testing.assert_array_equal(loaded, expected)
    assert np.any(same.head.bias)
    np.testing.assert_array_equal(other.head.bias, [0, 0])


def test_normalisation_comes_from_the_checkpoint(tmp_path):
    folder = write_checkpoint(tmp_path, DEIT, seeded_weights(DEIT), mean=(0.5, 0.5, 0.5))
    assert DeiT.from_timm(folder, 2, 32, depth=1).mean == (0.5, 0.5, 0.5)


def test_weights_of_another_network_are_refused(checkpoint, tmp_path):
    with pytest.raises(UserError, match="do not fit"):
        Visformer.from_timm(checkpoint(DEIT), 2, 32, depths=(1, 1, 1))
    with pytest.raises(UserError, match="do not fit"):
        DeiT.from_timm(checkpoint(DEIT), 2, 32, depth=1, width=96)
    distilled = seeded_weights(DEIT) | {"pos_embed": np.zeros((1, 198, 192), "float32")}
    with pytest.raises(UserError, match="distillation token"):
        DeiT.from_timm(write_checkpoint(tmp_path, DEIT, distilled), 2, 32, depth=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: DeiT(2, 100), "multiple of 16"),
        (lambda: Visformer(2, (64, 48)), "multiple of 32"),
        (lambda: DeiT(2, 32, width=10), "multiple of its heads"),
        (lambda: Visformer(2, 32, width=12), "multiple of 8"),
    ],
)
def test_impossible_sizes_get_a_hint(build, message):
    with pytest.raises(UserError, match=message):
        build()


@each_small_network
def test_images_of_another_size_are_refused(build):
    with pytest.raises(ValueError, match="expected shape"):
        build()(np.zeros((1, 64, 96, 3), "float32"))


@each_small_network
def test_a_saved_network_comes_back_the_same(build, tmp_path):
    network = build()
    images = timm_references.random_images(network.image_size)
    network(images, training=True)  # moves the statistics
    network.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(images), network(images))
    assert len(attention_kernels(loaded)) == len(attention_kernels(network)) == 4


@each_small_network
def test_inference_is_plain_tensorflow_for_any_batch_size(build):
    network = build()
    traced = tf.function(network).get_concrete_function(tf.TensorSpec(network.input_shape))
    graph = traced.graph.as_graph_def()
    assert not graph.library.function
    assert not {node.op for node in graph.node} & {"PyFunc", "EagerPyFunc", "IdentityN"}
    images = timm_references.random_images(network.image_size)
    np.testing.assert_allclose(traced(images[:1]), traced(images)[:1], atol=1e-5)


@pytest.mark.parametrize("variant", ["fast_gradients", "one_group_at_a_time"])
def test_other_implementations_give_the_same_gradients(variant, monkeypatch):
    network = Visformer(3, 32, width=16, depths=(1, 0, 1), heads=2, stem_width=4)
    images = timm_references.random_images(network.image_size)
    expected = logits_and_gradients(network, images)
    if variant == "one_group_at_a_time":
        monkeypatch.setattr(layers, "_grouped_conv_has_gradient", lambda dtype: False)
    with fast_gradients() if variant == "fast_gradients" else contextlib.nullcontext():
        found = logits_and_gradients(network, images)
    for value, reference in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(value, reference, atol=1e-5 * np.abs(reference).max())
