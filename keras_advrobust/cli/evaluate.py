"""Scores a run's model on a data set, and writes OUTPUT/metrics.json."""

from absl import flags

import keras_advrobust
from keras_advrobust.cli import common_flags
from keras_advrobust.cli.tables import print_metrics
from keras_advrobust.files import write_json


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_model(values)
    common_flags.define_data(values, required=True)
    text = "train, val or test. Default: test, or else val, or else the whole set."
    flags.DEFINE_string("split", None, text, values)
    common_flags.define_path(values, "output", "The folder for the results.", required=True)


def run(values: flags.FlagValues) -> None:
    predictor = keras_advrobust.load(values.model_dir, values.last)
    common_flags.require_output_folder(values)
    metrics = predictor.evaluate(values.data, values.split, values.images)
    write_json(values.output / "metrics.json", metrics)
    print_metrics(metrics)
