"""Builds the pack that trains a CT classifier, and turns its results into run folders."""

import inspect
import json
import math
import tempfile
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gin
import numpy as np
import tensorflow as tf
from PIL import Image

from keras_advrobust.attacks.base import Batch
from keras_advrobust.attacks.signed_gradient import EPSILON_UNIT
from keras_advrobust.classification.data.datasets import load_training_data
from keras_advrobust.classification.data.pipeline import epoch_order
from keras_advrobust.classification.data.samples import SliceSet
from keras_advrobust.cli import config
from keras_advrobust.errors import UserError
from keras_advrobust.io.images import read_image
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.training import train
from keras_advrobust.training.history import History
from keras_advrobust.training.loop import build_phases
from keras_advrobust.training.plan import plan_run
from keras_advrobust.training.state import TrainingState
from keras_advrobust.utils.files import write_json
from keras_advrobust.utils.runtime import without_tf32

from .host import arrays
from .lowering import Lowering, named

METHODS = {"cap": ["cap_deit.gin"], "trades": ["cap_deit.gin", "baselines/trades.gin"]}


class Experiment:
    """A config's task, plan and training state, as `train` sets them up."""

    def __init__(self, files: Sequence[str], params: Sequence[str]) -> None:
        self.config = config.parse(files, params)
        self.task: Any = config.experiment()
        settings = inspect.signature(train).bind_partial(**gin.get_bindings("train"))
        settings.apply_defaults()
        self.settings = given = types.SimpleNamespace(**settings.arguments)
        steps = given.steps or math.ceil(given.epochs * self.task.training_size / given.batch_size)
        with tempfile.TemporaryDirectory() as unused:
            self.plan = plan_run(self.task.stages, RunFolder(unused), steps, History(), None)
        sizes = given.batch_size, self.task.training_size
        phases = list(build_phases(self.task, self.plan, given.optimization, *sizes))
        self.state = TrainingState(phases, given.average_decay, given.execution)

    def score(self, batch: tuple[tf.Tensor, ...]) -> dict[str, tf.Tensor]:
        """The averaged weights' logits.

        The batch is images, labels, noise in [0, 1) for PGD's start, and a fraction of epsilon.
        """
        (images, labels, noise, fraction), predictor = batch, self.task.predictor
        radius = tf.fill([images.shape[0], 1, 1, 1], fraction * predictor.epsilon * EPSILON_UNIT)
        random = types.SimpleNamespace(random=lambda *_: noise)
        with self.state.average.swapped_in():
            attack = predictor.inference.attack("pgd")
            found = attack.perturb(Batch(images, labels, labels, radius), random, None)
            logits = predictor.inference.classifier.logits
            return {"clean_logits": logits(images), "attacked_logits": logits(found)}


def write_method(pack: Path, method: str, data: Path, params: Sequence[str]) -> None:
    """Writes a method's programs, what TensorFlow gets from each, and the shared data."""
    run = Experiment(METHODS[method], [*params, f"DATA = {str(data.absolute())!r}"])
    folder, lowering, size = pack / method, Lowering(run.state), run.settings.batch_size
    batch = next(iter(run.task.batches(size, run.settings.seed, 0)))
    functions = {
        f"stage_{number}": lowering.write(folder / f"stage_{number}", lowering.step(model), batch)
        for number, (_, model, *_) in enumerate(run.state.phases)
    }
    images, labels = batch[0], tf.argmax(batch[1]["labels"], 1, tf.int32)
    scored = images, labels, images, tf.constant(arrays.CHECKED_FRACTION)  # any noise will do
    with without_tf32():
        score = lowering.write(folder / "score", run.score, scored)

    start = lowering.values()
    weights = {name: x for name, x in start.items() if name.endswith(("_weight", "_statistic"))}
    np.savez_compressed(pack / "weights.npz", **weights)
    others = {name: x for name, x in start.items() if name not in (*weights, "average")}
    np.savez_compressed(folder / "state.npz", **others)
    np.savez(folder / "score" / "expected.npz", **arrays.observations(score(scored), {}, {}))
    for name, step in functions.items():
        lowering.assign(start)
        seen = arrays.observations(step(batch), start, lowering.values())
        np.savez(folder / name / "expected.npz", **seen)
    np.savez(pack / "first_batch.npz", images=arrays.sample(named(batch), ["batch_0"]))

    test = load_training_data(data, run.task.predictor.preprocessing).test
    _write_data(pack, run, test)
    description = {
        "config": run.config,
        "stages": [phase.name for phase in run.state.phases],
        "stage_ends": run.state.phase_ends,
        "validation_steps": run.plan.validation_steps(run.settings.evaluations),
        "image_size": run.task.predictor.preprocessing.size,
    }
    write_json(folder / "run.json", description)  # last: it marks the method as whole


def _write_data(pack: Path, run: Experiment, test: SliceSet) -> None:
    """The slices as one tall picture, training ones first, and the order of every batch."""
    sets = {"train": run.task.training_set, "val": run.task.validation_set, "test": test}
    pixels = [read_image(x.path).numpy() for each in sets.values() for x in each.samples]
    if len({x.shape for x in pixels}) > 1 or any((x != x[..., :1]).any() for x in pixels):
        raise UserError("The CAP pack takes grey images of one size.")
    Image.fromarray(np.concatenate(pixels)[..., 0]).save(pack / "slices.png")
    count, steps, size = len(sets["train"]), run.plan.steps, run.settings.batch_size
    epochs = [epoch_order(count, run.settings.seed, n) for n in range(steps * size // count + 1)]
    order, flips = (np.concatenate(x)[: steps * size] for x in zip(*epochs, strict=True))
    np.savez_compressed(
        pack / "data.npz",
        order=order.reshape(steps, size),
        flips=flips.reshape(steps, size, 2) & run.task.flip,
        labels=np.concatenate([each.labels for each in sets.values()]),
        splits=np.repeat([*sets], [len(each) for each in sets.values()]),
    )


def write_run_folder(results: Path, method: str, folder: Path) -> None:
    """From the files that the pack's run.py wrote. The data must be where it was at the build."""
    result = json.loads((results / f"{method}.json").read_bytes())
    run = RunFolder(folder)
    run.require_unused()
    with tempfile.NamedTemporaryFile("w", suffix=".gin") as file:
        print(result["config"], file=file, flush=True)
        experiment = Experiment([file.name], [])
    parts = [np.load(path) for path in sorted(results.glob(f"{method}_weights_*.npy"))]
    experiment.state.average.average.assign(np.concatenate(parts))
    with experiment.state.average.swapped_in():
        run.create(experiment.config, experiment.task.predictor, experiment.plan._asdict())
        run.save_model(experiment.task.predictor)
    write_json(run.metrics, result["best"])
