"""Scores a run's model on a data set, and writes OUTPUT/metrics.json."""

import inspect

from absl import flags

import keras_advrobust
from keras_advrobust.cli import common_flags
from keras_advrobust.cli.tables import print_metrics
from keras_advrobust.errors import UserError
from keras_advrobust.files import write_json

_TASK_FLAGS = ("attacks", "epsilon", "attack_steps", "queries", "window", "max_images")


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_model(values)
    common_flags.define_data(values, required=True)
    text = "train, val, test or all. Default: test, if any. Only train and all score seen images."
    flags.DEFINE_string("split", None, text, values)
    common_flags.define_path(values, "output", "The folder for the results.", required=True)
    text = "CT: pgd,apgd (the default), fgsm, rfgsm, mim, apgd_t, fab, square, autoattack or none."
    flags.DEFINE_list("attacks", None, text, values)
    text = "CT: the attacks' budget in 8-bit levels. Default: that of training."
    flags.DEFINE_float("epsilon", None, text, 0, 255, values)
    text = "CT: the attacks' steps. Default: 10 for pgd and mim, 100 for the others."
    flags.DEFINE_integer("attack_steps", None, text, 1, None, values)
    text = "CT: the queries of square, also within autoattack. Default: 5000."
    flags.DEFINE_integer("queries", None, text, 1, None, values)
    text = "CT: lung, mediastinal or LEVEL,WIDTH. Default: the window of training."
    flags.DEFINE_string("window", None, text, values)
    flags.DEFINE_integer("max_images", None, "CT: score only this many.", 1, None, values)


def run(values: flags.FlagValues) -> None:
    predictor = keras_advrobust.load(values.model_dir, values.last)
    options = {name: values[name].value for name in _TASK_FLAGS if values[name].present}
    for name in sorted(options.keys() - inspect.signature(predictor.evaluate).parameters.keys()):
        raise UserError(f"--{name} does not apply to a model for {predictor.metadata()['task']}.")
    if options.get("attacks") == ["none"]:
        options["attacks"] = []
    common_flags.require_output_folder(values)
    metrics = predictor.evaluate(values.data, values.split, values.images, **options)
    write_json(values.output / "metrics.json", metrics)
    print_metrics(metrics)
