"""Exports a run's model for TF Serving, as OUTPUT/<next version>/saved_model.pb."""

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.cli.process import muted
from keras_advrobust.utils.terminal import log

USES_GPU = False


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_model(values)
    common_flags.define_path(values, "output", "TF Serving's model base path.", required=True)
    common_flags.define_detection_limits(values)


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.serving.saved_model import export

    common_flags.require_output_folder(values)
    predictor = common_flags.load_predictor(values)
    with muted():  # the check's session prints a notice that ignores the log level
        version = export(predictor, values.output)
    log.info(f"Exported to {version}. It agrees with the Keras model.")
