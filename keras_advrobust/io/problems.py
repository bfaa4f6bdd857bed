"""Problems in a data set: what is wrong, in which files, and what to do about it."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeVar

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.utils.terminal import log

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Problem:
    """Something that reading a data set left out, assumed or found wrong. `str` gives the message.

    Attributes:
        text: What happened, without a final full stop.
        items: Every file or class concerned. The message shows the first few.
        hint: A sentence on what the user can do about it.
        is_fatal: Whether it stops training and evaluation. check_data goes on to list the rest.
        is_unreadable: Whether `items` are unreadable images, of which a few may be left out.
    """

    text: str
    items: Sequence[str] = ()
    hint: str = ""
    is_fatal: bool = False
    is_unreadable: bool = False

    def __str__(self) -> str:
        listed = f": {first_few(self.items)}" if self.items else ""
        return f"{self.text}{listed}. {self.hint}".rstrip()


WithProblems = tuple[Value, list[Problem]]
"""A reader's result, and the problems that it found. The caller decides how to report them."""


def report_problems(problems: Iterable[Problem]) -> None:
    """Raises the first fatal problem as a UserError, or else logs each as a warning."""
    for problem in sorted(problems, key=lambda problem: not problem.is_fatal):
        if problem.is_fatal:
            raise UserError(str(problem))
        log.warning(str(problem))


def unreadable_problems(origin: str, names_by_reason: dict[str, list[str]]) -> list[Problem]:
    """One problem for each reason, which is the end of a sentence such as "is damaged."."""
    return [
        Problem(f"{origin}: cannot read {len(names)} images", names, f"Each {reason}", True, True)
        for reason, names in names_by_reason.items()
    ]


def unreadable_names(problems: Iterable[Problem]) -> list[str]:
    return [name for problem in problems if problem.is_unreadable for name in problem.items]
