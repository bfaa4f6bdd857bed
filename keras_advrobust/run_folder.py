"""The folder in which a run keeps its settings, models and progress."""

import contextlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import safetensors.numpy
import tensorflow as tf

from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Predictor
from keras_advrobust.utils.files import (
    SCRATCH_PREFIX,
    AnyPath,
    any_path,
    atomic_path,
    gfile,
    local_copy,
    write_bytes,
    write_json,
    write_text,
)

FORMAT_VERSION = 1
_METADATA_MEMBER = "keras_advrobust.json"  # in the .keras archive, where Keras ignores it


class RunFolder:
    """Knows the files of a run, and reads and writes its manifest (run.json) and models.

    Args:
        model_dir: A local folder, or a bucket path such as gs://bucket/run. It need not exist.
    """

    def __init__(self, model_dir: str | AnyPath) -> None:
        self.path = path = any_path(model_dir)
        self.manifest = path / "run.json"
        self.config = path / "config.gin"
        self.best_model = path / "model.keras"
        self.last_model = path / "last.keras"
        self.auxiliary = path / "auxiliary.safetensors"
        self.metrics = path / "metrics.json"
        self.history = path / "history.json"
        self.checkpoints = path / "checkpoints"

    def best_of_stage(self, stage: str) -> AnyPath:
        return self.path / f"best_{stage.replace(' ', '_')}.keras"

    def is_run(self) -> bool:
        return self.manifest.is_file()

    def has_checkpoint(self) -> bool:
        return (self.checkpoints / "checkpoint").is_file()

    def has_intact_model(self) -> bool:
        if not self.best_model.is_file():
            return False
        try:
            with local_copy(self.best_model) as file, zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except zipfile.BadZipFile:
            return False

    def checkpoint_step(self) -> int:
        latest = tf.train.get_checkpoint_state(str(self.checkpoints))
        return int(latest.model_checkpoint_path.rpartition("-")[2]) if latest else 0

    def remove_leftovers(self) -> None:
        """Deletes the partial files of a process that was killed while writing."""
        for path in *self.path.glob(f"{SCRATCH_PREFIX}*"), *self.checkpoints.glob("*_temp*"):
            # One that cannot be deleted does no harm, so it must not stop the run.
            with contextlib.suppress(OSError), gfile(path) as files:
                remove = files.rmtree if path.is_dir() else files.remove  # GCS needs the right one
                remove(str(path))

    def require_unused(self) -> None:
        """Raises UserError if a new run here could overwrite a model or the user's files."""
        if self.is_run():
            used = self.has_checkpoint() or self.best_model.exists()
        else:
            used = self.path.is_file() or any(p.name[0] != "." for p in self.path.glob("*"))
        if used:
            raise UserError(f"{self.path} is already in use. Choose another `model_dir`.")

    def create(
        self, config: str, predictor: Predictor, training: Mapping[str, Any] | None = None
    ) -> None:
        metadata = predictor.metadata()
        identity = {key: metadata[key] for key in ("task", "classes", "trained_on", "validated_on")}
        manifest = {"format_version": FORMAT_VERSION, **(training or {}), **identity}
        write_json(self.manifest, manifest)
        write_text(self.config, config)

    def read_manifest(self) -> dict[str, Any]:
        if not self.is_run():
            problem = "has no run.json" if self.path.exists() else "does not exist"
            raise UserError(
                f"The run folder {self.path} {problem}. "
                "Name a folder that train or import_weights wrote."
            )
        try:
            manifest = json.loads(self.manifest.read_bytes())
            is_newer = manifest["format_version"] > FORMAT_VERSION
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.manifest} is damaged: {error}.") from error
        if is_newer:
            raise UserError(f"{self.path} was written by a newer keras-advrobust. Upgrade it.")
        return manifest

    def save_model(self, predictor: Predictor, last: bool = False) -> None:
        """Saves the plain network, with everything that prediction needs in the same file."""
        with atomic_path(self.last_model if last else self.best_model) as temporary:
            predictor.network.save(temporary)
            with zipfile.ZipFile(temporary, "a") as archive:
                archive.writestr(_METADATA_MEMBER, json.dumps(predictor.metadata()))

    def load_model(
        self, last: bool = False, task: str | None = None
    ) -> tuple[keras.Model, dict[str, Any]]:
        """The network, whose class must have been imported, and its predictor's metadata."""
        stored_task = self.read_manifest()["task"]
        if task not in (None, stored_task):
            raise UserError(f"{self.path} holds a model for {stored_task}, not for {task}.")
        path = self.last_model if last else self.best_model
        if not path.is_file():
            raise UserError(f"{path} does not exist yet. Training writes it at each evaluation.")
        try:
            with local_copy(path) as file, zipfile.ZipFile(file) as archive:
                metadata = json.loads(archive.read(_METADATA_MEMBER))
                return keras.saving.load_model(file, compile=False), metadata
        except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError) as error:
            raise UserError(f"{path} is damaged, or was not saved by keras-advrobust.") from error

    def save_auxiliary(self, weights: Sequence[keras.Variable]) -> None:
        """Saves the best model's training-only weights, such as its auxiliary BatchNorm."""
        write_bytes(self.auxiliary, safetensors.numpy.save({w.path: w.numpy() for w in weights}))

    def restore_auxiliary(self, weights: Sequence[keras.Variable]) -> bool:
        """Loads those of `weights` that were saved, and returns whether there were any."""
        if not (weights and self.auxiliary.is_file()):
            return False
        try:
            saved = safetensors.numpy.load(self.auxiliary.read_bytes())
        except safetensors.SafetensorError as error:
            raise UserError(f"{self.auxiliary} is damaged. Delete it to do without.") from error
        found = [weight for weight in weights if weight.path in saved]
        for weight in found:
            weight.assign(saved[weight.path])
        return bool(found)
