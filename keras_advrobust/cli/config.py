"""Parses gin configs. This is the only module that knows gin: classes take plain arguments."""

import contextlib
import copy
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import gin
import keras

import keras_advrobust
from keras_advrobust import classification, detection, training
from keras_advrobust.errors import UserError, did_you_mean, message_of
from keras_advrobust.interfaces import Task
from keras_advrobust.utils.files import AnyPath, any_path
from keras_advrobust.utils.validation import require_count

_PACKAGE = Path(keras_advrobust.__file__).parent
SHIPPED = next(p for p in (_PACKAGE / "gin_configs", _PACKAGE.parent / "gin_configs") if p.is_dir())

# What may change when a run is resumed. The loop compares the data by content.
_FREE_ON_RESUME = (
    *("EPOCHS", "STEPS", "DATA", "VAL_DATA", "IMAGES"),
    *("MICRO_BATCH_SIZE", "RECOMPUTE", "PRECISION", "MEMORY_FACTOR", "fit_to_memory.*"),
    *("SYNC_BATCH_NORM", "BATCH_NORM_IMAGES", "Execution.*"),
    *("train.evaluations", "train.patience"),
)
# Each configurable, with the arguments that the code passes, which would overrule a config's value.
_NOT_SETTINGS: dict[Any, tuple[str, ...]] = {
    **classification.CONFIGURABLE,
    **detection.CONFIGURABLE,
    training.Execution: (),
    training.Optimization: (),
    training.fit_to_memory: (),
    training.train: ("task", "run", "config"),
}
_PLAIN = {item.__name__: item for item in _NOT_SETTINGS}


def _parameters(item: Any) -> list[str]:
    """The named ones only: **kwargs would let any misspelling through."""
    parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    excluded = "self", "kwargs", *_NOT_SETTINGS.get(item, ())
    return [name for name in parameters if name not in excluded]


CONFIGURABLES = {
    name: gin.external_configurable(item, module="keras_advrobust", allowlist=_parameters(item))
    for name, item in _PLAIN.items()
}


@gin.configurable(module="keras_advrobust")
def experiment(task: Any = None, seed: int = 0, data_help: Mapping[str, str] | None = None) -> Task:
    """Builds the task. `data_help` maps a default data path to the way to get that data."""
    if task is None:
        raise UserError("The config names no task. Start from a shipped one, such as d0_ntg.gin.")
    require_count("SEED", seed, least=0)
    keras.utils.set_random_seed(seed)
    try:
        return task()
    except UserError as error:
        data = macro("DATA")
        for path, text in (data_help or {}).items():
            if data == path and path in str(error):
                raise UserError(f"{message_of(error)} {text}") from error
        raise


def parse(files: Sequence[str], params: Sequence[str]) -> str:
    """Replaces the current config, and returns the whole of the new one as text."""
    if not files:
        raise UserError("Name a config, such as --gin_file=gin_configs/d0_ntg.gin.")
    gin.clear_config()
    paths = [_locate(name) for name in files]
    # An include is looked for in the working folder, beside the given files, then among ours.
    gin.config._LOCATION_PREFIXES[:] = ["", *(str(path.parent) for path in paths), str(SHIPPED)]
    sources = [(str(path), path) for path in paths] + [(f"--gin_params={p!r}", p) for p in params]
    texts = []
    for origin, source in sources:
        try:
            text = source if isinstance(source, str) else source.read_text(encoding="utf-8-sig")
            with _no_root_log():
                gin.parse_config(text)
        except Exception as error:  # gin passes on whatever Python's tokenizer raises
            raise UserError(_explain(origin, error)) from error
        texts.append((origin, text))
    config = re.sub(r"(?m)^# =+\n", "", gin.config_str(max_line_length=10_000))  # rulers that long
    _check_macros(config, params)
    for origin, text in texts[1:]:
        _check_overlay(config, origin, text)
    return config


def macro(name: str) -> Any:
    return gin.query_parameter(f"%{name}")


def setting(name: str) -> Any:
    """The value of a setting such as train.batch_size, if the config has one."""
    try:
        return copy.deepcopy(gin.query_parameter(name))  # which resolves a macro
    except ValueError:
        return None


def detector_class(reason: str) -> Callable[..., Any]:
    """What builds the config's network from a class count. `reason` says why one is needed."""
    try:
        return macro("NETWORK").scoped_configurable_fn
    except ValueError as error:
        raise UserError(
            f"{reason}, but the config is not a detector's. Give one such as d0_tg.gin."
        ) from error


def differences(old: str, new: str) -> list[str]:
    """The names of the settings that keep two results of `parse` from sharing a run folder."""
    changed = _bindings(old).items() ^ _bindings(new).items()
    names = {name for name, _ in changed}
    return sorted(n for n in names if not any(fnmatchcase(n, free) for free in _FREE_ON_RESUME))


@contextlib.contextmanager
def _no_root_log() -> Iterator[None]:
    """gin logs an error for each place in which it does not find an include."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _bindings(config: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w./]+) = (.*)$", config, re.MULTILINE))


def _locate(name: str) -> AnyPath:
    path = any_path(name)
    shipped = SHIPPED / name.removeprefix("gin_configs/")
    for candidate in path, shipped, shipped.with_name(f"{shipped.name}.gin"):
        if candidate.is_file():
            return candidate
    hint = did_you_mean(path.name, [file.name for file in SHIPPED.glob("*.gin")])
    raise UserError(f"The config {name} does not exist.{hint}")


def _check_macros(config: str, params: Sequence[str]) -> None:
    """gin takes any misspelt macro for a new one, and would ignore it."""
    bindings = _bindings(config)
    defined = {name for name in bindings if "." not in name}
    values = re.sub(r"""('|").*?\1""", "", "\n".join(bindings.values()))
    used = set(re.findall(r"%(\w+)", values))
    if not used:
        return  # no task either, which has a message of its own
    # One of ours is left unused when the user binds its setting directly, which is fine.
    ours = {
        m for file in SHIPPED.glob("base/*.gin") for m in re.findall(r"%(\w+)", file.read_text())
    }
    given = {param.partition("=")[0].strip() for param in params}
    for name in sorted(defined - used - (ours - given)):
        hint = "" if name in ours else did_you_mean(name, sorted(used))
        raise UserError(f"Nothing in the config uses {name}.{hint}")
    for name in sorted(used - defined):
        raise UserError(f"The config uses %{name}, but never sets it.")


def _check_overlay(config: str, origin: str, text: str) -> None:
    """gin would ignore the settings of a class that the config never builds."""
    built = {"experiment", "train", *re.findall(r"@(?:[\w./]*[./])?(\w+)", config)}
    for name in re.findall(r"^(?:[\w./]*[./])?(\w+)\.\w+ *=", text, re.MULTILINE):
        if name not in built:
            raise UserError(
                f"{origin} would have no effect, as the config uses no {name}. "
                "Leave it out, or start from a config that does."
            )


def _explain(origin: str, error: Exception) -> str:
    reason = str(error).strip().splitlines()[0].rstrip(".")
    if match := re.search(r"No configurable matching (?:reference )?'@?([\w./]+)", reason):
        return f"In {origin}: {reason}.{did_you_mean(match[1], list(CONFIGURABLES))}"
    if match := re.search(
        r"'(\w+)' doesn't (?:have a parameter named|include kwarg) '(\w+)'", reason
    ):
        hint = did_you_mean(match[2], _parameters(_PLAIN.get(match[1], experiment)))
        return f"In {origin}: {match[1]} has no setting {match[2]}.{hint}"
    if isinstance(error, SyntaxError):
        return f"In {origin}: {reason}. Write NAME = VALUE, with text values in quotes."
    return f"In {origin}: {reason}."
