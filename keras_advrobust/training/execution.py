"""The settings that fit a run to its hardware."""

import dataclasses

import keras

from keras_advrobust.step import TrainingStep


@dataclasses.dataclass(frozen=True)
class Execution:
    """The options of `TrainingStep.compile`, and a `precision`: float32, bfloat16 or float16."""

    precision: str = "float32"
    micro_batch_size: int | None = None
    recompute: bool = False
    synchronized_batch_norm: bool = False
    jit_compile: bool | str = "auto"

    def compile(self, model: TrainingStep, optimizer: keras.Optimizer) -> None:
        model.compile(
            optimizer,
            micro_batch_size=self.micro_batch_size,
            recompute=self.recompute,
            synchronized_batch_norm=self.synchronized_batch_norm,
            jit_compile=self.jit_compile,
        )
