"""The CT classification task: its data, network, training stages and validation."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.attacks.masking import check_constant_prediction
from keras_advrobust.classification.data.augmentation import SampleAugmentation
from keras_advrobust.classification.data.datasets import TrainingData, load_training_data
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.pipeline import evaluation_batches, training_batches
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.classification.data.splits import KnownSplits
from keras_advrobust.classification.evaluator import ClassificationEvaluator
from keras_advrobust.classification.methods.curriculum import Curriculum
from keras_advrobust.classification.models.deit import DeiT
from keras_advrobust.classification.models.network import AttentionNetwork
from keras_advrobust.classification.models.visformer import Visformer
from keras_advrobust.classification.predictor import SliceClassifier
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import (
    Condition,
    InputContext,
    Metrics,
    TrainingInputs,
    TrainingStage,
)
from keras_advrobust.io.problems import report_problems
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.utils.files import any_path
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import require_count, require_data

_SUMMARY_IMAGES = 4


class ClassificationTask:
    """Builds a classifier for a CT data set, and provides its batches, validation and summaries.

    The best model has the highest mean of clean and PGD-10 balanced accuracy on validation. A run
    with only clean training uses the clean balanced accuracy.

    Args:
        data: A folder of class folders, a CSV index or MosMed's folder.
        preprocessing: How files become network input. None uses the defaults.
        val_data: A validation set to use instead of the val split.
        images: The folder from which a CSV index's paths start.
        merge_classes: Groups of labels that each become one class, as [("CT-3", "CT-4")].
        rename_classes: New names for labels, as {"1": "COVID"}. Applied before merging.
        network_class: `DeiT` or `Visformer`.
        backbone_weights: A timm name or folder. None trains from scratch.
        init_from: A run folder whose network is used instead of the previous two settings.
        epsilon: The L∞ bound of every attack in training and validation, in units of 1/255.
        curriculum: The training stages and their methods. None uses the defaults.
        augmentation: Applied to the training slices in the last stage.
        helper_from: A run folder whose network is HAT's helper, instead of the clean stage's.
        flip: Whether to mirror training slices at random, horizontally and vertically.
        validation_slices: A larger validation set is cut to a fixed random subset of this size.
        seed: Seeds the random values of the training methods.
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
        source = _load_classifier(init_from, size) if init_from else None
        loaded = load_training_data(
            require_data(data),
            preprocessing,
            val_data=any_path(val_data) if val_data else None,
            images=any_path(images) if images else None,
            merge_classes=merge_classes,
            rename_classes=rename_classes,
            known=_splits_of(RunFolder(init_from), source) if init_from and source else None,
        )
        report_problems(loaded.problems)
        self.flip, self.augmentation = flip, augmentation
        self._validation_slices = validation_slices
        names = loaded.class_names
        if source:
            network = _with_classes(source, names)
        elif backbone_weights:
            network = network_class.from_timm(backbone_weights, len(names), size)
        else:
            network = network_class(len(names), size)
        helper = _load_classifier(helper_from, size) if helper_from else None
        if helper and list(helper.class_names) != list(names):
            raise UserError(f"The helper in {helper_from} has other classes than the data.")
        self._inherited_keys = {key for x in (source, helper) if x for key in x.trained_on}
        self.predictor = SliceClassifier(
            network, names, loaded.preprocessing, epsilon, rename_classes
        )
        curriculum = curriculum or Curriculum()
        if curriculum.clean_share == 1:
            self.score_path = "clean", "balanced_accuracy"
        self._make_stages = lambda count: curriculum.stages(
            network, epsilon, seed, count, helper.network if helper else None
        )
        self._set_data(loaded)

    def choices(self) -> dict[str, Any]:
        return {"test_inputs": sorted(self._data.test.input_keys())}

    def restore(
        self, choices: Mapping[str, Any], trained_on: Collection[str], validated_on: Collection[str]
    ) -> None:
        data = self._data.split_again(_known_splits(choices, trained_on, validated_on))
        old = self._data
        if (data.train.samples, data.val.samples) != (old.train.samples, old.val.samples):
            log.info("The run keeps the splits that it had.")
            self._set_data(data)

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
        stage_starts: Sequence[int] = (0,),
    ) -> tf.data.Dataset:
        augmented = self.augmentation, stage_starts[-1]
        return training_batches(
            self.training_set, batch_size, seed, first_step, self.flip, context, *augmented
        )

    @contextlib.contextmanager
    def explain_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (tf.errors.InvalidArgumentError, tf.errors.NotFoundError):
            # A file has changed since the start. Reading it again raises an error that names it.
            samples = [*self.training_set.samples, *self.validation_set.samples]
            for path in {sample.path for sample in samples if sample.store_key is None}:
                load_input(path, self.predictor.preprocessing)
            raise

    def validate(self) -> Metrics:
        slices, predictor = self.validation_set, self.predictor
        evaluator = ClassificationEvaluator(predictor.inference, slices)
        logits, _ = evaluator.predict_all(Condition())
        attacked, _ = evaluator.predict_all(Condition(attack="pgd", epsilon=predictor.epsilon))
        clean, pgd = evaluator.metrics(logits), evaluator.metrics(attacked)
        collapse = check_constant_prediction(logits.argmax(1), slices.labels)
        if collapse["suspicious"]:
            name = slices.class_names[int(np.bincount(logits.argmax(1)).argmax())]
            log.warning(
                f"The model has collapsed: it predicts {name} for {collapse['value']:.0%} of the "
                "validation slices. If that lasts, raise Curriculum.clean_share or fast_share, "
                "or lower `epsilon` or `learning_rate`."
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
        slices = self.validation_set.fixed_subset(_SUMMARY_IMAGES)
        images, _ = next(evaluation_batches(slices, _SUMMARY_IMAGES).as_numpy_iterator())
        tf.summary.image("saliency", np.asarray(self.predictor.draw(images))[None])

    def _set_data(self, data: TrainingData) -> None:
        log.info(
            f"{len(data.train)} training slices, {len(data.val)} for validation and "
            f"{len(data.test)} kept for testing. Classes: {', '.join(data.class_names)}."
        )
        self._data, self.training_set, self.training_size = data, data.train, len(data.train)
        self.validation_set = data.val.fixed_subset(self._validation_slices)
        self.predictor.trained_on = data.train.input_keys() | self._inherited_keys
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


def _load_classifier(folder: str | Path, size: tuple[int, int]) -> SliceClassifier:
    source = SliceClassifier.from_metadata(*RunFolder(folder).load_model(task="classification"))
    if source.network.image_size != size:
        raise UserError(f"The model in {folder} needs `image_size` = {source.network.image_size}.")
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
