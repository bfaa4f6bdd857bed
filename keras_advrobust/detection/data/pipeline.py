"""The training input: decoding, augmentation and target assignment."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_advrobust.detection.canvas import boxes_to_canvas, place_on_canvas
from keras_advrobust.detection.data.auto_augment import auto_augment
from keras_advrobust.detection.data.dataset import DetectionSet
from keras_advrobust.detection.data.photometric import random_photometric
from keras_advrobust.detection.network import DetectionNetwork
from keras_advrobust.detection.targets import BACKGROUND, Targets, assign_targets
from keras_advrobust.distributed import worker_share
from keras_advrobust.errors import UserError
from keras_advrobust.reading.images import decode_image


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random flips and scale jitter, and optionally AutoAugment and photometric transforms.

    Args:
        scale_range: The zoom is uniform in this range; at 1 the image just fits the canvas.
        flip_left_right: Do so to half of the images.
        flip_up_down: Likewise. Suits microscope and aerial images.
        auto_augment: Apply AutoAugment's detection policy v0 first.
        photometric: The strength of the random changes of colour, sharpness and texture that come
            last. At 0 there are none.
    """

    scale_range: tuple[float, float] = (0.1, 2.0)
    flip_left_right: bool = True
    flip_up_down: bool = False
    auto_augment: bool = False
    photometric: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.scale_range[0] <= self.scale_range[1]:
            raise UserError(f"scale_range must be (low, high) above 0, not {self.scale_range}.")
        if not isinstance(self.photometric, int | float) or not self.photometric >= 0:
            raise UserError(f"photometric must be a number of 0 or more, not {self.photometric!r}.")

    def __call__(
        self,
        image: tf.Tensor,
        boxes: tf.Tensor,
        size: tuple[int, int],
        padding_color: Sequence[float],
        seed: tf.Tensor,
        antialias: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Maps uint8 [H, W, 3] to a float32 canvas in [0, 1], and its boxes [N, 4] with it."""
        if self.auto_augment:
            image, boxes = auto_augment(image, boxes, tf.random.fold_in(seed, 1))
        draws = tf.random.stateless_uniform([5], seed)
        flips = (draws[:2] < 0.5) & [self.flip_up_down, self.flip_left_right]
        image = tf.ensure_shape(tf.reverse(image, tf.where(flips)[:, 0]), [None, None, 3])
        extent = tf.tile(tf.cast(tf.shape(image)[:2], tf.float32), [2])
        boxes = tf.where(tf.tile(flips, [2]), extent - tf.roll(boxes, 2, axis=1), boxes)
        low, high = self.scale_range
        zoom = low + (high - low) * draws[2]
        transform = None
        if self.photometric:
            transform = functools.partial(
                random_photometric, seed=tf.random.fold_in(seed, 2), strength=self.photometric
            )
        placement = place_on_canvas(
            image, size, padding_color, zoom, draws[3:], antialias, transform
        )
        return placement.canvas, boxes_to_canvas(boxes, placement)


def training_batches(
    dataset: DetectionSet,
    network: DetectionNetwork,
    image_size: tuple[int, int],
    batch_size: int,
    augmentation: Augmentation | None = None,
    seed: int = 0,
    first_step: int = 0,
    context: tf.distribute.InputContext | None = None,
    anchors_per_box: int = 1,
) -> tf.data.Dataset:
    """Endless batches of (images, targets) for `DetAdvProp`, with static shapes.

    Order and augmentation are functions of the seed, the epoch and the image, so starting at
    `first_step` gives the batches that a run from the beginning would have reached. With a
    `context`, they are this worker's replicas' parts of those batches. `assign_targets` explains
    `anchors_per_box`.
    """
    augment = augmentation or Augmentation()
    anchors = network.anchors(image_size)
    images = [image.keep(~image.crowd) for image in dataset.images]
    ends = np.cumsum([0, *(len(image.classes) for image in images)])
    all_boxes = tf.constant(np.concatenate([image.boxes for image in images]))
    all_classes = tf.constant(np.concatenate([image.classes for image in images]))
    first_epoch, seen = divmod(first_step * batch_size, len(dataset))

    def read_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        epoch_seed = tf.random.fold_in(tf.constant([seed, 0], tf.int64), epoch)
        encoded = dataset.source.read(epoch_seed, skip=tf.where(epoch == first_epoch, seen, 0))
        return encoded.map(lambda index, data: (index, data, tf.random.fold_in(epoch_seed, index)))

    def prepare(index: tf.Tensor, data: tf.Tensor, seed: tf.Tensor) -> tuple[tf.Tensor, Targets]:
        rows = slice(tf.gather(ends, index), tf.gather(ends, index + 1))
        image, padding = decode_image(data), network.padding_color
        canvas, boxes = augment(
            image, all_boxes[rows], image_size, padding, seed, network.antialias
        )
        visible = tf.reduce_all(boxes[:, 2:] > boxes[:, :2], axis=1)
        classes = tf.where(visible, all_classes[rows], BACKGROUND)
        return canvas, assign_targets(anchors, boxes, classes, anchors_per_box)

    samples = tf.data.Dataset.counter(first_epoch).flat_map(read_epoch)
    samples, batch_size = worker_share(samples, batch_size, context)
    return (
        samples.map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
    )
