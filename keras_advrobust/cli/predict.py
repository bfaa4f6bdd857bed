"""Runs a model on images, and writes OUTPUT/predictions.json and annotated pictures."""

from pathlib import Path
from typing import Any

from absl import flags

from keras_advrobust.cli import common_flags
from keras_advrobust.errors import UserError
from keras_advrobust.files import atomic_path, write_json
from keras_advrobust.terminal import log, track


def define_flags(values: flags.FlagValues) -> None:
    common_flags.define_model(values)
    common_flags.define_path(
        values, "input", "An image, a CT volume or series, or a folder of them.", required=True
    )
    common_flags.define_path(values, "output", "The folder for the results.", required=True)
    common_flags.define_score_threshold(values)
    flags.DEFINE_bool("pictures", True, "Write the annotated pictures.", values)


def run(values: flags.FlagValues) -> None:
    source: Path = values.input.resolve()
    pictures = values.output.resolve() / "annotated"
    if not source.exists():
        raise UserError(f"The input {values.input} does not exist.")
    predictor = common_flags.load_predictor(values)
    inputs = [path for path in predictor.find_inputs(source) if pictures not in path.parents]
    if not inputs:
        raise UserError(f"There are no images to read in {values.input}.")
    common_flags.require_output_folder(values)

    records: list[dict[str, Any]] = []
    for path in track(inputs, "Predicting", len(inputs)):
        name = path.name if path == source else path.relative_to(source).as_posix()
        try:
            prediction = predictor.predict_file(path)
        except (UserError, OSError) as error:
            records.append({"file": name, "error": str(error)})
            continue
        records.append({"file": name} | prediction.record)
        if values.pictures:
            # The old suffix stays, so that a.png and a.bmp do not share a picture.
            with atomic_path(pictures / f"{name.removesuffix('.jpg')}.jpg") as draft:
                prediction.draw().save(draft, quality=92)
    results = values.output / "predictions.json"
    write_json(results, records)
    errors = [record["error"] for record in records if "error" in record]
    summary = f"{results} has the answers for {len(inputs) - len(errors)} of {len(inputs)} inputs."
    if errors:
        raise UserError(f"{errors[0]} {summary}")
    log.info(summary)
