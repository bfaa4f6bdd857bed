"""From what the user asks for to the cells that must be scored."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_advrobust import corruptions
from keras_advrobust.attacks import ATTACKS
from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Condition, EvalSpec, Predictor
from keras_advrobust.utils.validation import require_count

_CURVE = (0.25, 0.5, 2)  # the default further budgets, as multiples of epsilon
_GROUPS = {"all": corruptions.NAMES, "validation": corruptions.VALIDATION_NAMES}


@dataclasses.dataclass(frozen=True)
class Request:
    """What to measure. The fields are named as `evaluate`'s flags are.

    Attributes:
        shifted: Further test sets, scored clean and under `attacks`.
        corruptions: Their names, "all" for the benchmark's 15, or "validation" for its other 4.
        attacks: None takes the task's default.
        epsilon: The attacks' budget in 8-bit levels. None takes the task's default.
        budgets: Further budgets for every attack.
        attack_steps: Replaces the attacks' own number of steps.
        queries: Likewise, for Square and AutoAttack.
        window: Replaces a CT model's stored window.
        max_images: Takes a fixed random part of each set.
    """

    data: str | Path
    split: str | None = None
    images: str | Path | None = None
    shifted: Sequence[str | Path] = ()
    corruptions: Sequence[str] = ()
    severities: Sequence[int] | None = None
    attacks: Sequence[str] | None = None
    epsilon: float | None = None
    budgets: Sequence[float] | None = None
    attack_steps: int | None = None
    queries: int | None = None
    window: str | tuple[float, float] | None = None
    max_images: int | None = None


@dataclasses.dataclass(frozen=True)
class EvalPlan:
    eval_spec: EvalSpec
    attacked: list[Condition]  # each attack at epsilon
    curve: list[Condition]  # attacks at every budget, in rising order
    corrupted: list[Condition]
    corrupted_and_attacked: list[Condition]

    def standard_count(self) -> int:
        """How many of the corrupted cells count towards mPC."""
        return sum(cell.corruption in corruptions.NAMES for cell in self.corrupted)

    def attack_on_corrupted(self) -> Condition | None:
        """The attack that also runs on the corrupted images, if any does."""
        cheap = (cell for cell in self.attacked if cell.attack == self.eval_spec.cheap_attack)
        return next(cheap, None) if self.corrupted else None

    def shifted_cells(self) -> list[Condition]:
        return [Condition(), *self.attacked]

    def main_cells(self) -> list[Condition]:
        cells = *self.shifted_cells(), *self.curve, *self.corrupted, *self.corrupted_and_attacked
        return list(dict.fromkeys(cells))


def make_plan(request: Request, models: Mapping[str, Predictor]) -> EvalPlan:
    """Refuses whatever cannot work, before any data is read."""
    tasks = {name: model.metadata()["task"] for name, model in models.items()}
    if len(set(tasks.values())) > 1:
        listed = ", ".join(f"{name} is for {task}" for name, task in tasks.items())
        raise UserError(f"Only models of one task can be compared, but {listed}.")
    name, first = next(iter(models.items()))
    eval_spec = first.eval_spec()
    for option in "window", "queries":
        if getattr(request, option) is not None and option not in eval_spec.options:
            raise UserError(f"--{option} does not apply to a model for {tasks[name]}.")
    attacked = [
        Condition(
            attack=attack,
            epsilon=_epsilon(request, models),
            steps=_departure(attack, "steps", request.attack_steps),
            queries=_departure(attack, "queries", request.queries),
        )
        for attack in _attacks(request, eval_spec)
    ]
    curve = [
        dataclasses.replace(cell, epsilon=budget)
        for cell in attacked
        for budget in _budgets(request, cell, eval_spec)
    ]
    corrupted = _corrupted(request)
    both = [
        dataclasses.replace(attack, corruption=cell.corruption, severity=cell.severity)
        for attack in attacked
        if attack.attack == eval_spec.cheap_attack
        for cell in corrupted
    ]
    return EvalPlan(eval_spec, attacked, curve, corrupted, both)


def _attacks(request: Request, eval_spec: EvalSpec) -> list[str]:
    names = eval_spec.default_attacks if request.attacks is None else _listed(request.attacks)
    for name in names:
        if name not in eval_spec.attacks:
            raise UserError(f"There is no attack '{name}', only {', '.join(eval_spec.attacks)}.")
    for option in "epsilon", "budgets", "attack_steps", "queries":
        if not names and getattr(request, option) is not None:
            raise UserError(f"--{option} needs an attack. Add --attacks=pgd, for instance.")
    return list(names)


def _departure(attack: str, setting: str, value: int | None) -> int | None:
    """`value`, unless it is the attack's standard or the attack has no such setting."""
    if value is not None:
        require_count(setting, value)
    # A detector's attacks, such as pgd_box, have the standards of the method that they name.
    kind = ATTACKS.get(attack) or ATTACKS[attack.partition("_")[0]]
    return None if value == getattr(kind, setting, value) else value


def _epsilon(request: Request, models: Mapping[str, Predictor]) -> float:
    if request.epsilon is not None:
        return float(request.epsilon)
    epsilons = sorted({model.eval_spec().epsilon for model in models.values()})
    if len(epsilons) > 1:
        listed = " and ".join(f"{epsilon:g}" for epsilon in epsilons)
        raise UserError(f"The models trained at the budgets {listed}. Choose one with --epsilon.")
    return float(epsilons[0])


def _budgets(request: Request, cell: Condition, eval_spec: EvalSpec) -> list[float]:
    further = request.budgets or ()
    if request.budgets is None and cell.attack == eval_spec.cheap_attack:
        further = [min(factor * cell.epsilon, 255) for factor in _CURVE]
    budgets = sorted({cell.epsilon, *map(float, further)})
    for budget in budgets:
        check_epsilon(budget)
    return budgets


def _corrupted(request: Request) -> list[Condition]:
    names = _listed(request.corruptions)
    if request.severities and not names:
        raise UserError("--severities needs a corruption. Add --corruptions=all, for instance.")
    chosen = [name for word in names for name in _GROUPS.get(word, [word])]
    corruptions.require(chosen)
    severities = request.severities or corruptions.SEVERITIES
    for severity in severities:
        if severity not in corruptions.SEVERITIES:
            raise UserError(f"There is no severity {severity}. Give whole numbers from 1 to 5.")
    return [
        Condition(name, severity)
        for name in (*corruptions.NAMES, *corruptions.VALIDATION_NAMES)
        for severity in corruptions.SEVERITIES
        if name in chosen and severity in severities
    ]


def _listed(names: Sequence[str]) -> list[str]:
    """A lone string is one name, and "none" is no name."""
    unique = list(dict.fromkeys([names] if isinstance(names, str) else names))
    return [] if unique == ["none"] else unique
