"""Trains a model into a run folder. The same command, run again, resumes it."""

from pathlib import Path
from typing import Any

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.utils.terminal import log


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_config(values)
    common_flags.define_data(values, required=False)
    text = "Default: a split or held-out part of --data."
    common_flags.define_path(values, "val_data", text, bucket=True)
    text = "The run folder. Default: runs/<config name>."
    common_flags.define_path(values, "model_dir", text, bucket=True)
    common_flags.define_strategy(values)


def batch_size(values: flags.FlagValues) -> Any:
    """The config's global batch size, which decides how many GPUs `run` gets."""
    from keras_advrobust.cli import config

    config.parse(values.gin_file, values.gin_params)
    return config.setting("train.batch_size")


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.cli import config
    from keras_advrobust.run_folder import RunFolder

    paths = {"DATA": values.data, "VAL_DATA": values.val_data, "IMAGES": values.images}
    # Not resolved: a label file may be a link into a store, far from its images.
    bindings = [f"{name} = {str(path.absolute())!r}" for name, path in paths.items() if path]
    text = config.parse(values.gin_file, [*values.gin_params, *bindings])
    name = "_".join(Path(file).stem for file in values.gin_file)
    folder = RunFolder(values.model_dir or Path("runs", name))
    if not folder.has_checkpoint():
        folder.require_unused()
    elif changed := config.differences(folder.config.read_text(encoding="utf-8"), text):
        raise UserError(
            f"{folder.path} holds a run with a different {first_few(changed)}. Choose another "
            f"--model_dir, or resume with --gin_file={folder.config} --model_dir={folder.path}."
        )
    task = config.experiment()
    log.info(f"Watch it with: tensorboard --logdir {folder.path}")
    metrics = config.CONFIGURABLES["train"](task, folder, config=text)
    log.info(f"Done. The best model, from step {metrics['step']}, is {folder.best_model}.")
