"""What a SavedModel must pass before it becomes a version."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Signature
from keras_advrobust.serving.session import serving

_PYTHON_OPERATIONS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_TOLERANCE = 1e-3  # absolute, and relative
_REFUSED = "Nothing was exported."


def require_stock_operations(saved_model: Path) -> None:
    model = saved_model_pb2.SavedModel.FromString((saved_model / "saved_model.pb").read_bytes())
    functions = model.meta_graphs[0].graph_def.library.function
    nodes = [node for function in functions for node in function.node_def]
    if any(node.op in _PYTHON_OPERATIONS for node in nodes):
        raise UserError(
            "The model calls Python (tf.py_function or tf.numpy_function), which TF Serving "
            f"cannot. Use TensorFlow's operations. {_REFUSED}"
        )
    attributes = [item.attr for item in (*functions, *nodes)]
    if any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in attributes) or any(
        node.op.startswith("Xla") for node in nodes
    ):
        raise UserError(
            "A part of the model demands XLA, which TF Serving does not run on a CPU by default. "
            f"Remove jit_compile=True from it. {_REFUSED}"
        )


def require_agreement(
    saved_model: Path, signatures: Mapping[str, Signature], examples: Mapping[str, tf.Tensor]
) -> None:
    """Runs each signature from the files, and again on the live Keras model."""
    with serving(saved_model) as serve:
        for name, signature in signatures.items():
            served = serve(name, {signature.spec.name: examples[name].numpy()})
            if errors := [error for error in served.get("error", ()) if error]:
                raise UserError(f"{name} refuses a sound image: {errors[0].decode()} {_REFUSED}")
            with tf.device("CPU"):  # a GPU rounds more coarsely
                expected = signature.function(examples[name])
            for output in signature.compared:
                _require_close(served[output], expected[output].numpy(), f"{output} of {name}")


def _require_close(served: np.ndarray, expected: np.ndarray, what: str) -> None:
    if not np.isfinite(expected).all():
        raise UserError(f"The model gives NaN or infinity in {what}. Train it again. {_REFUSED}")
    if not np.allclose(served, expected, _TOLERANCE, _TOLERANCE):
        raise UserError(
            f"The SavedModel differs from the Keras model by {np.abs(served - expected).max():.2g} "
            f"in {what}. Check the model for a layer that is random in inference. {_REFUSED}"
        )
