"""The score of each validation so far."""

import json
from typing import Any

from keras_advrobust.run_folder import RunFolder


class History(list[dict[str, Any]]):
    """Every worker keeps its own, so that all decide alike without waiting for the file."""

    @classmethod
    def of(cls, run: RunFolder) -> "History":
        is_stored = run.has_checkpoint() and run.history.exists()
        return cls(json.loads(run.history.read_bytes()) if is_stored else [])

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


def _rank(entry: dict[str, Any]) -> tuple[bool, float]:
    """No attack changes a constant answer, so by its score alone it could beat a real model."""
    return not entry["collapsed"], entry["score"]
