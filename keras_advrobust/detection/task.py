"""The detection task: its data, network, training stages and validation."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_advrobust.detection.anchors import Targets
from keras_advrobust.detection.data import anchor_fit
from keras_advrobust.detection.data.datasets import open_for_training
from keras_advrobust.detection.data.pipeline import Augmentation, training_batches
from keras_advrobust.detection.data.samples import (
    DetectionSet,
    select_classes,
    without_empty_images,
)
from keras_advrobust.detection.drawing import draw_detections
from keras_advrobust.detection.inference import detection_limit
from keras_advrobust.detection.methods.attack_probe import AttackProbe
from keras_advrobust.detection.methods.det_advprop import DetAdvProp, HeadTraining
from keras_advrobust.detection.methods.losses import QualityLoss
from keras_advrobust.detection.models import pretrained
from keras_advrobust.detection.models.efficientdet import EfficientDet
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.detection.predictor import Detector
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import InputContext, Metrics, TrainingInputs, TrainingStage
from keras_advrobust.io import images as image_files
from keras_advrobust.io.input_keys import Keys
from keras_advrobust.io.problems import report_problems, unreadable_names
from keras_advrobust.layers import split_norms
from keras_advrobust.layers.split_batch_norm import with_all_branches
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.utils.files import any_path, local_copy
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import height_and_width, require_count, require_data

SMALL_SET = 10_000  # images
_SUMMARY_IMAGES = 4


class DetectionTask:
    """Builds a detector for a data set, and provides its batches, validation and summaries.

    Args:
        data: A label file, a folder or an archive, or TFRecords in a bucket or by a pattern.
        image_size: The network's input size, as a side or (height, width).
        val_data: A validation set to use instead of the val split or a held-out part.
        images: The image folder, if the images are not near the labels.
        make_network: Builds the network from the number of classes.
        make_model: Wraps the network in the `DetAdvProp` that trains it.
        augmentation: None uses the paper's.
        backbone_weights: A timm name or folder. None trains from scratch.
        init_from: A run folder or a Google checkpoint to start from, instead of those weights.
        checkpoint_normalization: "advprop" or "imagenet", if `init_from` is such a checkpoint.
        freeze_backbone_statistics: Whether to freeze the backbone's BatchNorm statistics. None does
            so when fine-tuning on under 10,000 images, where refitted statistics make a detector
            fail on noisy or bright images.
        max_detections: The limit per image. None chooses it from the data.
        classes: The names of the classes to train on. None uses all.
        drop_empty_images: Whether to train and validate only on images that have a box.
        fit_canvas: If `image_size` is a side, whether to reshape that area to suit the images.
        fit_anchors: Whether to choose the anchors from the boxes, unless the network's differ from
            its defaults. With `init_from`, that model's anchors are used.
        anchors_per_box: How many of its best anchors each box is matched to, whatever their IoU.
        identity_start: Whether to call `DetectionNetwork.start_near_identity`. Ignored with
            `init_from`.
        head_share: With `backbone_weights`, the fraction of the steps that first trains only the
            pyramid and the heads, with no attack.
    """

    score_path: Sequence[str] = ("clean", "AP")

    def __init__(
        self,
        data: str | Path | None,
        image_size: int | tuple[int, int],
        val_data: str | Path | None = None,
        images: str | Path | None = None,
        make_network: pretrained.MakeNetwork = EfficientDet,
        make_model: Callable[[DetectionNetwork], DetAdvProp] = DetAdvProp,
        augmentation: Augmentation | None = None,
        backbone_weights: str | None = None,
        init_from: str | Path | None = None,
        checkpoint_normalization: str | None = None,
        freeze_backbone_statistics: bool | None = None,
        max_detections: int | None = None,
        classes: str | Sequence[str] | None = None,
        drop_empty_images: bool = False,
        fit_canvas: bool = False,
        fit_anchors: bool = False,
        anchors_per_box: int = 1,
        identity_start: bool = False,
        head_share: float = 0.0,
    ) -> None:
        require_count("DetectionTask.anchors_per_box", anchors_per_box)
        if not isinstance(head_share, int | float) or not 0 <= head_share < 1:
            raise UserError(f"DetectionTask.head_share is from 0 to below 1, not {head_share!r}.")
        size = height_and_width(image_size)
        paths = (any_path(path) if path else None for path in (val_data, images))
        sets = list(open_for_training(require_data(data), *paths))
        if classes is not None:
            sets = [select_classes(each, classes) for each in sets]
        if drop_empty_images:
            sets = [without_empty_images(each) for each in sets]
        self.training_set, self.validation_set = sets
        self.training_size = len(self.training_set)
        self.augmentation = augmentation
        names = list(self.training_set.classes.values())
        log.info(
            f"{self.training_size} training images, {len(self.validation_set)} validation images, "
            f"{len(names)} classes."
        )
        if fit_canvas:
            size = anchor_fit.fit_canvas(self.training_set, image_size)

        trained_on = {image.content_key for image in self.training_set.images}
        run = RunFolder(init_from) if init_from else None
        if run is not None:
            if run.is_run():
                source = Detector.from_metadata(*run.load_model(task="detection"))
                trained_on |= source.trained_on
            else:
                with local_copy(run.path) as checkpoint:
                    source = pretrained.from_google_checkpoint(
                        checkpoint, checkpoint_normalization, size, make_network
                    )
            network = pretrained.with_new_classes(source, names, make_network, fit_anchors)
        else:
            if backbone_weights:
                network = pretrained.from_imagenet(len(names), backbone_weights, make_network)
            else:
                network = make_network(len(names))
            if identity_start:
                network.start_near_identity()
            if fit_anchors:
                anchor_fit.fit_anchors(network, self.training_set, size)
        report_problems(anchor_fit.unfit_boxes(self.training_set, network.anchors(size), size))

        is_pretrained = bool(init_from or backbone_weights)
        if freeze_backbone_statistics is None:
            freeze_backbone_statistics = is_pretrained and self.training_size < SMALL_SET
        if freeze_backbone_statistics:
            log.info("The backbone's BatchNorm statistics stay frozen.")
            for norm in split_norms(network.backbone):
                norm.frozen_statistics = True

        self.model = make_model(network)
        self._probe = AttackProbe(self.model)
        self.stages = [TrainingStage("detection", lambda steps: self.model)]
        if head_share and backbone_weights and run is None:
            self.stages.insert(
                0, TrainingStage("head", lambda steps: HeadTraining(self.model), head_share)
            )
        if run is not None and run.restore_auxiliary(self.model.auxiliary_weights):
            log.info(f"Restored the auxiliary BatchNorm branch from {run.path}.")
        # A backbone that starts from scratch needs the full learning rate.
        self.backbone_variables = with_all_branches(network.backbone) if is_pretrained else []
        early_layers = getattr(network.backbone, "early_layers", ()) if is_pretrained else ()
        self.early_variables = [v for layer in early_layers for v in with_all_branches(layer)]
        self.predictor = Detector(
            network,
            self.training_set.classes,
            size,
            max_detections=detection_limit(*sets) if max_detections is None else max_detections,
            trained_on=trained_on,
            validated_on={image.content_key for image in self.validation_set.images},
            loss="quality" if isinstance(self.model.detection_loss, QualityLoss) else "focal",
            anchors_per_box=anchors_per_box,
        )

    def choices(self) -> dict[str, Any]:
        network = self.predictor.network
        anchors = {"anchor_scale": network.anchor_scale, "anchor_ratios": [*network.anchor_ratios]}
        return {"image_size": [*self.predictor.image_size], **anchors}

    def restore(
        self, choices: Mapping[str, Any], trained_on: Collection[str], validated_on: Collection[str]
    ) -> None:
        # If images were added or removed, the held-out part may include one that was trained on.
        validation = self.validation_set
        kept = [
            index
            for index, image in enumerate(validation.images)
            if image.keys.is_in(validated_on) or not image.keys.is_in(trained_on)
        ]
        self.validation_set = validation.subset(kept, validation.origin)
        self.predictor.validated_on = {image.content_key for image in self.validation_set.images}
        if choices and choices != self.choices():
            log.info(f"The data has changed a little, but the run keeps its own {choices}.")
            network = self.predictor.network
            network.anchor_scale = choices["anchor_scale"]
            network.anchor_ratios = tuple(choices["anchor_ratios"])
            size = height_and_width(choices["image_size"])
            self.predictor = dataclasses.replace(self.predictor, image_size=size)

    def inputs(self) -> TrainingInputs:
        sets = self.training_set, self.validation_set
        unreadable = dict.fromkeys(name for x in sets for name in unreadable_names(x.problems))
        return TrainingInputs(_keyed_labels(sets[0]), _keyed_labels(sets[1]), list(unreadable))

    def batches(
        self,
        batch_size: int,
        seed: int,
        first_step: int,
        context: InputContext | None = None,
        stage_starts: Sequence[int] = (0,),
    ) -> tf.data.Dataset:
        network, size = self.predictor.network, self.predictor.image_size
        settings = self.augmentation, seed, first_step, context, self.predictor.anchors_per_box
        return training_batches(self.training_set, network, size, batch_size, *settings)

    def explain_read_errors(self) -> contextlib.AbstractContextManager[None]:
        return self.training_set.explain_read_errors()

    def validate(self) -> Metrics:
        scores = self.predictor.score(self.validation_set)
        self.predictor.score_threshold = scores.best_threshold() or Detector.score_threshold
        metrics = scores.as_metrics()
        if metrics["clean"]["AP50"] == 0:
            log.warning(
                "No detection matches a validation box, so AP is 0. That is usual in the first "
                "steps. If it lasts while the loss falls, the labels are the likely cause: "
                "check_data `output` draws them on their images."
            )
        return metrics | {"score_threshold": self.predictor.score_threshold}

    def write_summaries(self, batch: tuple[tf.Tensor, Targets]) -> None:
        encoded = itertools.islice(self.validation_set.source.read(), _SUMMARY_IMAGES)
        for number, (_, data) in enumerate(encoded):
            pixels = image_files.decode_image(data).numpy()
            picture = draw_detections(pixels, self.predictor.predict(pixels))
            picture.thumbnail((800, 800))
            tf.summary.image(f"detections/{number}", np.asarray(picture)[None])
        if self.model.attacks:
            self._probe.write_summaries(*batch)


def _keyed_labels(dataset: DetectionSet) -> list[tuple[Keys, bytes]]:
    """Each image's keys and boxes. The boxes are sorted, so their order in a file is ignored."""
    tables = (np.column_stack([x.boxes, x.classes, x.crowd]) for x in dataset.images)
    return [
        (image.keys, table[np.lexsort(table.T)].tobytes())
        for image, table in zip(dataset.images, tables, strict=True)
    ]
