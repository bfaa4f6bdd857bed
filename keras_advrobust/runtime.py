"""How large graphs are compiled and run."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def compile_function(function: Callable[..., Any], use_xla: bool) -> Callable[..., Any]:
    compiled = tf.function(function, jit_compile=use_xla, autograph=False)

    def call(*arguments: Any) -> Any:
        # On graphs of this size TensorFlow's graph optimizer takes half a minute and gains nothing.
        options = tf.config.optimizer.get_experimental_options()
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        try:
            return compiled(*arguments)
        finally:
            tf.config.optimizer.set_experimental_options(options)

    return call
