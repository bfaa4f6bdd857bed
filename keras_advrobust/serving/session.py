"""Runs a SavedModel as TF Serving does: in a session, with none of the Python that made it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

Serve = Callable[[str, Mapping[str, Any]], dict[str, np.ndarray]]
"""From a signature's name and its named inputs to its named outputs."""


@contextlib.contextmanager
def serving(saved_model: Path) -> Iterator[Serve]:
    """On the CPU. Unlike `tf.saved_model.load`, it fails on a variable that was not saved."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    with contextlib.closing(tf.compat.v1.Session(graph=tf.Graph(), config=config)) as session:
        with session.graph.as_default():
            model = tf.compat.v1.saved_model.load(session, ["serve"], str(saved_model))

        def serve(name: str, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
            signature = model.signature_def[name]
            outputs = {key: tensor.name for key, tensor in signature.outputs.items()}
            return session.run(outputs, {signature.inputs[key].name: inputs[key] for key in inputs})

        yield serve
