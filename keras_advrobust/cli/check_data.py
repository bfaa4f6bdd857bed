"""Reads every label and image of a data set, and prints what training would use."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.cli.messages import translate
from keras_advrobust.cli.tables import print_table
from keras_advrobust.errors import UserError
from keras_advrobust.io.output_folder import JPEG_QUALITY, OutputFolder, has_our_jpeg_encoding
from keras_advrobust.io.problems import Problem
from keras_advrobust.utils.files import write_json
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import height_and_width

USES_GPU = False
_DEFAULT_CONFIG = "finetune.gin"
_SUMMARY, _SAMPLES = "summary.json", "samples"


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_data(values, required=True)
    common_flags.define_config(values)
    flags.DEFINE_string("split", None, "train, val or test. Default: every split.", values)
    text = "Default: detection if the data has box labels."
    flags.DEFINE_enum("task", None, ["detection", "classification"], text, values)
    flags.DEFINE_bool("json", False, "Print JSON.", values)
    text = "A folder for samples drawn with their labels, and for summary.json."
    common_flags.define_path(values, "output", text)
    text = "A folder, here or in a bucket, in which to write a detection set as sharded TFRecords."
    common_flags.define_path(values, "tfrecords", text, bucket=True)


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.detection.data import layouts

    if values.output and values.output.resolve().is_relative_to(values.data.resolve()):
        raise UserError("--output must lie outside the data, or its samples would join the set.")
    if values.output:
        common_flags.require_output_folder(values)
    with (
        _output_folder(values).claim([_SUMMARY], [_SAMPLES])
        if values.output
        else contextlib.nullcontext()
    ):
        task = values.task or ("detection" if layouts.has_labels(values.data) else "classification")
        if task == "detection":
            _check_detection(values)
        else:
            _check_classification(values)


def _output_folder(values: flags.FlagValues) -> OutputFolder:
    def is_summary(path: Path) -> bool:
        return {"images", "classes", "splits", "problems"} <= set(json.loads(path.read_bytes()))

    def is_sample(path: Path) -> bool:
        return has_our_jpeg_encoding(path) and is_summary(values.output / _SUMMARY)

    return OutputFolder(values.output, {_SUMMARY: is_summary, _SAMPLES: is_sample})


def _check_detection(values: flags.FlagValues) -> None:
    from keras_advrobust.cli import config
    from keras_advrobust.detection.data.anchor_fit import unfit_boxes
    from keras_advrobust.detection.data.formats import tfrecord
    from keras_advrobust.detection.data.inspection import inspect_dataset

    config.parse(values.gin_file or [_DEFAULT_CONFIG], values.gin_params)
    network = config.detector_class("The data has boxes")(1)
    if values.tfrecords:
        tfrecord.require_no_records(values.tfrecords)
    inspection = inspect_dataset(values.data, values.split, values.images)
    first_split = next(iter(inspection.splits.values()))  # the training split, if there is one
    anchors, size = _training_anchors(network, first_split)
    for dataset in inspection.splits.values():
        inspection.problems += unfit_boxes(dataset, anchors, size)
    problems = _translate(inspection.problems, values)
    # Users' scripts read the hint under the key "cure".
    details = [{"cure" if k == "hint" else k: v for k, v in vars(x).items()} for x in problems]
    summary = inspection.summary() | {"problems": list(map(str, problems)), "details": details}
    _print_and_write(values, summary, inspection.samples())
    if fatal := [problem for problem in inspection.problems if problem.is_fatal]:
        raise UserError(str(fatal[0]))
    if values.tfrecords:
        shards = tfrecord.write_records(inspection.splits, values.tfrecords)
        log.info(f"Wrote {len(shards)} shards. Train on them with --data={values.tfrecords}.")


def _training_anchors(network: Any, training_set: Any) -> tuple[Any, tuple[int, int]]:
    """The anchors that training would use, and the image size that they are for."""
    from keras_advrobust.cli import config
    from keras_advrobust.detection.data import anchor_fit

    size = config.macro("IMAGE_SIZE")
    if config.setting("DetectionTask.fit_canvas") and len(training_set):
        size = anchor_fit.fit_canvas(training_set, size)
    size = height_and_width(size)
    if config.setting("DetectionTask.fit_anchors") and len(training_set):
        anchor_fit.fit_anchors(network, training_set, size)
    return network.anchors(size), size


def _check_classification(values: flags.FlagValues) -> None:
    from keras_advrobust.classification.data.inspection import inspect_dataset
    from keras_advrobust.detection.data.layouts import FORMAT_NAMES

    for name in "tfrecords", "gin_file", "gin_params":
        if values[name].value:
            raise UserError(f"--{name} applies only to detection, and {values.data} has no boxes.")
    unread = _find_unread_boxes(values.data) if values.task is None else []
    try:
        inspection = inspect_dataset(values.data, values.split, values.images)
    except UserError as error:
        raise UserError(" ".join(map(str, [error, *unread]))) from error
    summary = inspection.summary()
    if values.task is None and len(summary["classes"]) < 2:
        hint = unread[0] if unread else "For a CT set of one class, add --task=classification."
        raise UserError(
            f"{values.data} has neither box labels ({FORMAT_NAMES}) nor two classes of images. "
            f"{hint}"
        )
    summary["problems"] = list(map(str, _translate(inspection.problems + unread, values)))
    _print_and_write(values, summary, inspection.samples())
    if count := summary["unreadable"]:
        raise UserError(
            f"{count} of the inputs cannot be read. Mend or remove them before training."
        )


def _find_unread_boxes(data: Any) -> list[Problem]:
    """A detection set in an unsupported format could be mistaken for folders of CT classes."""
    from keras_advrobust.detection.data.label_files import find_box_files
    from keras_advrobust.detection.data.layouts import FORMAT_NAMES

    files = list(map(str, find_box_files(data))) if isinstance(data, Path) else []
    text = f"{len(files)} files seem to hold boxes, but are not read"
    hint = f"For detection, export them as {FORMAT_NAMES}; for CT, add --task=classification."
    return [Problem(text, files, hint)] if files else []


def _translate(problems: Iterable[Problem], values: flags.FlagValues) -> list[Problem]:
    """The problems with flags and gin macros in place of Python arguments."""
    return [
        dataclasses.replace(x, text=translate(x.text, values), hint=translate(x.hint, values))
        for x in problems
    ]


def _print_and_write(
    values: flags.FlagValues, summary: dict[str, Any], samples: Iterable[tuple[str, Any]]
) -> None:
    if values.json:
        print(json.dumps(summary, indent=2))
    else:
        if "layout" in summary:
            print(summary["layout"])
        parts = summary["splits"]
        header = [key for key, n in next(iter(parts.values())).items() if isinstance(n, int)]
        print_table(["Split", *header], ([name, *map(parts[name].get, header)] for name in parts))
        rows = (
            [name, *(part["classes"].get(name, 0) for part in parts.values())]
            for name in summary["classes"]
        )
        print_table(["Class", *parts], rows)
        print(*summary["problems"] or ["No problems found."], sep="\n")
    if values.output:
        output = _output_folder(values)
        output.remove(_SAMPLES, _SUMMARY)
        with output.writing(_SUMMARY) as draft:
            write_json(draft, summary)
        for name, picture in samples:
            with output.writing(f"{_SAMPLES}/{name}.jpg") as draft:
                picture.save(draft, quality=JPEG_QUALITY)
        log.info(f"The samples are in {values.output / 'samples'}.")
