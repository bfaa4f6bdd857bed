"""How large graphs are compiled and run."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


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
