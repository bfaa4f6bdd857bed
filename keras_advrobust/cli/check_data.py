"""Reads every label and image of a data set, and prints what training would use."""

import json

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.cli.tables import print_table
from keras_advrobust.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_data(values, required=True)
    flags.DEFINE_string("split", None, "train, val or test. Default: every split.", values)
    text = "Default: detection if the data has box labels."
    flags.DEFINE_enum("task", None, ["detection", "classification"], text, values)
    flags.DEFINE_bool("json", False, "Print JSON.", values)


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.detection.data import layouts, splits

    task = values.task or ("detection" if layouts.has_labels(values.data) else "classification")
    if task == "detection":
        summary = splits.check_data(values.data, values.split, values.images)
    else:
        from keras_advrobust.classification.data import datasets

        summary = datasets.summary(values.data, split=values.split, images=values.images)
        if values.task is None and len(summary["classes"]) < 2:
            raise UserError(
                f"{values.data} has neither box labels in COCO, Pascal VOC or TFRecord form nor "
                "two classes of images. For a CT set of one class, add --task=classification."
            )
    if values.json:
        print(json.dumps(summary, indent=2))
        return
    parts = summary["splits"]
    header = [key for key, value in next(iter(parts.values())).items() if isinstance(value, int)]
    print_table(["Split", *header], ([name, *map(parts[name].get, header)] for name in parts))
    print_table(["Class", "count"], summary["classes"].items())
    print(*summary["problems"] or ["No problems found."], sep="\n")
