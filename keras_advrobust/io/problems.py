"""What is wrong with a data set, and in which files."""

import dataclasses
from collections.abc import Iterable, Sequence

from keras_advrobust.errors import UserError, first_few
from keras_advrobust.utils.terminal import log


@dataclasses.dataclass(frozen=True)
class Problem:
    text: str
    items: Sequence[str] = ()  # every file or class concerned; a message shows the first few
    cure: str = ""
    is_fatal: bool = False  # stops training and evaluation, while check_data goes on
    is_unreadable: bool = False  # the items are images, and a set can do without a few

    def __str__(self) -> str:
        listed = f": {first_few(self.items)}" if self.items else ""
        return f"{self.text}{listed}. {self.cure}".rstrip()


def unreadable(origin: str, names_by_reason: dict[str, list[str]]) -> list[Problem]:
    """A reason is the end of a sentence about one image, as `images.refusal_in` gives it."""
    return [
        Problem(f"{origin}: cannot read {len(names)} images", names, f"Each {reason}", True, True)
        for reason, names in names_by_reason.items()
    ]


def unreadable_names(problems: Iterable[Problem]) -> list[str]:
    return [name for problem in problems if problem.is_unreadable for name in problem.items]


def tell(problems: Iterable[Problem]) -> None:
    """Warns of each problem, or raises the first fatal one."""
    for problem in sorted(problems, key=lambda problem: not problem.is_fatal):
        if problem.is_fatal:
            raise UserError(str(problem))
        log.warning(str(problem))
