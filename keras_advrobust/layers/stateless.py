"""Turns a function that reads and assigns Keras variables into one of tensors alone."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

Updates = dict[int, tf.Tensor]
"""New values, by the variable's position."""


def read(variables: Sequence[keras.Variable]) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(variable.value) for variable in variables]


def call_with(
    variables: Sequence[keras.Variable], values: Sequence[tf.Tensor], function: Callable[[], Any]
) -> tuple[Any, Updates]:
    """Calls `function` with `values` in place of `variables`, and holds back its assignments."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        before = [scope.get_current_value(variable) for variable in variables]
        result = function()
    now = [scope.get_current_value(variable) for variable in variables]
    return result, {index: value for index, value in enumerate(now) if value is not before[index]}


def assign(variables: Sequence[keras.Variable], updates: Updates) -> None:
    for index, value in updates.items():
        variables[index].assign(value)
