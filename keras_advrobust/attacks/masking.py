"""Checks for gradient masking, which makes attacks fail on a model that is not robust."""

from typing import TypedDict

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_advrobust.attacks import base, losses
from keras_advrobust.attacks.apgd import APGD
from keras_advrobust.attacks.base import Attack, AttackResult, Progress
from keras_advrobust.attacks.classifier import HIDDEN_LOGITS, Classifier, trace_for_any_batch
from keras_advrobust.attacks.pgd import FGSM
from keras_advrobust.attacks.search import linf_norm
from keras_advrobust.attacks.signed_gradient import input_gradient
from keras_advrobust.attacks.square import Square
from keras_advrobust.utils.runtime import without_tf32

_APGD_STEPS = 30
_SQUARE_QUERIES = 300
_REPEATS = 5
_ROUNDING_TOLERANCE = 1e-4
_SAMPLING_NOISE = 0.02  # tolerates one image of the default 64, but not two
_SQUARE_GAIN_IN_AUTOATTACK = 0.002


class Finding(TypedDict):
    """The result of one check, as JSON values."""

    check: str
    suspicious: bool
    value: float
    message: str  # the measurement and, if it is suspicious, what it means


@without_tf32()
def check_gradient_masking(
    model: keras.Model | Classifier,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float = 8,
    autoattack: AttackResult | None = None,
    sample_size: int = 64,
    batch_size: int = 64,
    seed: int = 0,
    progress: Progress = lambda *_: None,
) -> list[Finding]:
    """Runs every check. If one is suspicious, accuracy under attack may be overstated.

    Args:
        model: A classifier, as for `Attack`.
        images: Floats [N, H, W, C] in [0, 1].
        labels: Class numbers [N] or one-hot rows [N, classes].
        epsilon: In units of 1/255.
        autoattack: AutoAttack's result on these images, if there is one. It saves a run of Square.
        sample_size: The size of the random sample for the checks that attack or take gradients.
        batch_size: How many images go through the model at once.
        seed: Seeds the sample and the attacks.
        progress: Passed to the attacks.
    """
    classifier = Classifier.wrap(model)
    images = base.validate_images(images)
    logits = classifier.predict(images, batch_size)
    labels = base.validate_labels(labels, *logits.shape)
    constant = check_constant_prediction(logits.argmax(1), labels)
    sample = np.random.default_rng(seed).permutation(len(images))[:sample_size]
    images, labels = images[sample], labels[sample]

    apgd = APGD(classifier, steps=_APGD_STEPS, batch_size=batch_size, seed=seed)
    fgsm = FGSM(classifier, batch_size=batch_size)
    square = Square(classifier, queries=_SQUARE_QUERIES, batch_size=batch_size, seed=seed)
    robust = apgd(images, labels, epsilon=epsilon, progress=progress).robust

    def gain_over_apgd(attack: Attack, epsilon: float) -> float:
        if not robust.any():
            return 0.0
        result = attack(images[robust], labels[robust], epsilon=epsilon, progress=progress)
        return float((~result.robust).sum() / len(images))

    if autoattack is None:
        gain = gain_over_apgd(square, epsilon)
        black_box = _black_box(gain, _SAMPLING_NOISE, apgd.steps, square.queries)
    else:
        accuracy, settings = autoattack.notes["accuracy_after"], autoattack.notes["settings"]
        gain, cost = accuracy["fab"] - accuracy["square"], (settings["steps"], settings["queries"])
        black_box = _black_box(gain, _SQUARE_GAIN_IN_AUTOATTACK, *cost)
    return [
        constant,
        _hidden_logits(classifier),
        _random_output(classifier, images[:batch_size]),
        _zero_gradient(classifier, images, labels, batch_size),
        _single_step(gain_over_apgd(fgsm, epsilon)),
        _smaller_epsilon(gain_over_apgd(apgd, epsilon / 2)),
        _unlimited_epsilon(apgd(images, labels, epsilon=255, progress=progress).accuracy),
        black_box,
    ]


def _finding(check: str, value: float, limit: float, measured: str, meaning: str) -> Finding:
    suspicious = bool(value > limit)
    message = f"{measured} {meaning}" if suspicious else measured
    return Finding(check=check, suspicious=suspicious, value=float(value), message=message)


def check_constant_prediction(predictions: np.ndarray, labels: np.ndarray) -> Finding:
    """Checks whether the predicted classes [N] have collapsed to one, given the true ones [N]."""
    top_class = np.bincount(predictions).argmax()
    fraction, true_fraction = np.mean(predictions == top_class), np.mean(labels == top_class)
    return _finding(
        "constant_answer",
        fraction,
        1 - (1 - true_fraction) / 10,  # other classes get under a tenth of their true frequency
        f"The model predicts class {top_class} for {fraction:.1%} of the images; "
        f"{true_fraction:.1%} belong to it.",
        "No attack changes a constant prediction, so judge by balanced accuracy.",
    )


def _hidden_logits(classifier: Classifier) -> Finding:
    return _finding(
        "hidden_logits",
        classifier.output_kind == HIDDEN_LOGITS,
        0,
        f"The model ends in {classifier.output_kind}.",
        "Their logits cannot be recovered, and a probability of 0 or 1 has no gradient: "
        "attack a version that returns logits.",
    )


def _random_output(classifier: Classifier, images: np.ndarray) -> Finding:
    repeats = tf.math.l2_normalize([classifier.forward(images) for _ in range(_REPEATS)], axis=2)
    spread = np.ptp(repeats.numpy(), axis=0).max()
    return _finding(
        "random_output",
        spread,
        _ROUNDING_TOLERANCE,
        f"Normalised logits differ by {spread:.2g} between identical calls.",
        "These attacks assume a deterministic model: turn its randomness off for inference.",
    )


def _zero_gradient(
    classifier: Classifier, images: np.ndarray, labels: np.ndarray, batch_size: int
) -> Finding:
    @trace_for_any_batch
    def is_zero(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        def objective(candidates: tf.Tensor) -> tf.Tensor:
            return losses.log_odds_of_error(classifier.logits(candidates), labels)

        return linf_norm(input_gradient(objective, images)) == 0

    batches = [slice(first, first + batch_size) for first in range(0, len(images), batch_size)]
    fraction = np.concatenate([is_zero(images[rows], labels[rows]) for rows in batches]).mean()
    return _finding(
        "zero_gradient",
        fraction,
        0,
        f"The gradient is zero, NaN or missing for {fraction:.1%} of the images.",
        "Gradient attacks fail on those: look for rounding, thresholds or stop_gradient.",
    )


def _single_step(gain: float) -> Finding:
    return _finding(
        "single_step",
        gain,
        _SAMPLING_NOISE,
        f"{gain:.1%} of the images are robust to APGD but not to FGSM.",
        "Many steps should beat one, so the gradients mislead.",
    )


def _smaller_epsilon(gain: float) -> Finding:
    return _finding(
        "smaller_budget",
        gain,
        _SAMPLING_NOISE,
        f"{gain:.1%} of the images are robust to APGD at epsilon but not at half of it.",
        "A larger epsilon should never be weaker, so the gradients mislead.",
    )


def _unlimited_epsilon(accuracy: float) -> Finding:
    return _finding(
        "unlimited_budget",
        accuracy,
        _SAMPLING_NOISE,
        f"{accuracy:.1%} of the images are robust to APGD with an unlimited epsilon.",
        "None should be: the attack is stuck, or the model ignores its input.",
    )


def _black_box(gain: float, limit: float, steps: int, queries: int) -> Finding:
    return _finding(
        "black_box",
        gain,
        limit,
        f"{gain:.1%} of the images are robust to {steps}-step gradient attacks but not to "
        f"{queries}-query Square.",
        "Random search should not beat gradients, so the true accuracy may be lower still.",
    )
