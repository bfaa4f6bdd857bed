"""Runs a predictor over files, folders and videos."""

from keras_advrobust.prediction.output import write_predictions

__all__ = ["write_predictions"]
