"""Flags that several commands share."""

from pathlib import Path
from typing import Any

from absl import flags

import keras_advrobust
from keras_advrobust.errors import UserError


class _PathParser(flags.ArgumentParser):
    def parse(self, argument: str) -> Path:
        if not argument:
            raise ValueError("the path is empty")
        return Path(argument).expanduser()  # shells leave the ~ in --flag=~/path alone


def define_path(values: flags.FlagValues, name: str, text: str, required: bool = False) -> None:
    text = f"{text} Required." if required else text
    flags.DEFINE(_PathParser(), name, None, text, values, flags.ArgumentSerializer())
    if required:
        flags.register_validator(name, lambda path: path is not None, "it is required", values)


def define_config(values: flags.FlagValues) -> None:
    files = "A config: a path, or the name of a shipped one. Later files override earlier ones."
    flags.DEFINE_multi_string("gin_file", [], files, values)
    flags.DEFINE_multi_string("gin_params", [], "NAME=VALUE, applied after the files.", values)


def define_data(values: flags.FlagValues, required: bool) -> None:
    text = "COCO JSON, Pascal VOC or TFRecords for detection; class folders or a CSV index for CT."
    define_path(values, "data", text, required)
    define_path(values, "images", "The images' folder, if it is not in a usual place.")


def define_model(values: flags.FlagValues) -> None:
    define_path(values, "model_dir", "A run folder.", required=True)
    flags.DEFINE_bool("last", False, "Use the run's last weights, not its best.", values)


def define_score_threshold(values: flags.FlagValues) -> None:
    text = "The least score of a detection. Default: the one chosen on the validation set."
    flags.DEFINE_float("score_threshold", None, text, 0, 1, values)


def load_predictor(values: flags.FlagValues) -> Any:
    """The model that `define_model`'s and `define_score_threshold`'s flags describe."""
    predictor = keras_advrobust.load(values.model_dir, values.last)
    if values.score_threshold is not None:
        if not hasattr(predictor, "score_threshold"):
            raise UserError("--score_threshold applies only to detectors.")
        predictor.score_threshold = values.score_threshold
    return predictor


def require_output_folder(values: flags.FlagValues) -> None:
    """Fails before the work rather than after it."""
    if values.output.resolve() == values.model_dir.resolve():
        raise UserError("--output must not be the run folder itself. A folder inside it will do.")
    values.output.mkdir(parents=True, exist_ok=True)
