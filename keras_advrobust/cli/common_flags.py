"""Flags that several commands share."""

import dataclasses
from pathlib import Path
from typing import Any

from absl import flags

import keras_advrobust
from keras_advrobust.errors import UserError
from keras_advrobust.utils.files import AnyPath, any_path


@dataclasses.dataclass
class _PathParser(flags.ArgumentParser):
    allow_bucket: bool

    def parse(self, argument: str) -> AnyPath:
        if not argument:
            raise ValueError("the path is empty")
        path = any_path(argument)
        if not (self.allow_bucket or isinstance(path, Path)):
            raise ValueError("it must be a local path")
        return path


def define_path(
    values: flags.FlagValues,
    name: str,
    text: str,
    required: bool = False,
    bucket: bool = False,
    repeats: bool = False,
) -> None:
    text = f"{text} Required." if required else text
    parser, serializer = _PathParser(bucket), flags.ArgumentSerializer()
    if repeats:
        flags.DEFINE_multi(parser, serializer, name, [], text, values)
    else:
        flags.DEFINE(parser, name, None, text, values, serializer)
    if required:
        flags.register_validator(name, bool, "it is required", values)


def define_strategy(values: flags.FlagValues) -> None:
    """A command with these flags runs in the scope of the strategy that they name."""
    names = ["auto", "one_device", "mirrored", "multi_worker_mirrored", "tpu"]
    text = "auto takes every worker in TF_CONFIG, or all local GPUs that can share the batch."
    flags.DEFINE_enum("strategy", "auto", names, text, values)
    flags.DEFINE_string("tpu", "local", "The TPU's name or address, with --strategy=tpu.", values)


def define_config(values: flags.FlagValues) -> None:
    files = "A config: a path, or the name of a shipped one. Later files override earlier ones."
    flags.DEFINE_multi_string("gin_file", [], files, values)
    flags.DEFINE_multi_string("gin_params", [], "NAME=VALUE, applied after the files.", values)


def define_data(values: flags.FlagValues, required: bool) -> None:
    text = "COCO, VOC, YOLO, CVAT, CSV or TFRecords for detection; class folders or a CSV for CT."
    define_path(values, "data", text, required, bucket=True)
    define_path(values, "images", "The images' folder, if it is not in a usual place.")


def define_model(values: flags.FlagValues, repeats: bool = False) -> None:
    text = "A run folder. Repeat it to compare runs with the first." if repeats else "A run folder."
    define_path(values, "model_dir", text, required=True, bucket=True, repeats=repeats)
    flags.DEFINE_bool("last", False, "Use the run's last weights, not its best.", values)


def define_detection_limits(values: flags.FlagValues) -> None:
    text = "The minimum score of a detection. Default: the one chosen on the validation set."
    flags.DEFINE_float("score_threshold", None, text, 0, 1, values)
    text = "The maximum number of detections in an image. Default: the model's."
    flags.DEFINE_integer("max_detections", None, text, 1, None, values)


def load_predictor(values: flags.FlagValues) -> Any:
    """The model that `define_model`'s and `define_detection_limits`'s flags describe."""
    predictor = keras_advrobust.load(values.model_dir, values.last)
    for name in "score_threshold", "max_detections":
        if values[name].value is not None:
            if not hasattr(predictor, name):
                raise UserError(f"--{name} applies only to detectors.")
            setattr(predictor, name, values[name].value)
    return predictor


def require_output_folder(values: flags.FlagValues) -> None:
    """Checks --output before any work is done."""
    if (values.output / "run.json").exists():
        raise UserError("--output must not be a run folder itself. A folder inside it will do.")
    if values.output.exists() and not values.output.is_dir():
        raise UserError(f"--output must be a folder, and {values.output} is a file.")
