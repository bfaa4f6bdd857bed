"""Validates an evaluation request, and lists the conditions that it needs."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_advrobust import corruptions
from keras_advrobust.attacks import ATTACKS
from keras_advrobust.attacks.base import check_epsilon
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Condition, EvalSpec, Predictor
from keras_advrobust.utils.validation import require_count

_CURVE_FACTORS = (0.25, 0.5, 2)  # the default `budgets`, as multiples of epsilon
_GROUPS = {"all": corruptions.NAMES, "validation": corruptions.VALIDATION_NAMES}


@dataclasses.dataclass(frozen=True)
class Request:
    """What to measure. The fields have the names of the evaluate command's flags.

    Args:
        data: The data set.
        split: "train", "val", "test" or "all". None uses the test split, if there is one.
        images: The image folder, if the images are not near the labels.
        shifted: More test sets, which are scored clean and under `attacks`.
        corruptions: Their names, "all" for the benchmark's 15, or "validation" for its other 4.
        severities: Some of 1 to 5. None uses all.
        attacks: Their names. None uses the task's default.
        epsilon: The attacks' L∞ bound, in units of 1/255. None uses the task's default.
        budgets: More values of epsilon at which to run every attack.
        attack_steps: Replaces the attacks' default number of steps.
        queries: Replaces the default number of queries of Square, also within AutoAttack.
        window: Replaces a CT model's stored window.
        max_images: Scores only a fixed random subset of each set.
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

    def task_options(self) -> dict[str, Any]:
        """The fields that are set and that only some tasks accept."""
        options = {"window": self.window, "queries": self.queries}
        return {name: value for name, value in options.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class EvalPlan:
    """The conditions to score, grouped as metrics.json reports them."""

    eval_spec: EvalSpec
    attacked: list[Condition]  # each attack at epsilon
    curve: list[Condition]  # each attack at every epsilon, in rising order
    corrupted: list[Condition]
    corrupted_and_attacked: list[Condition]

    def benchmark_count(self) -> int:
        """How many of the corrupted conditions count towards mPC."""
        return sum(condition.corruption in corruptions.NAMES for condition in self.corrupted)

    def attack_on_corrupted(self) -> Condition | None:
        """The attack that also runs on the corrupted images, if any does."""
        cheap = (each for each in self.attacked if each.attack == self.eval_spec.cheap_attack)
        return next(cheap, None) if self.corrupted else None

    def shifted_conditions(self) -> list[Condition]:
        return [Condition(), *self.attacked]

    def main_conditions(self) -> list[Condition]:
        corrupted = *self.corrupted, *self.corrupted_and_attacked
        return list(dict.fromkeys([*self.shifted_conditions(), *self.curve, *corrupted]))


def make_plan(request: Request, models: Mapping[str, Predictor]) -> EvalPlan:
    """Raises UserError for an invalid request, before any data is read."""
    tasks = {name: model.metadata()["task"] for name, model in models.items()}
    if len(set(tasks.values())) > 1:
        listed = ", ".join(f"{name} is for {task}" for name, task in tasks.items())
        raise UserError(f"Only models of one task can be compared, but {listed}.")
    name, first = next(iter(models.items()))
    eval_spec = first.eval_spec()
    for option in request.task_options():
        if option not in eval_spec.options:
            raise UserError(f"`{option}` does not apply to a model for {tasks[name]}.")
    attacked = [
        Condition(
            attack=attack,
            epsilon=_epsilon(request, models),
            steps=_non_default(attack, "steps", request.attack_steps),
            queries=_non_default(attack, "queries", request.queries),
        )
        for attack in _attacks(request, eval_spec)
    ]
    curve = [
        dataclasses.replace(condition, epsilon=epsilon)
        for condition in attacked
        for epsilon in _curve_epsilons(request, condition, eval_spec)
    ]
    corrupted = _corrupted(request)
    both = [
        dataclasses.replace(attack, corruption=condition.corruption, severity=condition.severity)
        for attack in attacked
        if attack.attack == eval_spec.cheap_attack
        for condition in corrupted
    ]
    return EvalPlan(eval_spec, attacked, curve, corrupted, both)


def _attacks(request: Request, eval_spec: EvalSpec) -> list[str]:
    names = eval_spec.default_attacks if request.attacks is None else _as_list(request.attacks)
    for name in names:
        if name not in eval_spec.attacks:
            raise UserError(f"There is no attack '{name}', only {', '.join(eval_spec.attacks)}.")
    for option in "epsilon", "budgets", "attack_steps", "queries":
        if not names and getattr(request, option) is not None:
            raise UserError(f'`{option}` needs an attack. Add `attacks="pgd"`, for instance.')
    for option in "attack_steps", "queries":
        if (value := getattr(request, option)) is not None:
            require_count(f"`{option}`", value)
    return list(names)


def _non_default(attack: str, setting: str, value: int | None) -> int | None:
    """`value`, or None if it is the attack's default or the attack has no such setting."""
    # A task's own variant, named <attack>_<variant>, has the defaults of that attack.
    attack_class = ATTACKS.get(attack) or ATTACKS[attack.partition("_")[0]]
    return None if value == getattr(attack_class, setting, value) else value


def _epsilon(request: Request, models: Mapping[str, Predictor]) -> float:
    if request.epsilon is not None:
        return float(request.epsilon)
    epsilons = sorted({model.eval_spec().epsilon for model in models.values()})
    if len(epsilons) > 1:
        listed = " and ".join(f"{epsilon:g}" for epsilon in epsilons)
        raise UserError(f"The models trained at epsilon {listed}. Choose one with `epsilon`.")
    return float(epsilons[0])


def _curve_epsilons(request: Request, condition: Condition, eval_spec: EvalSpec) -> list[float]:
    others = request.budgets or ()
    if request.budgets is None and condition.attack == eval_spec.cheap_attack:
        others = [min(factor * condition.epsilon, 255) for factor in _CURVE_FACTORS]
    epsilons = sorted({condition.epsilon, *map(float, others)})
    for epsilon in epsilons:
        check_epsilon(epsilon)
    return epsilons


def _corrupted(request: Request) -> list[Condition]:
    names = _as_list(request.corruptions)
    if request.severities and not names:
        raise UserError('`severities` needs a corruption. Add `corruptions="all"`, for instance.')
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


def _as_list(names: Sequence[str]) -> list[str]:
    """Takes a single string as one name, and "none" as no names."""
    unique = list(dict.fromkeys([names] if isinstance(names, str) else names))
    return [] if unique == ["none"] else unique
