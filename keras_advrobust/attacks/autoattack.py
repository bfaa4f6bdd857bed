"""The standard AutoAttack (Croce and Hein, 2020)."""

import dataclasses
import functools

from keras_advrobust.attacks.apgd import APGD, TargetedAPGD
from keras_advrobust.attacks.base import Attack
from keras_advrobust.attacks.fab import FAB
from keras_advrobust.attacks.square import Square


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AutoAttack(Attack):
    """APGD, targeted APGD, FAB and Square in turn. The defaults are the standard AutoAttack.

    Args:
        steps: The number of steps in each APGD and FAB run.
        targets: How many wrong classes targeted APGD and FAB aim at.
        queries: The number of forward passes that Square may spend on an image.
    """

    name = "autoattack"

    steps: int = APGD.steps
    targets: int = FAB.targets
    queries: int = Square.queries

    @functools.cached_property
    def stages(self) -> list[Attack]:
        return [
            APGD(self.classifier, steps=self.steps),
            TargetedAPGD(self.classifier, steps=self.steps, targets=self.targets),
            FAB(self.classifier, steps=self.steps, targets=self.targets),
            Square(self.classifier, queries=self.queries),
        ]
