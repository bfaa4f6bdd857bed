"""The validation scores of a run, which decide its best model and early stopping."""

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
    """The entries of history.json. Each worker keeps a copy, so none has to wait for the file."""

    @classmethod
    def load(cls, run: RunFolder, score_path: Sequence[str]) -> "History":
        """Reads a run's history, and recovers from files that are missing or truncated."""
        if not run.has_checkpoint():
            return cls()
        entries, best = _read_json(run.history), _read_json(run.metrics)
        history = cls(entries or [])
        if entries is None and best:
            log.warning(
                f"{run.history} is damaged or missing. It starts again from the best score."
            )
            score = get_score(best, score_path)
            history.add(best["step"], best["stage"], score, best.get("collapsed", False))
            if is_chief():
                write_json(run.history, history)
        if history and not run.has_intact_model():
            log.warning(f"{run.best_model} is damaged or missing. The last checkpoint replaces it.")
            return cls(entry for entry in history if entry["stage"] != history[-1]["stage"])
        if history and not best:
            raise UserError(
                f"{run.metrics} is damaged or missing. Restore it, or move {run.best_model} away "
                "to have both written again from the last checkpoint."
            )
        return history

    def add(self, step: int, stage: str, score: float, collapsed: bool = False) -> bool:
        """Records a validation, and returns whether it is the best of its stage."""
        entry = {"step": step, "stage": stage, "score": score, "collapsed": collapsed}
        # A tie goes to the later weights, so a slow start does not count against patience.
        is_best = all(_rank(entry) >= _rank(old) for old in self if old["stage"] == stage)
        self.append(entry | {"best": is_best})
        return is_best

    def best_of_all_stages(self) -> dict[str, Any]:
        return max(reversed(self), key=_rank)

    def has_stalled(self, since: int, patience: int | None) -> bool:
        """Whether the last `patience` validations, all after step `since`, missed the best."""
        were_best = [entry["best"] for entry in reversed(self) if entry["step"] > since]
        return patience is not None and [*were_best, True].index(True) >= patience


def get_score(metrics: Metrics, score_path: Sequence[str]) -> Any:
    return functools.reduce(operator.getitem, score_path, metrics)


def _read_json(path: AnyPath) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        return None


def _rank(entry: dict[str, Any]) -> tuple[bool, float]:
    """A collapsed model ranks last: a constant prediction looks robust to any attack."""
    return not entry["collapsed"], entry["score"]
