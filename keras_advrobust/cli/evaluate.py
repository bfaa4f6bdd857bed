"""Scores runs on a data set, and writes OUTPUT/metrics.json and OUTPUT/report.html.

Run again with the same --output, it resumes after the conditions that are already scored.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

from absl import flags

import keras_advrobust
from keras_advrobust.cli import common_flags
from keras_advrobust.cli.messages import translate
from keras_advrobust.cli.tables import print_evaluation
from keras_advrobust.utils.files import write_json, write_text
from keras_advrobust.utils.terminal import log

_METRICS, _REPORT, _CACHE = "metrics.json", "report.html", "cells"


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_model(values, repeats=True)
    common_flags.define_data(values, required=True)
    text = "train, val, test or all. Default: test, if any. Only train and all score seen images."
    flags.DEFINE_string("split", None, text, values)
    text = "A further test set, scored clean and attacked. Repeat it for more."
    common_flags.define_path(values, "shifted", text, bucket=True, repeats=True)
    common_flags.define_path(values, "output", "The folder for the results.", required=True)
    text = "all (the 15 common corruptions), validation (4 more, to tune on), or names: fog,snow."
    flags.DEFINE_list("corruptions", [], text, values)
    _define_numbers(values, "severities", int, "Some of 1,2,3,4,5. Default: all five.")
    # Importing `ATTACKS` would make --help wait for TensorFlow. A test checks this list instead.
    text = (
        "For a detector, any of fgsm, pgd, fgsm_class, pgd_class, fgsm_box and pgd_box. For CT, "
        "pgd,apgd (the default), fgsm, rfgsm, mim, apgd_t, fab, square, autoattack or none."
    )
    flags.DEFINE_list("attacks", None, text, values)
    text = "The attacks' L-infinity bound, in units of 1/255. Default: 1; for CT, training's."
    flags.DEFINE_float("epsilon", None, text, 0, 255, values)
    text = "More epsilons for every attack, such as 1,2,4. Default for CT: three, for pgd."
    _define_numbers(values, "budgets", float, text)
    text = "The attacks' steps. Default: 10 for pgd and mim, 100 for the others."
    flags.DEFINE_integer("attack_steps", None, text, 1, None, values)
    text = "CT: the queries of square, also within autoattack. Default: 5000."
    flags.DEFINE_integer("queries", None, text, 1, None, values)
    text = "CT: lung, mediastinal or LEVEL,WIDTH. Default: the window of training."
    flags.DEFINE_string("window", None, text, values)
    text = "Score only a fixed random part of each set, for a quick look."
    flags.DEFINE_integer("max_images", None, text, 1, None, values)
    common_flags.define_strategy(values)


def run(values: flags.FlagValues) -> None:
    from keras_advrobust.distributed import is_chief
    from keras_advrobust.evaluation import Request, evaluate, short_names
    from keras_advrobust.evaluation.cache import is_cached_result
    from keras_advrobust.io.output_folder import OutputFolder
    from keras_advrobust.reporting.report import is_report, render_report

    common_flags.require_output_folder(values)
    request = Request(**{f.name: values[f.name].value for f in dataclasses.fields(Request)})
    folders = dict(zip(short_names(values.model_dir), values.model_dir, strict=True))
    models = {name: keras_advrobust.load(folder, values.last) for name, folder in folders.items()}
    recognizers = {_METRICS: _is_metrics_file, _REPORT: is_report, _CACHE: is_cached_result}
    output = OutputFolder(values.output, recognizers)
    with output.claim([_METRICS, _REPORT], [_CACHE]) if is_chief() else contextlib.nullcontext():
        evaluation = evaluate(models, request, cache=values.output / _CACHE)
        for metrics in evaluation.models.values():
            for test_set in metrics, *metrics.get("shifted", {}).values():
                test_set["problems"] = [translate(text, values) for text in test_set["problems"]]
        if is_chief():
            output.remove(_REPORT)  # an earlier report would not match the new metrics
            with output.writing(_METRICS) as draft:
                write_json(draft, evaluation.as_metrics())
            print_evaluation(evaluation)
        page = render_report(evaluation, short_names([values.data])[0])  # every worker runs it
        if is_chief():
            with output.writing(_REPORT) as draft:
                write_text(draft, page)
            log.info(f"The report is {values.output / _REPORT}.")


def _is_metrics_file(path: Path) -> bool:
    """Whether evaluate wrote it. A run folder's metrics.json has other keys."""
    metrics = json.loads(path.read_bytes())
    first = metrics["models"][metrics["baseline"]] if "baseline" in metrics else metrics
    return {"available_images", "independent_units", "clean", "intervals"} <= set(first)


class _NumbersParser(flags.ListParser):
    def __init__(self, kind: Callable[[str], float]) -> None:
        super().__init__()
        self._kind = kind

    def parse(self, argument: str) -> list:
        return list(map(self._kind, super().parse(argument)))


def _define_numbers(values: flags.FlagValues, name: str, kind: type, text: str) -> None:
    flags.DEFINE(_NumbersParser(kind), name, None, text, values, flags.ListSerializer(","))
