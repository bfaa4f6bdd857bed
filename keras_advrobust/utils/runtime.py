"""Controls how TensorFlow traces, orders and runs graphs."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from keras_advrobust.utils.private_api import is_in_xla, noinline_function, optimization_barrier

T = TypeVar("T")


def compile_function(function: Callable[..., Any], use_xla: bool) -> Callable[..., Any]:
    """Wraps a training step in a `tf.function` that skips the graph optimizer."""
    return without_graph_optimizer(tf.function(function, jit_compile=use_xla, autograph=False))


def without_graph_optimizer(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Turns Grappler off for each call. On a training step it takes 30 s and gains nothing."""

    def call(*arguments: Any) -> Any:
        with use_graph_optimizer(False):
            return compiled(*arguments)

    return call


@contextlib.contextmanager
def use_graph_optimizer(enabled: bool) -> Iterator[None]:
    options = tf.config.optimizer.get_experimental_options()
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not enabled})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options(options)


def subgraph(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Traces a function of encoded bytes once, and keeps it from being inlined.

    In an inlined function, a branch that is not taken still costs time for each of its operations.
    """
    return noinline_function(function, [tf.TensorSpec([], tf.string)])


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Turns off TensorFloat-32, with which GPUs from Ampere on keep only 10 bits of mantissa.

    The setting is global. It is read when a kernel runs or XLA compiles, and not when a function
    is traced, so this scope must enclose the calls.
    """
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


@contextlib.contextmanager
def scoped_value(variable: contextvars.ContextVar, value: T) -> Iterator[T]:
    """Sets a context variable inside a `with` block, and yields the value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def with_dependencies(dependencies: Any, tensors: T) -> T:
    """Returns the nest `tensors`, but only after the nest `dependencies` has been computed.

    This orders the passes of a step, so that only one pass's activations are in memory at a time.
    """
    awaited = [x for x in tf.nest.flatten(dependencies) if x is not None]
    if awaited and is_in_xla():
        # XLA ignores control dependencies. The barrier also keeps it from merging two passes.
        present = [x for x in tf.nest.flatten(tensors) if x is not None]
        passed = iter(optimization_barrier(*present, *awaited))
        return tf.nest.map_structure(lambda x: None if x is None else next(passed), tensors)
    with tf.control_dependencies(awaited):
        return tf.nest.map_structure(tf.identity, tensors)
