"""Scores models of either task under corruption, shift and attack, and compares them."""

from keras_advrobust.evaluation.evaluation import Evaluation, evaluate, short_names
from keras_advrobust.evaluation.plan import Request

__all__ = ["Evaluation", "Request", "evaluate", "short_names"]
