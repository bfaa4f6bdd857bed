"""Hardware settings: mixed precision, XLA, synchronised BatchNorm and the micro-batch size."""

import collections
import dataclasses
import math

import keras
import tensorflow as tf

from keras_advrobust import distributed
from keras_advrobust.distributed import gpus
from keras_advrobust.errors import UserError
from keras_advrobust.layers.split_batch_norm import is_synchronized, plain_norms, split_norms
from keras_advrobust.step import TrainingStep, can_synchronize, micro_batch_sizes, wants_xla
from keras_advrobust.utils.terminal import log
from keras_advrobust.utils.validation import height_and_width, require_count, require_positive

_USABLE_MEMORY_FRACTION = 0.9  # the rest is for CUDA, NCCL and fragmentation
_RESERVED_GIGABYTES = 3.0  # for the weights, the optimizer, the EMA and the input batch


@dataclasses.dataclass(frozen=True)
class Execution:
    """How the training step runs on the hardware.

    Args:
        precision: "float32", or mixed precision with "bfloat16" or "float16".
        micro_batch_size: The most images that a replica processes at once. A larger batch is
            split, and its gradients are accumulated.
        recompute: Save memory by recomputing activations in the backward pass.
        synchronized_batch_norm: Take BatchNorm's statistics over all replicas. "auto" does so
            when a micro-batch has fewer than `batch_norm_images` images and it costs little.
        jit_compile: Compile the step with XLA. "auto" does so on a GPU or a TPU.
        batch_norm_images: How many images BatchNorm's statistics should come from. Training
            warns if there are fewer.
    """

    precision: str = "float32"
    micro_batch_size: int | None = None
    recompute: bool = False
    synchronized_batch_norm: bool | str = "auto"
    jit_compile: bool | str = "auto"
    batch_norm_images: int = 8

    def __post_init__(self) -> None:
        if self.micro_batch_size is not None:
            require_count("`micro_batch_size`", self.micro_batch_size)
        require_count("`batch_norm_images`", self.batch_norm_images)
        if (choice := self.synchronized_batch_norm) not in (True, False, "auto"):
            raise UserError(f"`synchronized_batch_norm` is True, False or 'auto', not {choice!r}.")

    def resolve(self, network: keras.Model, batch_size: int) -> "Execution":
        """Replaces `synchronized_batch_norm="auto"` by a boolean, for the strategy in scope."""
        if self.synchronized_batch_norm != "auto":
            return self
        strategy, sizes = tf.distribute.get_strategy(), self._micro_batch_sizes(batch_size)
        too_few = min(sizes) < self.batch_norm_images
        if not (strategy.num_replicas_in_sync > 1 and too_few and _uses_batch_statistics(network)):
            synchronizes = False
        elif wants_xla(self.jit_compile) and not isinstance(strategy, tf.distribute.TPUStrategy):
            synchronizes = can_synchronize(network)  # losing XLA costs too much time and memory
        else:
            synchronizes = len(sizes) == 1  # or each micro-batch would be traced separately
        return dataclasses.replace(self, synchronized_batch_norm=synchronizes)

    def compile(self, model: TrainingStep, optimizer: keras.Optimizer) -> None:
        """Compiles the model. Without an earlier `resolve`, "auto" does not synchronise."""
        model.compile(
            optimizer,
            micro_batch_size=self.micro_batch_size,
            recompute=self.recompute,
            synchronized_batch_norm=self.synchronized_batch_norm not in (False, "auto"),
            jit_compile=self.jit_compile,
        )

    def report(self, model: TrainingStep, batch_size: int) -> None:
        """Logs how a compiled model will train on the strategy in scope."""
        strategy, sizes = tf.distribute.get_strategy(), self._micro_batch_sizes(batch_size)
        replicas = strategy.num_replicas_in_sync
        uses_xla = model.uses_xla or isinstance(strategy, tf.distribute.TPUStrategy)
        split = (
            f", in {len(sizes)} micro-batches of {_format_sizes(sizes)}" if len(sizes) > 1 else ""
        )
        log.info(
            f"Training on {_describe_devices(strategy)}, in {self.precision}, "
            f"{'with' if uses_xla else 'without'} XLA. "
            f"{'The one replica' if replicas == 1 else f'Each of {replicas} replicas'} takes "
            f"{_format_images([sum(sizes)])} a step{split}."
        )
        if not _uses_batch_statistics(model.network):
            return
        is_synced = is_synchronized(model.network)
        seen = [size * replicas for size in sizes] if is_synced else sizes
        how = ", synchronised over the replicas" if is_synced else ""
        summary = f"BatchNorm takes its statistics from {_format_images(seen)}{how}"
        wanted = min(self.batch_norm_images, batch_size)
        if min(seen) >= wanted:
            log.info(f"{summary}.")
            return
        hints = ["set `synchronized_batch_norm=True`"] if replicas > 1 and not is_synced else []
        if len(sizes) > 1:
            hints += [
                "train on more devices",
                "raise `micro_batch_size`, for which `recompute` and `precision='bfloat16'` "
                "make room",
            ]
        log.warning(
            f"{summary}, but the recipe calls for {wanted} (`batch_norm_images`), so accuracy "
            f"may suffer. For more, {', or '.join(hints)}."
        )

    def _micro_batch_sizes(self, batch_size: int) -> list[int]:
        per_replica = batch_size // tf.distribute.get_strategy().num_replicas_in_sync
        return micro_batch_sizes(per_replica, self.micro_batch_size)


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
    """Returns the largest micro-batch size that fits the smallest GPU of any worker.

    Args:
        float32: The gigabytes that each image adds to a step, without and with recomputation.
        bfloat16: The same in mixed precision. It is used for float16 too.
        measured_size: The image size at which those gigabytes were measured.
        without_gpu: The micro-batch size on a CPU or a TPU.
        image_size: This run's image size. Memory grows in proportion to the pixels.
        precision: This run's `Execution.precision`.
        recompute: This run's `Execution.recompute`.
        factor: Multiplies the memory per image, for a method or a network that needs more.
    """
    require_positive("`fit_to_memory.factor`", factor)
    pixels, measured = (math.prod(height_and_width(size)) for size in (image_size, measured_size))
    gigabytes = float32 if precision == "float32" else bfloat16
    per_image = gigabytes[bool(recompute)] * factor * pixels / measured
    size = without_gpu
    if memory := gpus.gpu_memory():
        available = _USABLE_MEMORY_FRACTION * memory / 1e9 - _RESERVED_GIGABYTES
        size = max(int(available / per_image), 1)
    return min(distributed.gather_from_workers(size))


def _uses_batch_statistics(network: keras.Model) -> bool:
    return any(norm.uses_batch_statistics(True) for norm in split_norms(network)) or any(
        norm.trainable for norm in plain_norms(network)
    )


def _describe_devices(strategy: tf.distribute.Strategy) -> str:
    """Names this process's devices, and counts the workers if there are several."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return "a TPU"
    local = strategy.extended.worker_devices if tf.distribute.has_strategy() else ["GPU:0"]
    used = tf.config.get_visible_devices("GPU")[: sum("GPU:" in name for name in local)]
    names = collections.Counter(
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in used
    )
    here = " and ".join(f"{count} × {name}" for name, count in names.items()) or "the CPU"
    workers = strategy.num_replicas_in_sync // len(local)
    return here if workers == 1 else f"{workers} workers, here on {here}"


def _format_sizes(sizes: list[int]) -> str:
    return " or ".join(str(size) for size in sorted(set(sizes)))


def _format_images(sizes: list[int]) -> str:
    return f"{_format_sizes(sizes)} image{'s' if max(sizes) > 1 else ''}"
