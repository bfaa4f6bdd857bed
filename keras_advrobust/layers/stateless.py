"""Runs a function that reads and assigns Keras variables as a pure function of tensors."""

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
    """Calls `function` with `values` in place of `variables`. Returns its result and updates."""
    with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
        before = [scope.get_current_value(variable) for variable in variables]
        result = function()
    after = [scope.get_current_value(variable) for variable in variables]
    return result, {index: value for index, value in enumerate(after) if value is not before[index]}


def assign(variables: Sequence[keras.Variable], updates: Updates) -> None:
    for index, value in updates.items():
        variables[index].assign(value)
