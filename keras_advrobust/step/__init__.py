"""The part of a training step that is the same for every method."""

from keras_advrobust.step.training_step import Gradients, Logs, TrainingStep

__all__ = ["Gradients", "Logs", "TrainingStep"]
