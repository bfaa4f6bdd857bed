"""Reads every label and image of a data set, and prints what training would use."""

import json

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.cli.tables import print_table


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_data(values, required=True)
    flags.DEFINE_string("split", None, "train, val or test. Default: every split.", values)
    flags.DEFINE_bool("json", False, "Print JSON.", values)


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.detection.data.splits import check_data

    summary = check_data(values.data, values.split, values.images)
    if values.json:
        print(json.dumps(summary, indent=2))
        return
    splits = summary["splits"]
    header = ["Split", *next(iter(splits.values()))]
    print_table(header, ([name, *counts.values()] for name, counts in splits.items()))
    print_table(["Class", "count"], summary["classes"].items())
    print(*summary["problems"] or ["No problems found."], sep="\n")
