"""Reads every label and image of a data set, and prints what training would use."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.cli.tables import print_table
from keras_advrobust.errors import UserError, first_few
from keras_advrobust.io.output_folder import (
    JPEG_QUALITY,
    OutputFolder,
    is_encoded_as_our_pictures,
)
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
        _output(values).claim([_SUMMARY], [_SAMPLES]) if values.output else contextlib.nullcontext()
    ):
        task = values.task or ("detection" if layouts.has_labels(values.data) else "classification")
        if task == "detection":
            _check_detection(values)
        else:
            _check_classification(values, layouts.LABEL_FORMATS)


def _output(values: flags.FlagValues) -> OutputFolder:
    def is_summary(path: Path) -> bool:
        return {"images", "classes", "splits", "problems"} <= set(json.loads(path.read_bytes()))

    def is_sample(path: Path) -> bool:
        return is_encoded_as_our_pictures(path) and is_summary(values.output / _SUMMARY)

    return OutputFolder(values.output, {_SUMMARY: is_summary, _SAMPLES: is_sample})


def _check_detection(values: flags.FlagValues) -> None:
    from keras_advrobust.cli import config
    from keras_advrobust.detection.data.formats import tfrecord
    from keras_advrobust.detection.data.inspection import Inspection

    config.parse(values.gin_file or [_DEFAULT_CONFIG], values.gin_params)
    network = config.detector_class("The data has boxes")(1)
    if values.tfrecords:
        tfrecord.require_no_records(values.tfrecords)
    inspection = Inspection.of(values.data, values.split, values.images)
    first_split = next(iter(inspection.splits.values()))  # the training split, if there is one
    inspection.check_anchors(*_anchors(network, first_split))
    _show(values, inspection.summary(), inspection.samples())
    if fatal := [problem for problem in inspection.problems if problem.is_fatal]:
        raise UserError(str(fatal[0]))
    if values.tfrecords:
        shards = tfrecord.write_records(inspection.splits, values.tfrecords)
        log.info(f"Wrote {len(shards)} shards. Train on them with --data={values.tfrecords}.")


def _anchors(network: Any, training_set: Any) -> tuple[Any, tuple[int, int]]:
    """Those that training would use, and the size that they are for."""
    from keras_advrobust.cli import config
    from keras_advrobust.detection.data import anchor_fit

    size = config.macro("IMAGE_SIZE")
    if config.setting("DetectionTask.fit_canvas") and len(training_set):
        size = anchor_fit.fit_canvas(training_set, size)
    size = height_and_width(size)
    if config.setting("DetectionTask.fit_anchors") and len(training_set):
        anchor_fit.fit_anchors(network, training_set, size)
    return network.anchors(size), size


def _check_classification(values: flags.FlagValues, label_formats: str) -> None:
    from keras_advrobust.classification.data import datasets
    from keras_advrobust.classification.data.inspection import draw_samples
    from keras_advrobust.classification.data.preprocessing import Preprocessing

    for name in "tfrecords", "gin_file", "gin_params":
        if values[name].value:
            raise UserError(f"--{name} applies only to detection, and {values.data} has no boxes.")
    unread = _unread_boxes(values.data, label_formats) if values.task is None else []
    try:
        summary = datasets.summary(values.data, split=values.split, images=values.images)
    except UserError as error:
        raise UserError(" ".join([str(error), *unread])) from error
    if values.task is None and len(summary["classes"]) < 2:
        hint = unread[0] if unread else "For a CT set of one class, add --task=classification."
        raise UserError(
            f"{values.data} has neither box labels ({label_formats}) nor two classes of images. "
            f"{hint}"
        )
    summary["problems"] = [*summary["problems"], *unread]
    _show(values, summary, draw_samples(values.data, Preprocessing(), values.images))
    if count := summary["unreadable"]:
        raise UserError(
            f"{count} of the inputs cannot be read. Mend or remove them before training."
        )


def _unread_boxes(data: Any, label_formats: str) -> list[str]:
    """A detection set in a format that is not read would pass for folders of CT classes."""
    from keras_advrobust.detection.data.label_files import box_files

    is_folder = isinstance(data, Path) and data.is_dir()
    files = list(box_files(data)) if is_folder else []
    text = (
        f"{len(files)} files seem to hold boxes, but are not read: {first_few(files)}. For "
        f"detection, export them as {label_formats}; for CT, add --task=classification."
    )
    return [text] if files else []


def _show(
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
        output = _output(values)
        output.remove(_SAMPLES, _SUMMARY)
        with output.writing(_SUMMARY) as draft:
            write_json(draft, summary)
        for name, picture in samples:
            with output.writing(f"{_SAMPLES}/{name}.jpg") as draft:
                picture.save(draft, quality=JPEG_QUALITY)
        log.info(f"The samples are in {values.output / 'samples'}.")
