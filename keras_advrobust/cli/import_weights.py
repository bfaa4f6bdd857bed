"""Makes a run folder from a checkpoint of Google's EfficientDet, vanilla or Det-AdvProp."""

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.utils.terminal import log

USES_GPU = False


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_config(values)
    text = "A release's .tar.gz, its unpacked folder, or a checkpoint prefix."
    common_flags.define_path(values, "checkpoint", text, required=True)
    text = "advprop for Det-AdvProp weights, imagenet for vanilla ones. Required."
    flags.DEFINE_enum("normalization", None, ["advprop", "imagenet"], text, values, required=True)
    text = "The classes' names, in order. Default: COCO's if there are 90, or else numbers."
    flags.DEFINE_list("class_names", None, text, values)
    common_flags.define_path(values, "model_dir", "The new run folder.", required=True, bucket=True)


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.cli import config
    from keras_advrobust.detection.models.pretrained import from_google_checkpoint
    from keras_advrobust.run_folder import RunFolder
    from keras_advrobust.utils.validation import height_and_width

    text = config.parse(values.gin_file, values.gin_params)
    make_network = config.detector_class("The checkpoint holds a detector")
    folder = RunFolder(values.model_dir)
    folder.require_unused()
    detector = from_google_checkpoint(
        values.checkpoint,
        values.normalization,
        height_and_width(config.macro("IMAGE_SIZE")),
        make_network,
        values.class_names,
    )
    folder.create(text, detector)
    folder.save_model(detector)
    log.info(f"Imported a detector of {len(detector.classes)} classes into {folder.path}.")
