"""How large graphs are compiled and run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tensorflow as tf

from keras_advrobust.utils.private_api import is_in_xla, optimization_barrier


def compile_function(function: Callable[..., Any], use_xla: bool) -> Callable[..., Any]:
    return without_graph_optimizer(tf.function(function, jit_compile=use_xla, autograph=False))


def without_graph_optimizer(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """On graphs of this size TensorFlow's optimizer takes half a minute and gains nothing."""

    def call(*arguments: Any) -> Any:
        options = tf.config.optimizer.get_experimental_options()
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        try:
            return compiled(*arguments)
        finally:
            tf.config.optimizer.set_experimental_options(options)

    return call


def as_one_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that a step calls several times: a pass's graph takes 100 MB and seconds."""
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Holds, in the whole process, for the kernels that run inside and for what XLA compiles there.

    Tracing does not read the setting, so it must be around the calls.
    """
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


def subgraph(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Traces a function of bytes once, and keeps it a single operation in its callers' graphs.

    Inlined, a branch that is not taken still costs time for each of its operations.
    """
    signature, attributes = [tf.TensorSpec([], tf.string)], {"_noinline": True}
    return tf.function(function, signature, autograph=False, experimental_attributes=attributes)


Nest = TypeVar("Nest")


def after(earlier: Any, tensors: Nest) -> Nest:
    """Returns `tensors`, but only once every tensor in the nest `earlier` has been computed."""
    awaited = [x for x in tf.nest.flatten(earlier) if x is not None]
    if awaited and is_in_xla():
        # XLA ignores control dependencies. The barrier also keeps it from merging two passes.
        present = [x for x in tf.nest.flatten(tensors) if x is not None]
        passed = iter(optimization_barrier(*present, *awaited))
        return tf.nest.map_structure(lambda x: None if x is None else next(passed), tensors)
    with tf.control_dependencies(awaited):
        return tf.nest.map_structure(tf.identity, tensors)
