"""BatchNorm with a main branch and any number of auxiliary ones."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_advrobust.distributed import replicas
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.layers.mode import MAIN, current_mode
from keras_advrobust.utils.private_api import all_layers


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """One branch's weights, each of shape [channels]. Gamma or beta may be switched off."""

    gamma: keras.Variable | None
    beta: keras.Variable | None
    moving_mean: keras.Variable
    moving_variance: keras.Variable

    @property
    def weights(self) -> list[keras.Variable]:
        weights = self.gamma, self.beta, self.moving_mean, self.moving_variance
        return [weight for weight in weights if weight is not None]

    def scale_and_offset(self) -> tuple[tf.Tensor, tf.Tensor]:
        shape = self.moving_mean.shape
        return (
            tf.ones(shape) if self.gamma is None else self.gamma.value,
            tf.zeros(shape) if self.beta is None else self.beta.value,
        )


@keras.saving.register_keras_serializable("keras_advrobust")
class SplitBatchNormalization(keras.layers.BatchNormalization):
    """Normalises with the branch that `norm_mode` names.

    The layer's own weights are the main branch. Auxiliary branches belong to whoever adds them (see
    `add_branch`), so a network that holds this layer is always saved and exported without them.

    Args:
        momentum: Decay of the moving statistics.
        epsilon: Added to the variance.
        frozen_statistics: Always normalise by the moving statistics and never update them.
            Gamma and beta still train; `trainable=False` freezes those too.
        synchronized: Take batch statistics over all replicas.
        **kwargs: `keras.layers.BatchNormalization`'s other arguments, except for `renorm`.
    """

    def __init__(
        self,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        frozen_statistics: bool = False,
        synchronized: bool = False,
        **kwargs: Any,
    ) -> None:
        if kwargs.get("renorm"):
            raise UserError("SplitBatchNormalization does not support renorm.")
        super().__init__(momentum=momentum, epsilon=epsilon, synchronized=synchronized, **kwargs)
        self.autocast = False  # the output has the input's precision, and statistics are float32
        self.frozen_statistics = frozen_statistics
        self.branches: dict[str, Branch] = {}

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        self.input_spec = None  # Keras's spec would fix the input's rank
        self.reset_branches()

    def reset_branches(self) -> None:
        """Removes the auxiliary branches."""
        main = Branch(self.gamma, self.beta, self.moving_mean, self.moving_variance)
        self.branches = {MAIN: main}

    def add_branch(self, name: str) -> Branch:
        """Returns the named branch, which starts as a copy of the main one if it is new."""
        if not self.built:
            raise UserError("Build the model, and load its weights, before adding a branch.")
        if name not in self.branches:
            with keras.name_scope(f"{self.path.replace('/', '_')}_{name}"):
                weights = self.gamma, self.beta, self.moving_mean, self.moving_variance
                self.branches[name] = Branch(*(None if w is None else _copy(w) for w in weights))
        return self.branches[name]

    @keras.layers.Layer.trainable.setter
    def trainable(self, value: bool) -> None:
        keras.layers.Layer.trainable.fset(self, value)
        for branch in self.branches.values():
            for weight in branch.weights[:-2]:  # all but the statistics
                weight.trainable = bool(value)

    def uses_batch_statistics(self, training: bool | None) -> bool:
        requested = current_mode().batch_statistics
        wanted = bool(training) if requested is None else requested
        return wanted and self.trainable and not self.frozen_statistics

    def scale_and_shift(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The affine map that the moving statistics make, for folding into a convolution."""
        branch = self._active_branch()
        return self._affine_map(branch, branch.moving_mean, branch.moving_variance)

    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        axis = self.axis % inputs.shape.rank
        if not self.uses_batch_statistics(training):
            return _apply_affine(inputs, axis, *self.scale_and_shift())
        branch, mode = self._active_branch(), current_mode()
        is_cross_replica = self.synchronized and replicas.replica_count() > 1
        if is_cross_replica or mask is not None or (inputs.shape.rank, axis) != (4, 3):
            mean, variance = _moments(tf.cast(inputs, tf.float32), axis, mask)
            if is_cross_replica:
                mean, variance = _combine_replica_moments(mean, variance)
            outputs = _apply_affine(inputs, axis, *self._affine_map(branch, mean, variance))
        else:
            outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(
                inputs, *branch.scale_and_offset(), epsilon=self.epsilon
            )
            if mode.update_statistics:
                variance *= _undo_bessel_correction(inputs)
        if mode.update_statistics:
            decay = mode.decay(self.momentum)
            for moving, value in (branch.moving_mean, mean), (branch.moving_variance, variance):
                moving.assign(value + decay * (moving.value - value))
        return outputs

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"frozen_statistics": self.frozen_statistics}

    def _active_branch(self) -> Branch:
        name = current_mode().branch
        if name not in self.branches:
            raise UserError(
                f"{self.name} has no BatchNorm branch '{name}', only {list(self.branches)}. "
                f"Call add_branch(model, '{name}') first."
            )
        return self.branches[name]

    def _affine_map(
        self, branch: Branch, mean: tf.Tensor, variance: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        gamma, beta = branch.scale_and_offset()
        scale = tf.math.rsqrt(tf.add(variance, self.epsilon)) * gamma  # rounds as Keras does
        return scale, tf.subtract(beta, scale * mean)


def split_norms(model: keras.Layer) -> list[SplitBatchNormalization]:
    """Every SplitBatchNormalization in `model`, at any depth."""
    return [layer for layer in all_layers(model) if isinstance(layer, SplitBatchNormalization)]


def plain_norms(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """Every BatchNormalization in `model` that is not split."""
    norms = (x for x in all_layers(model) if isinstance(x, keras.layers.BatchNormalization))
    return [norm for norm in norms if not isinstance(norm, SplitBatchNormalization)]


def require_batch_norm(model: keras.Layer) -> None:
    if not (split_norms(model) or plain_norms(model)):
        raise UserError(
            f"{model.name} has no BatchNormalization layer, so it has nothing to split into "
            "branches. MaxMaxAttack(branch='main') gives it ordinary adversarial training."
        )


def is_synchronized(model: keras.Layer) -> bool:
    """Whether BatchNorm runs collective operations, which `tf.while_loop` and `tf.cond` forbid."""
    has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    return has_replicas and any(getattr(x, "synchronized", False) for x in all_layers(model))


def with_all_branches(model: keras.Layer) -> list[keras.Variable]:
    """The model's variables, and the weights of its auxiliary branches."""
    branches = [b for n in split_norms(model) for name, b in n.branches.items() if name != MAIN]
    return model.variables + [weight for branch in branches for weight in branch.weights]


def moving_statistics(model: keras.Layer) -> list[keras.Variable]:
    """The means and variances that training updates, in every branch and in Keras's BatchNorm."""
    owners = plain_norms(model)
    for norm in split_norms(model):
        owners += [] if norm.frozen_statistics else norm.branches.values()
    return [variable for x in owners for variable in (x.moving_mean, x.moving_variance)]


def add_branch(model: keras.Layer, name: str) -> list[keras.Variable]:
    """Gives each split BatchNorm in a built model the named branch, copied from its main one.

    Returns:
        The branch's weights. They are not among the model's: the caller trains and saves them.
    """
    require_batch_norm(model)
    if plain := [norm.name for norm in plain_norms(model)]:
        raise UserError(
            f"{model.name} has BatchNormalization that is not split ({first_few(plain)}). "
            "Call keras_advrobust.layers.convert_to_split on it first."
        )
    return [weight for norm in split_norms(model) for weight in norm.add_branch(name).weights]


def _copy(weight: keras.Variable) -> keras.Variable:
    copy = keras.Variable(
        weight.numpy(), trainable=weight.trainable, autocast=False, name=weight.name
    )
    copy.constraint = weight.constraint
    return copy


def _moments(inputs: tf.Tensor, axis: int, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    axes = [other for other in range(inputs.shape.rank) if other != axis]
    if mask is not None:
        return tf.nn.weighted_moments(inputs, axes, tf.cast(mask, tf.float32)[..., None])

    def mean_of(x: tf.Tensor) -> tf.Tensor:
        # One long sum has so much rounding error that gradients would vary by 1e-4 with sharding.
        for other in reversed(axes):
            x = tf.reduce_mean(x, other, keepdims=True)
        return x

    mean = mean_of(inputs)
    variance = mean_of(tf.math.squared_difference(inputs, tf.stop_gradient(mean)))
    return tf.reshape(mean, [-1]), tf.reshape(variance, [-1])


def _combine_replica_moments(mean: tf.Tensor, variance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Combines the moments of equal shards in one all-reduce, without computing E[x²] - E[x]²."""
    means, variances = tf.unstack(replicas.all_gather(tf.stack([mean, variance])), axis=1)
    mean, variance_of_means = tf.nn.moments(means, [0])
    return mean, variance_of_means + tf.reduce_mean(variances, 0)


def _apply_affine(inputs: tf.Tensor, axis: int, scale: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    if trailing_axes := inputs.shape.rank - 1 - axis:
        scale, shift = (tf.reshape(x, [-1] + [1] * trailing_axes) for x in (scale, shift))
    return inputs * tf.cast(scale, inputs.dtype) + tf.cast(shift, inputs.dtype)


def _undo_bessel_correction(inputs: tf.Tensor) -> tf.Tensor | float:
    """The fused operation returns the sample variance, but Keras keeps the population variance."""
    count = inputs.shape[:-1].num_elements()
    if count is None:
        count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
    return 1 - 1 / count
