"""Parses gin configs. This is the only module that knows gin: classes take plain arguments."""

import contextlib
import copy
import inspect
import io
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
from keras_advrobust.cli.messages import without_gin_trace
from keras_advrobust.errors import UserError, did_you_mean
from keras_advrobust.interfaces import Task
from keras_advrobust.utils.files import AnyPath, any_path
from keras_advrobust.utils.validation import require_count

_PACKAGE = Path(keras_advrobust.__file__).parent
SHIPPED = next(p for p in (_PACKAGE / "gin_configs", _PACKAGE.parent / "gin_configs") if p.is_dir())

# What may change when a run is resumed. The loop compares the data by content.
_MAY_CHANGE_ON_RESUME = (
    *("EPOCHS", "STEPS", "DATA", "VAL_DATA", "IMAGES"),
    *("MICRO_BATCH_SIZE", "RECOMPUTE", "PRECISION", "MEMORY_FACTOR", "fit_to_memory.*"),
    *("SYNC_BATCH_NORM", "BATCH_NORM_IMAGES", "Execution.*"),
    *("train.evaluations", "train.patience"),
)
# Each configurable, with the arguments that gin may not set, because the code passes them.
_DENYLISTS: dict[Any, tuple[str, ...]] = {
    **classification.CONFIGURABLE,
    **detection.CONFIGURABLE,
    training.Execution: (),
    training.Optimization: (),
    training.fit_to_memory: (),
    training.train: ("task", "run", "config"),
}
_UNWRAPPED = {item.__name__: item for item in _DENYLISTS}
# Where to look for an include that is not in the working folder. `parse` fills it.
_include_folders: list[AnyPath] = []


def _parameters(item: Any) -> list[str]:
    """The parameters that gin may set. Allowing **kwargs would let any misspelling through."""
    parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    excluded = "self", "kwargs", *_DENYLISTS.get(item, ())
    return [name for name in parameters if name not in excluded]


CONFIGURABLES = {
    name: gin.external_configurable(item, module="keras_advrobust", allowlist=_parameters(item))
    for name, item in _UNWRAPPED.items()
}


@gin.configurable(module="keras_advrobust")
def experiment(task: Any = None, seed: int = 0, data_help: Mapping[str, str] | None = None) -> Task:
    """Seeds the random generators, and builds the config's task.

    Args:
        task: The task's class, such as `@DetectionTask`.
        seed: Decides the initial weights.
        data_help: Maps a default data path to instructions, shown if that data is missing.
    """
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
                raise UserError(f"{without_gin_trace(error)} {text}") from error
        raise


def parse(files: Sequence[str], params: Sequence[str]) -> str:
    """Replaces the current config, and returns the whole of the new one as text."""
    if not files:
        raise UserError("Name a config, such as --gin_file=gin_configs/d0_ntg.gin.")
    gin.clear_config()
    paths = [_find_config(name) for name in files]
    _include_folders[:] = [*(path.parent for path in paths), SHIPPED]
    sources = [(str(path), path) for path in paths] + [(f"--gin_params={p!r}", p) for p in params]
    texts = []
    for origin, source in sources:
        try:
            text = source if isinstance(source, str) else source.read_text(encoding="utf-8-sig")
            with _mute_logging():
                gin.parse_config(text)
        except Exception as error:  # gin passes on whatever Python's tokenizer raises
            raise UserError(_explain_parse_error(origin, error)) from error
        texts.append((origin, text))
    config = re.sub(r"(?m)^# =+\n", "", gin.config_str(max_line_length=10_000))  # as long as a line
    _check_macros(config, params)
    for origin, text in texts[1:]:
        _check_overlay(config, origin, text)
    return config


def macro(name: str) -> Any:
    return gin.query_parameter(f"%{name}")


def setting(name: str) -> Any:
    """The value of a setting such as train.batch_size, or None if the config has none."""
    try:
        return copy.deepcopy(gin.query_parameter(name))  # copying resolves a macro
    except ValueError:
        return None


def detector_class(reason: str) -> Callable[..., Any]:
    """The config's network class, with its settings bound. `reason` starts the error message."""
    try:
        return macro("NETWORK").scoped_configurable_fn
    except ValueError as error:
        raise UserError(
            f"{reason}, but the config is not a detector's. Give one such as d0_tg.gin."
        ) from error


def differences(old: str, new: str) -> list[str]:
    """The settings that differ between two results of `parse` and may not change on resuming."""
    changed = _bindings(old).items() ^ _bindings(new).items()
    names = {name for name, _ in changed}
    return sorted(
        n for n in names if not any(fnmatchcase(n, pattern) for pattern in _MAY_CHANGE_ON_RESUME)
    )


@contextlib.contextmanager
def _mute_logging() -> Iterator[None]:
    """gin logs an error for each place in which it does not find an include."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _bindings(config: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w./]+) = (.*)$", config, re.MULTILINE))


def _find_config(name: str) -> AnyPath:
    path = any_path(name)
    shipped = SHIPPED / name.removeprefix("gin_configs/")
    for candidate in path, shipped, shipped.with_name(f"{shipped.name}.gin"):
        if candidate.is_file():
            return candidate
    hint = did_you_mean(path.name, [file.name for file in SHIPPED.glob("*.gin")])
    raise UserError(f"The config {name} does not exist.{hint}")


def _find_include(name: str) -> AnyPath | None:
    return next((folder / name for folder in _include_folders if (folder / name).is_file()), None)


@gin.config.register_file_reader(_find_include)
def _open_include(name: str) -> io.StringIO:
    """A reader, since a path from `gin.add_config_file_search_path` can never be removed."""
    path = _find_include(name)
    assert path
    return io.StringIO(path.read_text(encoding="utf-8-sig"))


def _check_macros(config: str, params: Sequence[str]) -> None:
    """gin takes any misspelt macro for a new one, and would ignore it."""
    bindings = _bindings(config)
    defined = {name for name in bindings if "." not in name}
    values = re.sub(r"""('|").*?\1""", "", "\n".join(bindings.values()))
    used = set(re.findall(r"%(\w+)", values))
    if not used:
        return  # then there is no task either, which `experiment` reports
    # A shipped macro is left unused when the user binds its setting directly, which is fine.
    shipped = {
        m for file in SHIPPED.glob("base/*.gin") for m in re.findall(r"%(\w+)", file.read_text())
    }
    given = {param.partition("=")[0].strip() for param in params}
    for name in sorted(defined - used - (shipped - given)):
        hint = "" if name in shipped else did_you_mean(name, sorted(used))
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


def _explain_parse_error(origin: str, error: Exception) -> str:
    reason = str(error).strip().splitlines()[0].rstrip(".")
    if match := re.search(r"No configurable matching (?:reference )?'@?([\w./]+)", reason):
        return f"In {origin}: {reason}.{did_you_mean(match[1], list(CONFIGURABLES))}"
    if match := re.search(
        r"'(\w+)' doesn't (?:have a parameter named|include kwarg) '(\w+)'", reason
    ):
        hint = did_you_mean(match[2], _parameters(_UNWRAPPED.get(match[1], experiment)))
        return f"In {origin}: {match[1]} has no setting {match[2]}.{hint}"
    if match := re.search(r"Unable to open file: (.*)\. Searched", reason):
        folders = ", ".join(["the working folder", *map(str, dict.fromkeys(_include_folders))])
        return f"In {origin}: Unable to open file: {match[1]}. Searched {folders}."
    if isinstance(error, SyntaxError):
        return f"In {origin}: {reason}. Write NAME = VALUE, with text values in quotes."
    return f"In {origin}: {reason}."
