"""Each method's loss and gradient, against its definition worked out in NumPy."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

from keras_advrobust.classification import HAT
from keras_advrobust.classification.methods.cap import self_guided_filter
from keras_advrobust.errors import UserError
from tests.classification import linear
from tests.classification.linear import (
    BIAS,
    EPS,
    INDICES,
    KERNEL,
    LABELS,
    STEPS,
    X,
    Y,
    ce,
    kl,
    numeric_gradient,
    p,
    pgd,
    se,
)
from tests.classification.small_training import GradientRecorder, flat, relative_error

TOLERANCE = 1e-4
MAX_MARGIN = 32 / 255

# Each definition returns the losses as a function of the kernel, and where to take its gradient.


def plain():
    return lambda w: ce(Y, p(X, w)), KERNEL


def fast():
    attacked = pgd(functools.partial(ce, Y), linear.uniform_start(), steps=1, step=10 / 255)
    return lambda w: ce(Y, p(attacked, w)), KERNEL


def at():
    attacked = pgd(functools.partial(ce, Y), linear.uniform_start())
    return lambda w: ce(Y, p(attacked, w)), KERNEL


def avmixup():
    vertex = np.clip(X + 2 * (pgd(functools.partial(ce, Y), linear.uniform_start()) - X), 0, 1)
    u = linear.random_values(tf.random.stateless_uniform, 1, fold=1)
    return lambda w: ce(u * Y + (1 - u) / 3, p(u * X + (1 - u) * vertex, w)), KERNEL


def kl_attack(start=None, steps=STEPS):
    return pgd(
        functools.partial(kl, p(X)), linear.normal_start() if start is None else start, steps
    )


def trades_losses(attacked, beta=6):
    return lambda w: ce(Y, p(X, w)) + beta * kl(p(X, w), p(attacked, w))


def trades():
    return trades_losses(kl_attack()), KERNEL


def score():
    attacked = pgd(functools.partial(se, p(X)), linear.uniform_start())
    return lambda w: se(Y, p(X, w)) + 4 * se(p(X, w), p(attacked, w)), KERNEL


def hat():
    attacked = kl_attack()
    helper_labels = np.eye(3)[p(attacked, linear.HELPER_KERNEL, linear.HELPER_BIAS).argmax(1)]
    losses = trades_losses(attacked, 2.5)
    return lambda w: losses(w) + 0.5 * ce(helper_labels, p(2 * attacked - X, w)), KERNEL


def friendly_attack(tau):
    path = [linear.normal_start()]
    for _ in range(STEPS):
        path.append(kl_attack(path[-1], steps=1))
    wrong = np.array([p(x).argmax(1) != LABELS for x in path])
    stops = [[*np.flatnonzero(column)[tau:], STEPS][0] for column in wrong.T]
    return linear.project(np.array([path[stop][row] for row, stop in enumerate(stops)]))


def fat():
    return trades_losses(friendly_attack(3)), KERNEL


def noisy(losses, gamma):
    gradient = numeric_gradient(lambda w: losses(w).mean(), KERNEL)
    return KERNEL + gamma * np.linalg.norm(KERNEL) * gradient / np.linalg.norm(gradient)


def awp():
    losses = trades_losses(kl_attack())
    return losses, noisy(losses, 0.005)


def cap():
    filtered = self_guided_filter(linear.batch()[0]).numpy().reshape(X.shape).astype(float)
    kernel = noisy(lambda w: ce(Y, p(X, w)) - 3 * kl(p(X, w), p(filtered, w)), 1e-4)
    attacked, soft = linear.normal_start(), 0.03 * p(filtered, kernel) + 0.97 * Y
    for _ in range(STEPS):
        direction = numeric_gradient(lambda x: kl(p(X, kernel), p(x, kernel)), attacked)
        attacked = linear.project(attacked + linear.STEP * np.sign(direction))
    return lambda w: se(soft, p(X, w)) + 3 * se(p(X, w), p(attacked, w)), kernel


def boundary(sample_eps, step=0):
    """Points and margins. The true class's probability is 1/2 where the soft margin is 0."""
    eps = sample_eps[:, None]
    start = linear.uniform_start(eps, step)
    direction = (pgd(functools.partial(ce, Y), start, step=eps / 4, eps=eps) - X) / eps
    margins = np.zeros(len(X))
    for row in np.flatnonzero(p(X).argmax(1) == LABELS):
        guess, low, high = sample_eps[row], 0, 1.05 * MAX_MARGIN
        for _ in range(10):
            is_past = p(np.clip(X + guess * direction, 0, 1))[row, LABELS[row]] < 0.5
            low, high = (low, guess) if is_past else (guess, high)
            guess = margins[row] = (low + high) / 2
    return np.clip(X + margins[:, None] * direction, 0, 1), margins


def mma():
    points, margins = boundary(np.full(len(X), 0.005))
    counted = margins < MAX_MARGIN
    return lambda w: ce(Y, p(X, w)) / 3 + 2 / 3 * counted * ce(Y, p(points, w)), KERNEL


DEFINITIONS = dict(
    zip(
        linear.METHODS,
        [plain, fast, at, trades, avmixup, hat, fat, awp, mma, score, cap],
        strict=True,
    )
)


@functools.cache
def expected(name):
    losses, kernel = DEFINITIONS[name]()
    return losses(kernel).mean(), numeric_gradient(lambda w: losses(w).mean(), kernel)


def compiled(name, rate=0.0, **settings):
    method = linear.build(name, **settings)
    method.compile(GradientRecorder(rate))
    return method


@pytest.mark.parametrize("name", linear.METHODS)
def test_loss_and_gradient_follow_the_definition(name):
    method, (loss, gradient) = compiled(name), expected(name)
    before = flat(method.network.get_weights())
    assert float(method.train_step(linear.batch())["loss"]) == pytest.approx(loss, rel=TOLERANCE)
    assert relative_error(method.optimizer.gradients[:1], [gradient]) < TOLERANCE
    np.testing.assert_array_equal(flat(method.network.get_weights()), before)
    assert list(map(id, method.trainable_weights)) == list(map(id, method.network.weights))


def test_no_method_would_pass_for_another():
    for one, other in itertools.permutations(linear.METHODS, 2):
        assert relative_error([expected(one)[1]], [expected(other)[1]]) > 50 * TOLERANCE


def test_fat_stops_tau_steps_after_a_mistake_and_tau_rises():
    method, attacks = compiled("FAT", tau=2, tau_ramp_steps=4), []
    for step, tau in (0, 0), (1, 1), (3, 2), (9, 2):
        method.optimizer.iterations.assign(0)
        samples = method.unpack(linear.batch())  # with the seeds of step 0
        method.optimizer.iterations.assign(step)
        attacks.append(method.attack(samples).numpy().reshape(X.shape))
        np.testing.assert_allclose(attacks[-1], friendly_attack(tau), atol=1e-6)
    assert len({attack.tobytes() for attack in attacks}) == 3


def test_mma_keeps_each_margin_as_that_image_s_next_epsilon():
    method = compiled("MMA")
    margins = np.zeros(len(X))
    for step in range(2):
        method.train_step(linear.batch())
        _, margins = boundary(np.maximum(margins, 0.005), step)
        np.testing.assert_allclose(method.margins.numpy()[INDICES], margins, atol=1e-6)
    assert not np.delete(method.margins.numpy(), INDICES).any()
    assert margins[1] == 0
    assert margins.max() > MAX_MARGIN > np.median(margins) > 0


def test_mma_finds_the_exact_margin_of_two_classes():
    kernel, bias = KERNEL.copy(), BIAS - [0, 0, 1000]
    logits = X @ kernel + bias
    exact = np.abs(logits[:, 0] - logits[:, 1]) / np.abs(kernel[:, 0] - kernel[:, 1]).sum()
    method = compiled("MMA", model=linear.network(kernel, bias), attack_steps=8, epsilon=8)
    method.train_step((linear.batch()[0], {"labels": logits.argmax(1), "indices": np.arange(8)}))
    limited = np.minimum(exact, 1.05 * 4 * EPS)
    np.testing.assert_allclose(method.margins.numpy()[1:8], limited[1:], atol=2e-4)


def test_soft_labels_are_taken_as_they_are():
    soft, method = 0.7 * Y + 0.1, compiled("TRADES")
    attacked = kl_attack()
    loss = np.mean(ce(soft, p(X)) + 6 * kl(p(X), p(attacked)))
    assert float(method.train_step((linear.batch()[0], soft))["loss"]) == pytest.approx(loss, 1e-4)


def test_wrong_use_gets_a_hint():
    images, labels = linear.batch()
    with pytest.raises(UserError, match='"indices": np'):
        compiled("MMA").train_step((images, LABELS))
    with pytest.raises(tf.errors.InvalidArgumentError, match="from 0 to 9"):
        compiled("MMA").train_step((images, labels | {"indices": INDICES + 1}))
    with pytest.raises(UserError, match="no sample or class weights"):
        compiled("AT").train_step((images, LABELS, np.ones(8)))
    with pytest.raises(UserError, match="`attack_steps` must be"):
        linear.build("AT", attack_steps=0)
    network = linear.network()
    with pytest.raises(UserError, match="Give it a copy"):
        HAT(network, network)
