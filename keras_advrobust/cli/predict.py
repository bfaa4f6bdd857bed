"""Runs a model, and writes OUTPUT/predictions.json and annotated pictures or videos."""

import os

from absl import flags

from keras_advrobust.cli import common_flags


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_model(values)
    text = "An image, a video, a CT volume or series, a folder of them, or a CT set's CSV index."
    common_flags.define_path(values, "input", text, required=True)
    common_flags.define_path(values, "output", "The folder for the results.", required=True)
    common_flags.define_detection_limits(values)
    flags.DEFINE_bool("pictures", True, "Write the annotated pictures and videos.", values)


def run(values: flags.FlagValues) -> None:
    # Silences OpenCV and FFmpeg, so that a bad video gets only our own message.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    from keras_advrobust.prediction import write_predictions

    common_flags.require_output_folder(values)
    predictor = common_flags.load_predictor(values)
    write_predictions(predictor, values.input, values.output, values.pictures)
