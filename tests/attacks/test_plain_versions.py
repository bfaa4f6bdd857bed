"""Each attack against a slow version of its definition: one image at a time, in float64."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import tensorflow as tf

from keras_advrobust.attacks import APGD, FAB, FGSM, MIM, PGD, RFGSM, Square, TargetedAPGD
from keras_advrobust.attacks.apgd import checkpoint_periods
from keras_advrobust.attacks.base import Batch
from keras_advrobust.attacks.fab import project_to_hyperplane
from keras_advrobust.attacks.square import square_side

EPSILON = 16
EPS = EPSILON / 255


def plain_network(model):
    first, first_bias, second, second_bias = (w.astype(float) for w in model.get_weights())
    return lambda rows: np.sin((2 * rows - 1) @ first + first_bias) @ second + second_bias


def numeric_gradient(function, point):
    offsets = 1e-5 * np.eye(len(point))
    return (function(point + offsets) - function(point - offsets)) / 2e-5


def cross_entropy(logits):
    return -scipy.special.log_softmax(logits, -1)[..., 0]


def dlr(logits):
    ranked = -np.sort(-logits)
    return -(logits[..., 0] - logits[..., 1:].max(-1)) / (ranked[..., 0] - ranked[..., 2])


def targeted_dlr(logits):
    ranked = -np.sort(-logits)
    return -(logits[..., 0] - logits[..., 2]) / (ranked[..., 0] - ranked[..., 2:4].mean(-1))


def clip(point, image):
    return np.clip(np.clip(point, image - EPS, image + EPS), 0, 1)


def rows(images):
    return np.asarray(images, float).reshape(len(images), -1)


def first_noise(images):
    """The first random values of an attack with seed 0."""
    return rows(2 * np.random.default_rng(0).random(images.shape, np.float32) - 1)


def perturb(attack, images, labels, eps=EPS):
    """One run aimed at class 2, before the result is clipped and scored."""
    batch = Batch(
        tf.constant(images),
        tf.constant(labels, tf.int32),
        tf.fill([len(images)], 2),
        tf.fill([len(images), 1, 1, 1], eps),
    )
    return rows(attack.perturb(batch, np.random.default_rng(0), lambda _: None))


@pytest.mark.parametrize(
    ("attack", "settings", "offset", "steps", "step_size", "momentum"),
    [
        (FGSM, {}, lambda noise: 0, 1, EPS, 0),
        (RFGSM, {}, lambda noise: np.sign(noise) / 2, 1, EPS / 2, 0),
        (PGD, {}, lambda noise: noise, 10, EPS / 4, 0),
        (MIM, {"steps": 6, "step_size": 3, "momentum": 0.8}, lambda noise: noise, 6, 3 / 255, 0.8),
    ],
)
def test_signed_attacks(curved, attack, settings, offset, steps, step_size, momentum):
    model, images, labels = curved
    network = plain_network(model)
    found = rows(attack(model, **settings)(images, labels, epsilon=EPSILON).images)
    for image, noise, actual in zip(rows(images), first_noise(images), found, strict=True):
        point, velocity = clip(image + EPS * offset(noise), image), 0
        for _ in range(steps):
            gradient = numeric_gradient(lambda x: cross_entropy(network(x)), point)
            velocity = momentum * velocity + gradient / np.abs(gradient).mean()
            point = clip(point + step_size * np.sign(velocity), image)
        np.testing.assert_allclose(actual, point, atol=1e-6)


def plain_apgd(loss, image, start, steps, checkpoints):
    point = previous = best = start
    step_size, history, last_checkpoint = 2 * EPS, [loss(start)], 0
    halved, checkpoint_best = True, None
    for step in range(1, steps + 1):
        goal = clip(point + step_size * np.sign(numeric_gradient(loss, point)), image)
        if step > 1:
            goal = clip(point + 0.75 * (goal - point) + 0.25 * (point - previous), image)
        previous, point = point, goal
        history.append(loss(point))
        best = max(best, point, key=loss)
        if step in checkpoints:
            rose = np.diff(history[last_checkpoint:]) > 0
            halved = rose.mean() <= 0.75 or (not halved and loss(best) <= checkpoint_best)
            last_checkpoint, checkpoint_best = step, loss(best)
            if halved:
                step_size, point = step_size / 2, best
    return best


@pytest.mark.parametrize(
    ("attack", "settings", "loss"),
    [(APGD, {}, cross_entropy), (APGD, {"loss": "dlr"}, dlr), (TargetedAPGD, {}, targeted_dlr)],
)
def test_apgd(curved, attack, settings, loss):
    model, images, labels = curved
    network = plain_network(model)
    found = perturb(attack(model, steps=20, **settings), images, labels)
    for image, noise, actual in zip(rows(images), first_noise(images), found, strict=True):
        start = clip(image + EPS * noise / np.abs(noise).max(), image)
        expected = plain_apgd(lambda x: loss(network(x)), image, start, 20, (4, 7, *range(9, 21)))
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_apgd_checkpoints_are_at_the_published_steps():
    assert checkpoint_periods(100) == {
        22: 22,
        41: 19,
        57: 16,
        70: 13,
        80: 10,
        87: 7,
        93: 6,
        99: 6,
    }


def plain_move(point, normal, height):
    def move(norm):
        return np.clip(point - norm * np.sign(height * normal), 0, 1) - point

    return move(scipy.optimize.brentq(lambda norm: height + normal @ move(norm), 0, 1))


def test_fab(curved):
    model, images, labels = curved
    model.layers[-1].bias.assign([3, -9, 0, -9, -9])
    network = plain_network(model)

    def margin_of(points):
        return network(points)[..., 2] - network(points)[..., 0]

    found = perturb(FAB(model, steps=6), images, labels, eps=0.0)
    crossings = 0
    for image, actual in zip(rows(images), found, strict=True):
        point, crossed = image, []
        for _ in range(6):
            normal = numeric_gradient(margin_of, point)
            near = plain_move(point, normal, margin_of(point))
            far = plain_move(image, normal, margin_of(point) + normal @ (image - point))
            alpha = min(abs(near).max() / (abs(near).max() + abs(far).max()), 0.1)
            point = np.clip(
                (1 - alpha) * (point + 1.05 * near) + alpha * (image + 1.05 * far), 0, 1
            )
            if network(point).argmax() != 0:
                crossed.append(point)
                point = image + 0.9 * (point - image)
        expected = min(crossed, key=lambda x: abs(x - image).max(), default=point)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
        crossings += len(crossed)
    assert crossings > len(images)


@pytest.mark.parametrize("height", [-9.0, 0.0, 0.3, 7.0, 500.0])
def test_the_move_to_a_plane_solves_its_linear_program(height):
    random = np.random.default_rng(0)
    point, normal = np.clip(random.uniform(-0.2, 1.2, 48), 0, 1), random.normal(size=48)
    as_image = [tf.constant(values, tf.float32, (1, 4, 4, 3)) for values in (point, normal)]
    move = project_to_hyperplane(*as_image, tf.constant([height])).numpy().ravel()
    program = scipy.optimize.linprog(
        c=[0] * 48 + [1],
        A_ub=np.c_[np.r_[np.eye(48), -np.eye(48)], -np.ones(96)],
        b_ub=np.zeros(96),
        A_eq=[[*normal, 0]],
        b_eq=[-height],
        bounds=[*zip(-point, 1 - point, strict=True), (0, None)],
    )
    if program.success:
        assert abs(move).max() == pytest.approx(program.fun, abs=1e-6)
        assert normal @ move == pytest.approx(-height, abs=1e-4)
    else:
        np.testing.assert_allclose(point + move, normal < 0, atol=1e-6)


def test_square_starts_with_stripes_and_then_paints_one_square(curved):
    model, _, labels = curved
    gray = np.full((len(labels), *model.input_shape[1:]), 0.5, np.float32)
    before, after = (
        Square(model, queries=queries)(gray, labels, epsilon=EPSILON) for queries in (1, 2)
    )
    np.testing.assert_allclose(abs(before.images - gray), EPS, atol=1e-6)
    assert not np.ptp(before.images, axis=1).any()
    changed = (before.images != after.images).any(-1).sum((1, 2))
    assert set(changed) == {0, square_side(1, 2, 4, 5) ** 2}
    margins = [result.logits[:, 1:].max(1) - result.logits[:, 0] for result in (before, after)]
    np.testing.assert_array_equal(margins[1] > margins[0], changed > 0)


def test_square_sides_follow_the_published_schedule():
    sides = [square_side(query, 5000, 100, 100) for query in (1, 10, 11, 51, 201, 4000, 4001)]
    assert sides == [89, 89, 63, 45, 32, 11, 8]
    assert square_side(1, 5000, 3, 100) == 3
