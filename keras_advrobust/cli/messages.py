"""Shows the library's messages, and out-of-memory errors, in the command line's terms.

The library quotes a Python argument in backticks, as `batch_size` or `split="all"`. A command
shows the flag or the gin macro that sets it instead: BATCH_SIZE, or --split=all.
"""

import contextlib
import logging
import re
from collections.abc import Container, Iterator

from keras_advrobust.errors import UserError
from keras_advrobust.utils.terminal import console, log

_ARGUMENT = re.compile(r"`([a-z_.]+)(?:=([^`]*))?`")
_MACROS = {
    name: name.upper()
    for name in (
        *("attack_step_size", "attack_steps", "backbone_weights", "batch_norm_images"),
        *("batch_size", "classes", "epochs", "epsilon", "image_size", "init_from"),
        *("learning_rate", "micro_batch_size", "precision", "recompute", "seed", "steps"),
    )
} | {
    "fit_to_memory.factor": "MEMORY_FACTOR",
    "make_network": "NETWORK",
    "synchronized_batch_norm": "SYNC_BATCH_NORM",
}
# These are shown as flags even in a command that lacks them, as the hint may be about another.
_FLAGS = "data", "images", "model_dir", "output", "split", "tfrecords", "val_data"

_FREE_MEMORY = "Stop other programs that hold memory, or use a machine with more."
_USE_THE_CPU = "If it is a GPU that is too small, set CUDA_VISIBLE_DEVICES=-1 to use the CPU."
_OUT_OF_MEMORY_HINTS = {
    "train": (
        "Lower MICRO_BATCH_SIZE, or set RECOMPUTE=True or PRECISION='bfloat16', with "
        "--gin_params. Failing those, lower IMAGE_SIZE."
    ),
    "evaluate": (
        f"Attacks take the most, and --attacks=none leaves them out. {_FREE_MEMORY} {_USE_THE_CPU} "
        "The finished conditions are kept for the same --output."
    ),
    "predict": f"Try --nopictures. {_FREE_MEMORY} {_USE_THE_CPU}",
    "benchmark": "Lower --batch or --size. For training, try --micro_batch or --recompute.",
}


def show_messages(flags: Container[str]) -> None:
    """Prints the library's log on the console, translated for a command with these flags."""
    log.handlers, log.propagate = [_ConsoleHandler(flags)], False
    log.setLevel(logging.INFO)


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


def without_gin_trace(error: UserError) -> str:
    """The message without the list of calls that gin appends to any exception."""
    return str(error).split("\n  In call to configurable")[0]


@contextlib.contextmanager
def explain_out_of_memory(command: str) -> Iterator[None]:
    import tensorflow as tf

    explanation = f"Ran out of memory. {_OUT_OF_MEMORY_HINTS.get(command, _FREE_MEMORY)}"
    try:
        yield
    except MemoryError as error:
        raise UserError(explanation) from error
    except tf.errors.ResourceExhaustedError as error:
        # TensorFlow raises the same for a full disk, or for too many open files.
        is_memory = re.search("OOM|memory|allocat", error.message)
        raise UserError(explanation if is_memory else " ".join(error.message.split())) from error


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
