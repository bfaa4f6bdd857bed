"""Shows the library's messages in the command line's terms.

The library quotes a Python argument in backticks, as `batch_size` or `split="all"`. A command
shows the flag or the gin macro that sets it instead: BATCH_SIZE, or --split=all.
"""

import logging
import re
from collections.abc import Container

from keras_advrobust.utils.terminal import console, log

_ARGUMENT = re.compile(r"`([a-z_]+)(?:=([^`]*))?`")
_MACROS = {
    name: name.upper()
    for name in (
        *("attack_step_size", "attack_steps", "backbone_weights", "batch_norm_images"),
        *("batch_size", "classes", "epochs", "epsilon", "image_size", "init_from"),
        *("learning_rate", "micro_batch_size", "precision", "recompute", "seed", "steps"),
    )
} | {"synchronized_batch_norm": "SYNC_BATCH_NORM", "make_network": "NETWORK"}
# Another command's flag is still the better name for these than the argument.
_FLAGS = "data", "images", "model_dir", "split", "val_data"


def translate(message: str, flags: Container[str]) -> str:
    """`flags` are the running command's. Any other argument keeps its Python name."""

    def spelling(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name in flags or name in _FLAGS:
            return f"--{name}" + ("" if value is None else "=" + value.strip("'\""))
        if name in _MACROS:
            return _MACROS[name] + ("" if value is None else f"={value}")
        return match[0]

    return _ARGUMENT.sub(spelling, message)


class _ConsoleHandler(logging.Handler):
    """Prints above a progress bar, not through it."""

    def __init__(self, flags: Container[str]) -> None:
        super().__init__()
        self._flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = {
            logging.WARNING: ("Warning: ", "yellow"),
            logging.ERROR: ("Error: ", "red"),
        }.get(record.levelno, ("", None))
        text = translate(record.getMessage(), self._flags)
        console.print(prefix + text, style=style, soft_wrap=True)


def show_messages(flags: Container[str]) -> None:
    log.handlers, log.propagate = [_ConsoleHandler(flags)], False
    log.setLevel(logging.INFO)
