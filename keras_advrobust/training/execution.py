"""The settings that fit a run to its hardware."""

import collections
import dataclasses
import math

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.distributed import gpus
from keras_advrobust.errors import UserError
from keras_advrobust.layers.split_batch_norm import is_synchronized, plain_norms, split_norms
from keras_advrobust.step import TrainingStep, can_synchronize, part_sizes, wants_xla
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import height_and_width, require_count, require_positive


@dataclasses.dataclass(frozen=True)
class Execution:
    """The options of `TrainingStep.compile`, and a `precision`: float32, bfloat16 or float16.

    `batch_norm_images` is how many images the recipe wants behind BatchNorm's statistics. `train`
    warns of fewer, and with `synchronized_batch_norm="auto"` synchronises to get more.
    """

    precision: str = "float32"
    micro_batch_size: int | None = None
    recompute: bool = False
    synchronized_batch_norm: bool | str = "auto"
    jit_compile: bool | str = "auto"
    batch_norm_images: int = 8

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            require_count("MICRO_BATCH_SIZE", self.micro_batch_size)
        require_count("BATCH_NORM_IMAGES", self.batch_norm_images)
        if (choice := self.synchronized_batch_norm) not in (True, False, "auto"):
            raise UserError(f"SYNC_BATCH_NORM is True, False or 'auto', not {choice!r}.")

    def decided(self, network: keras.Model, batch_size: int) -> "Execution":
        """Settles whether to synchronise, for a global batch on the strategy in scope."""
        if self.synchronized_batch_norm != "auto":
            return self
        strategy, parts = tf.distribute.get_strategy(), self._parts(batch_size)
        is_short = min(parts) < self.batch_norm_images
        if not (strategy.num_replicas_in_sync > 1 and is_short and _uses_batch_statistics(network)):
            synchronizes = False
        elif wants_xla(self.jit_compile) and not isinstance(strategy, tf.distribute.TPUStrategy):
            synchronizes = can_synchronize(network)  # losing XLA costs too much time and memory
        else:
            synchronizes = len(parts) == 1  # each further one would add a graph of its own
        return dataclasses.replace(self, synchronized_batch_norm=synchronizes)

    def compile(self, model: TrainingStep, optimizer: keras.Optimizer) -> None:
        """An "auto" that was not `decided` does not synchronise."""
        model.compile(
            optimizer,
            micro_batch_size=self.micro_batch_size,
            recompute=self.recompute,
            synchronized_batch_norm=self.synchronized_batch_norm not in (False, "auto"),
            jit_compile=self.jit_compile,
        )

    def report(self, model: TrainingStep, batch_size: int) -> None:
        """Tells how a compiled model will train on the strategy in scope."""
        strategy, parts = tf.distribute.get_strategy(), self._parts(batch_size)
        replicas = strategy.num_replicas_in_sync
        uses_xla = model.uses_xla or isinstance(strategy, tf.distribute.TPUStrategy)
        split = f", in {len(parts)} micro-batches of {_span(parts)}" if len(parts) > 1 else ""
        log.info(
            f"Training on {_devices(strategy)}, in {self.precision}, "
            f"{'with' if uses_xla else 'without'} XLA. "
            f"{'The one replica' if replicas == 1 else f'Each of {replicas} replicas'} takes "
            f"{_images([sum(parts)])} a step{split}."
        )
        if not _uses_batch_statistics(model.network):
            return
        is_shared = is_synchronized(model.network)
        seen = [size * replicas for size in parts] if is_shared else parts
        how = ", synchronised over the replicas" if is_shared else ""
        fact = f"BatchNorm takes its statistics from {_images(seen)}{how}"
        wanted = min(self.batch_norm_images, batch_size)
        if min(seen) >= wanted:
            log.info(f"{fact}.")
            return
        cures = ["set SYNC_BATCH_NORM=True"] if replicas > 1 and not is_shared else []
        if len(parts) > 1:
            cures += [
                "train on more devices",
                "raise MICRO_BATCH_SIZE, for which RECOMPUTE and PRECISION='bfloat16' make room",
            ]
        log.warning(
            f"{fact}, but the recipe calls for {wanted} (BATCH_NORM_IMAGES), so accuracy may "
            f"suffer. For more, {', or '.join(cures)}."
        )

    def _parts(self, batch_size: int) -> list[int]:
        """The sizes of one replica's micro-batches."""
        share = batch_size // tf.distribute.get_strategy().num_replicas_in_sync
        return part_sizes(share, self.micro_batch_size)


def _uses_batch_statistics(network: keras.Model) -> bool:
    return any(norm.uses_batch_statistics(True) for norm in split_norms(network)) or any(
        norm.trainable for norm in plain_norms(network)
    )


def _devices(strategy: tf.distribute.Strategy) -> str:
    """This process's devices, and how many workers have such."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return "a TPU"
    local = strategy.extended.worker_devices if tf.distribute.has_strategy() else ["GPU:0"]
    gpus = tf.config.get_visible_devices("GPU")[: sum("GPU:" in name for name in local)]
    names = collections.Counter(
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus
    )
    here = " and ".join(f"{count} × {name}" for name, count in names.items()) or "the CPU"
    workers = strategy.num_replicas_in_sync // len(local)
    return here if workers == 1 else f"{workers} workers, here on {here}"


def _span(sizes: list[int]) -> str:
    return " or ".join(str(size) for size in sorted(set(sizes)))


def _images(sizes: list[int]) -> str:
    return f"{_span(sizes)} image{'s' if max(sizes) > 1 else ''}"


_USABLE_SHARE = 0.9  # the rest is for CUDA, NCCL and fragmentation
_RESERVED_GIGABYTES = 3.0  # weights, optimizer, weight average and the input batch


def fit_to_memory(
    *,
    float32: tuple[float, float],
    bfloat16: tuple[float, float],
    measured_size: int | tuple[int, int],
    without_gpu: int,
    image_size: int | tuple[int, int],
    precision: str = "float32",
    recompute: bool = False,
    factor: float = 1.0,
) -> int:
    """The most images that a step can hold at once on the smallest GPU of any worker.

    Args:
        float32: The GB that each image adds to a step, without and with recomputation.
        bfloat16: Likewise, and for float16 too.
        measured_size: The image size for which those figures hold.
        without_gpu: The result on a CPU or a TPU.
        factor: How many times as much memory this run's method or network needs.
    """
    require_positive("MEMORY_FACTOR", factor)
    pixels, measured = (math.prod(height_and_width(size)) for size in (image_size, measured_size))
    figures = float32 if precision == "float32" else bfloat16
    per_image = figures[bool(recompute)] * factor * pixels / measured
    size = without_gpu
    if memory := gpus.gpu_memory():
        size = max(int((_USABLE_SHARE * memory / 1e9 - _RESERVED_GIGABYTES) / per_image), 1)
    return min(distributed.from_each_worker(size))
