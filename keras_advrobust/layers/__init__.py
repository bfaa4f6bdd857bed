"""Split BatchNorm, conversion of Keras models to and from it, and gradient checkpointing."""

from keras_advrobust.layers.conversion import convert_to_plain, convert_to_split
from keras_advrobust.layers.mode import MAIN, norm_mode
from keras_advrobust.layers.recomputation import recomputed
from keras_advrobust.layers.split_batch_norm import SplitBatchNormalization, add_branch, split_norms

__all__ = [
    "MAIN",
    "SplitBatchNormalization",
    "add_branch",
    "convert_to_plain",
    "convert_to_split",
    "norm_mode",
    "recomputed",
    "split_norms",
]
