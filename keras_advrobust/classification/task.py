"""CT classification, as the training loop sees it."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.masking import constant_answer
from keras_advrobust.classification import inference
from keras_advrobust.classification.data.augmentation import SampleAugmentation
from keras_advrobust.classification.data.datasets import TrainingData, load_training_data
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.pipeline import training_batches
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.splits import KnownSplits
from keras_advrobust.classification.methods.curriculum import Curriculum
from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.classification.models.network import AttentionNetwork
from keras_advrobust.classification.models.visformer import Visformer
from keras_advrobust.classification.predictor import SliceClassifier
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import InputContext, Metrics, TrainingInputs, TrainingStage
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.utils.files import any_path
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import require_count, require_data

_PICTURES = 4


class ClassificationTask:
    """Builds a classifier for a CT data set, and feeds, validates and illustrates its training.

    The best model has the highest mean of clean and PGD-10 balanced accuracy on validation.
    A run of clean training alone goes by the clean accuracy.

    Args:
        data: Whatever `load_training_data` reads, as are `val_data`, `images`, `merge_classes`
            and `rename_classes`.
        network_class: `DeiT` or `Visformer`.
        backbone_weights: A timm name or folder. None trains from scratch.
        init_from: A run folder whose network is used in place of those two.
        epsilon: The budget of every stage and of validation, in 8-bit levels.
        augmentation: Of the last stage's training slices.
        helper_from: A run folder whose network is HAT's helper, in place of the clean stage's.
        flip: Mirror training slices at random, across and down.
        validation_slices: Validation takes a fixed part of this size from a larger set.
    """

    score_path: Sequence[str] = ("mean_balanced_accuracy",)
    backbone_variables = early_variables = ()

    def __init__(
        self,
        data: str | Path | None,
        preprocessing: Preprocessing | None = None,
        val_data: str | Path | None = None,
        images: str | Path | None = None,
        merge_classes: Sequence[Sequence[str]] = (),
        rename_classes: Mapping[str, str] | None = None,
        network_class: type[DeiT] | type[Visformer] = DeiT,
        backbone_weights: str | None = None,
        init_from: str | Path | None = None,
        epsilon: float = 8.0,
        curriculum: Curriculum | None = None,
        augmentation: SampleAugmentation | None = None,
        helper_from: str | Path | None = None,
        flip: bool = True,
        validation_slices: int = 2000,
        seed: int = 0,
    ) -> None:
        check_epsilon(epsilon)
        require_count("ClassificationTask.validation_slices", validation_slices)
        preprocessing = preprocessing or Preprocessing()
        size = preprocessing.size
        source = _load(init_from, size) if init_from else None
        loaded = load_training_data(
            require_data(data),
            preprocessing,
            val_data=any_path(val_data) if val_data else None,
            images=any_path(images) if images else None,
            merge_classes=merge_classes,
            rename_classes=rename_classes,
            known=_splits_of(RunFolder(init_from), source) if init_from and source else None,
        )
        for problem in loaded.problems:
            log.warning(problem)
        self.flip, self.augmentation = flip, augmentation
        self._validation_slices = validation_slices
        names = loaded.class_names
        if source:
            network = _with_classes(source, names)
        elif backbone_weights:
            network = network_class.from_timm(backbone_weights, len(names), size)
        else:
            network = network_class(len(names), size)
        helper = _load(helper_from, size) if helper_from else None
        if helper and list(helper.class_names) != list(names):
            raise UserError(f"The helper in {helper_from} has other classes than the data.")
        self._inherited = {key for x in (source, helper) if x for key in x.trained_on}
        self.predictor = SliceClassifier(
            network, names, loaded.preprocessing, epsilon, rename_classes
        )
        curriculum = curriculum or Curriculum()
        if curriculum.clean_share == 1:
            self.score_path = "clean", "balanced_accuracy"
        self._make_stages = lambda count: curriculum.stages(
            network, epsilon, seed, count, helper.network if helper else None
        )
        self._use(loaded)

    def choices(self) -> dict[str, Any]:
        return {"test_inputs": sorted(self._data.test.input_keys())}

    def restore(
        self, choices: Mapping[str, Any], trained_on: Collection[str], validated_on: Collection[str]
    ) -> None:
        data = self._data.split_again(_known_splits(choices, trained_on, validated_on))
        if (data.train.samples, data.val.samples) != (
            self._data.train.samples,
            self._data.val.samples,
        ):
            log.info("The run keeps the splits that it had.")
            self._use(data)

    def inputs(self) -> TrainingInputs:
        train, val = (
            [(keys, str(label).encode()) for keys, label in slices.inputs]
            for slices in (self._data.train, self._data.val)
        )
        return TrainingInputs(train, val, self._data.unreadable)

    def batches(
        self,
        batch_size: int,
        seed: int,
        first_step: int,
        context: InputContext | None = None,
        last_stage_start: int = 0,
    ) -> tf.data.Dataset:
        augmented = self.augmentation, last_stage_start
        return training_batches(
            self.training_set, batch_size, seed, first_step, self.flip, context, *augmented
        )

    @contextlib.contextmanager
    def naming_unreadable_inputs(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            # Every file was read at the start, so one has changed since.
            samples = [*self.training_set.samples, *self.validation_set.samples]
            for path in {sample.path for sample in samples if sample.store_key is None}:
                load_input(path, self.predictor.preprocessing)
            raise

    def validate(self) -> Metrics:
        slices, predictor = self.validation_set, self.predictor
        logits = inference.logits_of_chunks(predictor.classifier, inference.chunks(slices))
        attacked = inference.attack_chunks(
            predictor.pgd, inference.chunks(slices), predictor.epsilon, lambda *_: None
        )
        clean, pgd = (inference.metrics_of(values, slices) for values in (logits, attacked.logits))
        collapse = constant_answer(logits.argmax(1), slices.labels)
        if collapse["suspicious"]:
            name = slices.class_names[int(np.bincount(logits.argmax(1)).argmax())]
            log.warning(
                f"The model has collapsed: it answers {name} for {collapse['value']:.0%} of the "
                "validation slices. If that lasts, raise Curriculum.clean_share or fast_share, "
                "or lower EPSILON or LEARNING_RATE."
            )
        return {
            "images": len(slices),
            "clean": clean,
            "attacks": {"pgd": pgd},
            "top_class_share": collapse["value"],
            "collapsed": collapse["suspicious"],
            "mean_balanced_accuracy": (clean["balanced_accuracy"] + pgd["balanced_accuracy"]) / 2,
        }

    def write_summaries(self, batch: object) -> None:
        images, _ = next(inference.chunks(self.validation_set.at_most(_PICTURES)))
        tf.summary.image("saliency", np.asarray(self.predictor.draw(images))[None])

    def _use(self, data: TrainingData) -> None:
        log.info(
            f"{len(data.train)} training slices, {len(data.val)} for validation and "
            f"{len(data.test)} kept for testing. Classes: {', '.join(data.class_names)}."
        )
        self._data, self.training_set, self.training_size = data, data.train, len(data.train)
        self.validation_set = data.val.at_most(self._validation_slices)
        self.predictor.trained_on = data.train.input_keys() | self._inherited
        self.predictor.validated_on = data.val.input_keys()
        self.stages: Sequence[TrainingStage] = self._make_stages(self.training_size)


def _known_splits(
    choices: Mapping[str, Any], trained_on: Collection[str], validated_on: Collection[str]
) -> KnownSplits:
    """The runs of release 0.1.0 did not record their test split."""
    test = set(choices["test_inputs"]) if "test_inputs" in choices else None
    return KnownSplits(trained_on, validated_on, test)


def _splits_of(run: RunFolder, model: SliceClassifier) -> KnownSplits:
    choices = run.read_manifest().get("choices", {})
    return _known_splits(choices, model.trained_on, model.validated_on)


def _load(folder: str | Path, size: tuple[int, int]) -> SliceClassifier:
    source = SliceClassifier.from_metadata(*RunFolder(folder).load_model(task="classification"))
    if source.network.image_size != size:
        raise UserError(f"The model in {folder} needs IMAGE_SIZE = {source.network.image_size}.")
    return source


def _with_classes(source: SliceClassifier, class_names: Sequence[str]) -> AttentionNetwork:
    old = source.network
    if list(source.class_names) == list(class_names):
        return old
    network = type(old).from_config(old.get_config() | {"num_classes": len(class_names)})
    head = {id(weight) for weight in network.head.weights}
    for weight, old_weight in zip(network.weights, old.weights, strict=True):
        if id(weight) not in head:
            weight.assign(old_weight)
    log.info("Re-initialised the class output for the new classes. Every other weight is loaded.")
    return network
