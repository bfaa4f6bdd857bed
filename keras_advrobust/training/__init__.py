"""The training loop, which knows a task only through `interfaces.Task`."""

from keras_advrobust.training.ema import WeightAverage
from keras_advrobust.training.execution import Execution, fit_to_memory
from keras_advrobust.training.loop import train
from keras_advrobust.training.optimization import Optimization

__all__ = ["Execution", "Optimization", "WeightAverage", "fit_to_memory", "train"]
