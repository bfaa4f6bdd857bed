"""The exceptions that commands show without a traceback, and helpers for their messages."""

import difflib
from collections.abc import Sequence


class UserError(ValueError):
    """A mistake in the user's files or settings. The message gives the cause and how to fix it."""


class Interrupted(KeyboardInterrupt):
    """The run was stopped by the signal whose number is `signal`."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.signal = signal


def first_few(items: Sequence[object], limit: int = 3) -> str:
    """Lists the first items for a message, and counts the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def did_you_mean(name: str, known: Sequence[str]) -> str:
    """Returns " Did you mean X?" to append to a message, or "" if no known name is close."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]}?" if close else ""
