"""Times a training, inference or attack step, and prints one line of JSON.

Usage: benchmark WORKLOAD [--flag=value ...]

The workloads det_advprop, det_advprop_fast, vanilla, finetune, detect, cap and pgd run on random
images. input and finetune_input prepare 256 training images from the val split of the detection set
--data. autoattack attacks the folder --data, as benchmarks/autoattack_case.py writes it.
"""

import json

from absl import flags

from keras_advrobust.errors import UserError
from keras_advrobust.utils.timing import time_step

POSITIONAL_ARGUMENTS = 1


def define_flags(values: flags.FlagValues) -> None:
    text = "d0 (the default) to d7, or retinanet; visformer (the default) or deit."
    flags.DEFINE_string("model", None, text, values)
    flags.DEFINE_string("data", None, "For input and autoattack.", values)
    flags.DEFINE_integer("batch", 4, "Images in a step.", 1, None, values)
    flags.DEFINE_integer("classes", 90, "The detector's classes.", 1, None, values)
    flags.DEFINE_integer("size", None, "The images' side. Default: the model's.", 32, None, values)
    text = "Timed steps, after two that warm up. 0 takes a single step, for its memory."
    flags.DEFINE_integer("repeats", 5, text, 0, None, values)
    flags.DEFINE_integer("micro_batch", None, "Training: as MICRO_BATCH_SIZE.", 1, None, values)
    flags.DEFINE_bool("recompute", False, "Training: as RECOMPUTE.", values)
    flags.DEFINE_string("precision", "float32", "Training: as PRECISION.", values)


def run(values: flags.FlagValues, workload: str) -> None:
    from keras_advrobust.cli.workloads import WORKLOADS, Settings
    from keras_advrobust.training import Execution

    if workload not in WORKLOADS:
        raise UserError(f"There is no workload '{workload}', only {', '.join(WORKLOADS)}.")
    execution = Execution(values.precision, values.micro_batch, values.recompute)
    settings = Settings(
        values.model, values.data, values.batch, values.classes, values.size, execution
    )
    timings = time_step(WORKLOADS[workload](settings), values.repeats)
    print(json.dumps({"workload": workload, **values.flag_values_dict(), **timings}))
