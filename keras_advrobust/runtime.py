"""How training steps are compiled and run."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def compile_for(model: keras.Model, method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Compiles a method of a compiled model: with XLA on an accelerator, without on the CPU."""
    function = tf.function(method, jit_compile=bool(model.jit_compile), autograph=False)

    def call(batch: Any) -> Any:
        # On graphs of this size TensorFlow's graph optimizer takes half a minute and gains nothing.
        options = tf.config.optimizer.get_experimental_options()
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        try:
            return function(batch)
        finally:
            tf.config.optimizer.set_experimental_options(options)

    return call
