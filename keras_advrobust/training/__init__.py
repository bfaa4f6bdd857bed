"""The training loop, which knows a task only through `interfaces.Task`."""

from keras_advrobust.training.execution import Execution
from keras_advrobust.training.loop import train
from keras_advrobust.training.memory import fit_to_memory
from keras_advrobust.training.optimization import Optimization
from keras_advrobust.training.weight_average import WeightAverage

__all__ = ["Execution", "Optimization", "WeightAverage", "fit_to_memory", "train"]
