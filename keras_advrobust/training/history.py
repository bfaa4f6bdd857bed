"""The score of each validation so far."""

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any

from keras_advrobust.distributed import is_chief
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Metrics
from keras_advrobust.run_folder import RunFolder
from keras_advrobust.utils.files import AnyPath, write_json
from keras_advrobust.utils.terminal import log


class History(list[dict[str, Any]]):
    """Every worker keeps its own, so that all decide alike without waiting for the file."""

    @classmethod
    def of(cls, run: RunFolder, score_path: Sequence[str]) -> "History":
        """Reads a run's history, and mends what a full disk or an unfinished copy damaged."""
        if not run.has_checkpoint():
            return cls()
        entries, best = _read(run.history), _read(run.metrics)
        history = cls(entries or [])
        if entries is None and best:
            log.warning(
                f"{run.history} is damaged or missing. It starts again from the best score."
            )
            history.add(
                best["step"],
                best["stage"],
                score_in(best, score_path),
                best.get("collapsed", False),
            )
            if is_chief():
                write_json(run.history, history)
        if history and not run.has_sound_model():
            log.warning(f"{run.best_model} is damaged or missing. The last checkpoint replaces it.")
            return cls(entry for entry in history if entry["stage"] != history[-1]["stage"])
        if history and not best:
            raise UserError(
                f"{run.metrics} is damaged or missing. Restore it, or move {run.best_model} away "
                "to have both written again from the last checkpoint."
            )
        return history

    def add(self, step: int, stage: str, score: float, collapsed: bool = False) -> bool:
        """Returns whether this validation is the stage's best."""
        entry = {"step": step, "stage": stage, "score": score, "collapsed": collapsed}
        # A tie goes to the later weights, so a slow start does not count against patience.
        is_best = all(_rank(entry) >= _rank(old) for old in self if old["stage"] == stage)
        self.append(entry | {"best": is_best})
        return is_best

    def best_of_all_stages(self) -> dict[str, Any]:
        return max(reversed(self), key=_rank)

    def has_stalled(self, since: int, patience: int | None) -> bool:
        """Whether the last `patience` validations, all after step `since`, missed the best."""
        flags = [entry["best"] for entry in reversed(self) if entry["step"] > since]
        return patience is not None and [*flags, True].index(True) >= patience


def score_in(metrics: Metrics, score_path: Sequence[str]) -> Any:
    return functools.reduce(operator.getitem, score_path, metrics)


def _read(path: AnyPath) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        return None


def _rank(entry: dict[str, Any]) -> tuple[bool, float]:
    """No attack changes a constant answer, so by its score alone it could beat a real model."""
    return not entry["collapsed"], entry["score"]
