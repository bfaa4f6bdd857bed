"""Attacks that aim at the likeliest wrong classes, one after another."""

import dataclasses

from keras_advrobust.attacks.base import SingleAttack


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TargetedAttack(SingleAttack):
    """Runs once for each of the `targets` likeliest wrong classes. Any wrong answer counts."""

    targets: int = 9

    def rounds(self, class_count: int) -> list[int]:
        ranks = range(1, min(self.targets, class_count - 1) + 1)
        return list(ranks) * len(super().rounds(class_count))

    def substitutions(self, class_count: int) -> list[str]:
        if class_count > self.targets:
            return []
        return [f"{class_count} classes allow {class_count - 1} of the {self.targets} targets"]
