"""The commands. Each is a module with `define_flags` and `run`, whose docstring is its help.

A command imports TensorFlow only inside `run`, so that --help is fast.
"""

import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from keras_advrobust import __version__
from keras_advrobust.cli.messages import explain_out_of_memory, show_messages, without_gin_trace
from keras_advrobust.cli.process import interrupt_on_signals, prepare_process
from keras_advrobust.errors import UserError
from keras_advrobust.utils.files import clear_leftovers
from keras_advrobust.utils.terminal import log

COMMANDS = ("train", "evaluate", "predict", "export", "check_data", "import_weights", "benchmark")
_USER_ERROR = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs `COMMAND [--flag=value ...]`, and returns the exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name == "--version":
        print(f"keras-advrobust {__version__}")
        return 0
    if name not in COMMANDS:
        _print_commands()
        return 0 if name in ("-h", "--help") else _USER_ERROR
    command = importlib.import_module(f"{__name__}.{name}")
    values = flags.FlagValues()
    command.define_flags(values)
    if {"-h", "--help"} & set(rest):
        print(
            command.__doc__, *values.get_help(include_special_flags=False).split("\n")[2:], sep="\n"
        )
        return 0
    show_messages(values)
    try:
        _, *positional = values([name, *rest])
        if len(positional) != getattr(command, "POSITIONAL_ARGUMENTS", 0):
            raise flags.Error(f"Wrong arguments {positional}. Flags take the form --name=value")
        clear_leftovers()
        strategy = _prepare(command, values)
        with interrupt_on_signals(), _strategy_scope(strategy), explain_out_of_memory(name):
            command.run(values, *positional)
    except flags.Error as error:
        return _fail(f"{str(error).rstrip('.')}. See --help.")
    except UserError as error:
        return _fail(without_gin_trace(error))
    except OSError as error:
        return _fail(f"{error.strerror}: {error.filename}" if error.filename else str(error))
    except KeyboardInterrupt as error:
        log.info("Interrupted.")
        return 128 + getattr(error, "signal", signal.SIGINT)
    return 0


def _print_commands() -> None:
    print("Usage: keras-advrobust COMMAND [--flag=value ...]\n\nCommands:")
    for name in COMMANDS:
        summary = (importlib.import_module(f"{__name__}.{name}").__doc__ or "").partition("\n")[0]
        print(f"  {name:<16}{summary}")
    print("\nCOMMAND --help lists a command's flags, and --version prints the version.")


def _prepare(command: Any, values: flags.FlagValues) -> Any:
    if "strategy" not in values:
        return prepare_process(uses_gpu=getattr(command, "USES_GPU", True))
    batch_size = getattr(command, "batch_size", lambda _: None)
    return prepare_process(values.strategy, values.tpu, lambda: batch_size(values))


@contextlib.contextmanager
def _strategy_scope(strategy: Any) -> Iterator[None]:
    import tensorflow as tf

    if strategy is tf.distribute.get_strategy():
        yield
        return
    try:
        with strategy.scope():
            yield
    except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
        raise UserError(
            "Lost the connection to another worker. Start the same command again on all of them."
        ) from error


def _fail(message: str) -> int:
    log.error(message)
    return _USER_ERROR
