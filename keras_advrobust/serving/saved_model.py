"""Writes a predictor as the next version of a TF Serving model."""

import contextlib
import errno
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Predictor, Signature
from keras_advrobust.io.output_folder import list_as_output
from keras_advrobust.utils.files import clear_leftovers, scratch_folder

_PYTHON_OPERATIONS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_TOLERANCE = 1e-3  # absolute, and relative
_NOT_EXPORTED = "Nothing was exported."

Serve = Callable[[str, Mapping[str, Any]], dict[str, np.ndarray]]
"""Maps a signature's name and its named inputs to its named outputs."""


def export(predictor: Predictor, folder: Path) -> Path:
    """Exports to the next version under `folder`, and returns it. A failed check writes nothing."""
    signatures = predictor.signatures()
    folder.mkdir(parents=True, exist_ok=True)
    clear_leftovers(folder)
    with scratch_folder(folder) as scratch:
        draft = scratch / "model"
        write_saved_model(predictor.network, signatures, draft)
        _write_warm_up(draft, signatures)
        require_stock_operations(draft)
        require_agreement(draft, signatures)
        # Listed in the version's own folder, so that the base path holds nothing but versions.
        list_as_output(draft, {path.name for path in draft.iterdir()})
        return publish(draft, folder)


@contextlib.contextmanager
def serving(saved_model: Path) -> Iterator[Serve]:
    """Loads it on the CPU as TF Serving does, which fails on a variable that was not saved."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    with contextlib.closing(tf.compat.v1.Session(graph=tf.Graph(), config=config)) as session:
        with session.graph.as_default():
            model = tf.compat.v1.saved_model.load(session, ["serve"], str(saved_model))

        def serve(name: str, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
            signature = model.signature_def[name]
            outputs = {key: tensor.name for key, tensor in signature.outputs.items()}
            return session.run(outputs, {signature.inputs[key].name: inputs[key] for key in inputs})

        yield serve


def write_saved_model(
    network: keras.Model, signatures: Mapping[str, Signature], folder: Path
) -> None:
    archive = keras.export.ExportArchive()
    archive.track(network)
    for name, signature in signatures.items():
        archive.add_endpoint(name, signature.function, [signature.spec])
    archive.write_out(str(folder), verbose=False)


def publish(draft: Path, folder: Path) -> Path:
    """Renames a draft to the next version. A folder that has content is never replaced."""
    versions = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
    version = max(versions, default=0) + 1
    while True:
        try:
            return draft.rename(folder / str(version))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            version += 1  # another export came first


def require_stock_operations(saved_model: Path) -> None:
    """Raises UserError if a standard TF Serving could not run the graph."""
    model = saved_model_pb2.SavedModel.FromString((saved_model / "saved_model.pb").read_bytes())
    functions = model.meta_graphs[0].graph_def.library.function
    nodes = [node for function in functions for node in function.node_def]
    if any(node.op in _PYTHON_OPERATIONS for node in nodes):
        raise UserError(
            "The model calls Python (tf.py_function or tf.numpy_function), which TF Serving "
            f"cannot. Use TensorFlow's operations. {_NOT_EXPORTED}"
        )
    attributes = [item.attr for item in (*functions, *nodes)]
    if any("_XlaMustCompile" in each and each["_XlaMustCompile"].b for each in attributes) or any(
        node.op.startswith("Xla") for node in nodes
    ):
        raise UserError(
            "A part of the model demands XLA, which TF Serving does not run on a CPU by default. "
            f"Remove jit_compile=True from it. {_NOT_EXPORTED}"
        )


def require_agreement(saved_model: Path, signatures: Mapping[str, Signature]) -> None:
    """Raises UserError unless each saved signature gives the same outputs as the Keras model."""
    with serving(saved_model) as serve:
        for name, signature in signatures.items():
            served = serve(name, {signature.spec.name: signature.example.numpy()})
            if errors := [error for error in served.get("error", ()) if error]:
                raise UserError(
                    f"{name} refuses a valid image: {errors[0].decode()} {_NOT_EXPORTED}"
                )
            with tf.device("CPU"):  # a GPU rounds more coarsely
                expected = signature.function(signature.example)
            for output in signature.compared_outputs:
                _require_close(served[output], expected[output].numpy(), f"{output} of {name}")


def _require_close(served: np.ndarray, expected: np.ndarray, what: str) -> None:
    if not np.isfinite(expected).all():
        raise UserError(
            f"The model gives NaN or infinity in {what}. Train it again. {_NOT_EXPORTED}"
        )
    if not np.allclose(served, expected, _TOLERANCE, _TOLERANCE):
        raise UserError(
            f"The SavedModel differs from the Keras model by {np.abs(served - expected).max():.2g} "
            f"in {what}. Check the model for a layer that is random in inference. {_NOT_EXPORTED}"
        )


def _write_warm_up(saved_model: Path, signatures: Mapping[str, Signature]) -> None:
    """One request for each signature, since the server optimises each one's graph on first use."""
    path = saved_model / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for name, signature in signatures.items():
            entry = prediction_log_pb2.PredictionLog()
            request = entry.predict_log.request
            request.model_spec.signature_name = name
            request.inputs[signature.spec.name].CopyFrom(tf.make_tensor_proto(signature.example))
            writer.write(entry.SerializeToString())
