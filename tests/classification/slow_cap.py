"""CAP's step written out from the paper: eager, with a copy of the network and no shared pass."""

import numpy as np
import tensorflow as tf

from keras_advrobust.classification.methods.cap import self_guided_filter
from tests.classification.small_training import attention_kernels


def kl(p, q):
    return tf.reduce_mean(tf.reduce_sum(p * tf.math.log(p / q), 1))


def se(p, q):
    return tf.reduce_mean(tf.reduce_sum((p - q) ** 2, 1))


def ce(p, q):
    return -tf.reduce_mean(tf.reduce_sum(p * tf.math.log(q), 1))


def copy_of(network):
    copy = type(network).from_config(network.get_config())
    copy.set_weights(network.get_weights())
    return copy


def predict(network, images, training=True):
    return tf.nn.softmax(tf.cast(network(images, training=training), tf.float64))


def surrogate_loss(network, images, labels, beta, use_filter=True):
    loss = ce(tf.one_hot(labels, 3, dtype=tf.float64), predict(network, images))
    if use_filter:
        loss -= beta * kl(predict(network, images), predict(network, self_guided_filter(images)))
    return loss


def slow_step(
    network,
    batch,
    seeds,
    tie_breaker,
    *,
    attack_steps,
    gamma,
    beta=3.0,
    inner_distance="kl",
    outer_distance="se",
    use_filter=True,
    use_noise=True,
    noise_off_before_backward=False,
):
    """Returns the loss, the gradients and the moving statistics. `seeds` has one per image.

    Rounding decides the sign of a gradient near 0, so two correct attacks can differ in stray
    pixels. The attacked images `tie_breaker` settle those, provided that 98% of the pixels agree.
    (An attack on weights without the noise differs in over a tenth of them.)
    """
    images, labels = batch
    hard = tf.one_hot(labels, 3, dtype=tf.float64)
    noisy = copy_of(network)
    if use_noise:
        surrogate = copy_of(network)
        with tf.GradientTape() as tape:
            loss = surrogate_loss(surrogate, images, labels, beta, use_filter)
        gradients = tape.gradient(loss, attention_kernels(surrogate))
        for kernel, gradient in zip(attention_kernels(noisy), gradients, strict=True):
            kernel.assign_add(gamma * tf.norm(kernel) * gradient / tf.norm(gradient))

    attacked = images + 0.001 * tf.stack(
        [tf.random.stateless_normal(images.shape[1:], s) for s in seeds]
    )
    for _ in range(attack_steps):
        reference = hard if inner_distance == "ce" else predict(noisy, images, training=False)
        with tf.GradientTape() as tape:
            tape.watch(attacked)
            distance = {"kl": kl, "se": se, "ce": ce}[inner_distance]
            loss = distance(reference, predict(noisy, attacked, training=False))
        attacked += 2 / 255 * tf.sign(tape.gradient(loss, attacked))
        attacked = tf.clip_by_value(attacked, images - 8 / 255, images + 8 / 255)
        attacked = tf.clip_by_value(attacked, 0, 1)
    if np.mean(np.abs(attacked - tie_breaker) > 1e-6) < 0.02:
        attacked = tie_breaker

    soft = 0.03 * predict(noisy, self_guided_filter(images)) + 0.97 * hard if use_filter else hard
    to_label, to_clean = {"se": (se, se), "kl": (ce, kl)}[outer_distance]
    with tf.GradientTape(persistent=True) as tape:
        outputs = [predict(noisy, images), predict(noisy, attacked)]
        loss = to_label(soft, outputs[0]) + beta * to_clean(*outputs)
    gradients = tape.gradient(loss, noisy.trainable_variables)
    if noise_off_before_backward:
        # A tape keeps the values it read, so this mistake has to be staged: the noisy outputs'
        # error is sent back through the clean weights.
        errors, clean = tape.gradient(loss, outputs), copy_of(network)
        with tf.GradientTape() as tape:
            outputs = [predict(clean, images), predict(clean, attacked)]
        gradients = tape.gradient(outputs, clean.trainable_variables, errors)
    return loss, gradients, noisy.non_trainable_variables
