"""Training batches for detection: decoding, augmentation and anchor target assignment."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_advrobust.detection.anchors import BACKGROUND, Targets, assign_targets
from keras_advrobust.detection.canvas import boxes_to_canvas, place_on_canvas
from keras_advrobust.detection.data.auto_augment import auto_augment
from keras_advrobust.detection.data.mosaic import TILES, Tile, assemble, plan_tiles
from keras_advrobust.detection.data.photometric import random_photometric
from keras_advrobust.detection.data.samples import DetectionSet
from keras_advrobust.detection.models.network import DetectionNetwork
from keras_advrobust.distributed import worker_shard
from keras_advrobust.errors import UserError
from keras_advrobust.io.images import decode_image

_Canvas = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # the image, its boxes and their classes


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Random flips and scale jitter, and optionally AutoAugment, mosaics and photometric changes.

    Args:
        scale_range: The zoom is uniform in this range. At 1 the image just fits the canvas.
        flip_left_right: Whether to mirror half of the images horizontally.
        flip_up_down: Whether to mirror half vertically. Suits microscope and aerial images.
        auto_augment: Whether to apply AutoAugment's detection policy v0 first.
        photometric: The strength of the random changes of colour, sharpness and texture that come
            last. 0 turns them off.
        mosaic: The probability of a mosaic of four images, each cropped around an object, with no
            AutoAugment. If the objects are too large for that, the first image is used alone.
    """

    scale_range: tuple[float, float] = (0.1, 2.0)
    flip_left_right: bool = True
    flip_up_down: bool = False
    auto_augment: bool = False
    photometric: float = 0.0
    mosaic: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.scale_range[0] <= self.scale_range[1]:
            raise UserError(f"scale_range must be (low, high) above 0, not {self.scale_range}.")
        if not isinstance(self.photometric, int | float) or not self.photometric >= 0:
            raise UserError(f"photometric must be a number of 0 or more, not {self.photometric!r}.")
        if not isinstance(self.mosaic, int | float) or not 0 <= self.mosaic <= 1:
            raise UserError(f"mosaic must be a probability from 0 to 1, not {self.mosaic!r}.")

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
        uniforms = tf.random.stateless_uniform([5], seed)
        image, boxes = self._flip(image, boxes, uniforms[:2])
        low, high = self.scale_range
        zoom = low + (high - low) * uniforms[2]
        transform = None
        if self.photometric:
            transform = functools.partial(
                random_photometric, seed=tf.random.fold_in(seed, 2), strength=self.photometric
            )
        placement = place_on_canvas(
            image, size, padding_color, zoom, uniforms[3:], antialias, transform
        )
        return placement.canvas, boxes_to_canvas(boxes, placement)

    def as_mosaic(
        self,
        images: list[tf.Tensor],
        boxes: list[tf.Tensor],
        tiles: list[Tile],
        seed: tf.Tensor,
        antialias: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`mosaic.assemble`, and then the flips and the photometric transforms."""
        canvas, moved = assemble(images, boxes, tiles, antialias)
        canvas, moved = self._flip(canvas, moved, tf.random.stateless_uniform([2], seed))
        if self.photometric:
            canvas = random_photometric(canvas, tf.random.fold_in(seed, 2), self.photometric)
        return canvas, moved

    def _flip(
        self, image: tf.Tensor, boxes: tf.Tensor, uniforms: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        flips = (uniforms < 0.5) & [self.flip_up_down, self.flip_left_right]
        image = tf.ensure_shape(tf.reverse(image, tf.where(flips)[:, 0]), [None, None, 3])
        extent = tf.tile(tf.cast(tf.shape(image)[:2], tf.float32), [2])
        return image, tf.where(tf.tile(flips, [2]), extent - tf.roll(boxes, 2, axis=1), boxes)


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

    Images are float32 RGB [B, H, W, 3] in [0, 1]. `assign_targets` describes the targets and
    `anchors_per_box`. Order and augmentation depend only on the seed, the epoch and the image, so
    starting at `first_step` resumes a run exactly. With a `context`, each batch is one replica's
    part of the global batch.
    """
    augment = augmentation or Augmentation()
    anchors = network.anchors(image_size)
    images = [image.keep(~image.crowd) for image in dataset.images]
    ends = np.cumsum([0, *(len(image.classes) for image in images)])
    all_boxes = tf.constant(np.concatenate([image.boxes for image in images]))
    all_classes = tf.constant(np.concatenate([image.classes for image in images]))
    images_per_step = batch_size * (TILES if augment.mosaic else 1)
    first_epoch, seen = divmod(first_step * images_per_step, len(dataset))

    def read_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        epoch_seed = tf.random.fold_in(tf.constant([seed, 0], tf.int64), epoch)
        encoded = dataset.source.read(epoch_seed, skip=tf.where(epoch == first_epoch, seen, 0))
        return encoded.map(lambda index, data: (index, data, tf.random.fold_in(epoch_seed, index)))

    def labels_of(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = slice(tf.gather(ends, index), tf.gather(ends, index + 1))
        return all_boxes[rows], all_classes[rows]

    def single(index: tf.Tensor, data: tf.Tensor, seed: tf.Tensor) -> _Canvas:
        boxes, classes = labels_of(index)
        image, padding = decode_image(data), network.padding_color
        return *augment(image, boxes, image_size, padding, seed, network.antialias), classes

    def mosaic_or_single(indices: tf.Tensor, data: tf.Tensor, seeds: tf.Tensor) -> _Canvas:
        boxes, classes = map(list, zip(*map(labels_of, tf.unstack(indices)), strict=True))
        sizes = tf.gather(np.array([image.size for image in images], np.float32), indices)
        tiles, fits = plan_tiles(sizes, boxes, image_size, augment.scale_range, seeds[1])

        def mosaic() -> _Canvas:
            decoded = [decode_image(each) for each in tf.unstack(data)]
            canvas, moved = augment.as_mosaic(decoded, boxes, tiles, seeds[0], network.antialias)
            return tf.ensure_shape(canvas, [*image_size, 3]), moved, tf.concat(classes, 0)

        is_chosen = tf.random.stateless_uniform([], seeds[2]) < augment.mosaic
        return tf.cond(fits & is_chosen, mosaic, lambda: single(indices[0], data[0], seeds[0]))

    def prepare(*sample: tf.Tensor) -> tuple[tf.Tensor, Targets]:
        canvas, boxes, classes = (mosaic_or_single if augment.mosaic else single)(*sample)
        visible = tf.reduce_all(boxes[:, 2:] > boxes[:, :2], axis=1)
        classes = tf.where(visible, classes, BACKGROUND)
        return canvas, assign_targets(anchors, boxes, classes, anchors_per_box)

    samples = tf.data.Dataset.counter(first_epoch).flat_map(read_epoch)
    if augment.mosaic:
        samples = samples.batch(TILES, drop_remainder=True)
    samples, batch_size = worker_shard(samples, batch_size, context)
    return (
        samples.map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
        .batch(batch_size, drop_remainder=True)
        .prefetch(2)
    )
