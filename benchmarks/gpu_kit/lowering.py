"""Lowers functions of TensorFlow variables to StableHLO, as a GPU would trace them."""

import contextlib
import functools
import json
import lzma
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf

from keras_advrobust.layers import fused
from keras_advrobust.step import TrainingStep
from keras_advrobust.training.state import TrainingState

from .host.arrays import Arrays

ROOT = Path(__file__).parents[2]
_PACK_LIMIT = 55e6  # bytes


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    with mock.patch.object(fused, "has_accelerator", return_value=True):
        yield


class Lowering:
    """Gives the variables of a training state the same names in each program that uses them."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state
        self.variables = {
            f"{number:04}_{'weight' if weight.trainable else 'statistic'}": weight.value
            for number, weight in enumerate(state.weights)
        }
        self.variables["average"] = state.average.average
        self._constants: dict[str, tf.Tensor] = {}

    def step(self, model: TrainingStep) -> Callable[..., Any]:
        """The function that `train` calls for each batch."""
        return functools.partial(self.state._take_step, model)

    def write(self, folder: Path, function: Callable[[Any], Mapping], batch: Any) -> Callable:
        """Writes the program of `function(batch)`, and returns it as TensorFlow would run it."""
        compiled = tf.function(function, jit_compile=True, autograph=False)
        with as_on_a_gpu():
            concrete = compiled.get_concrete_function(batch)
            text = compiled.experimental_get_compiler_ir(batch)(stage="stablehlo")
        # The fused optimizers use only their variables' handles, which the graph does not list.
        slots = [x.value for phase in self.state.phases for x in phase.optimizer.variables]
        by_handle = {id(variable.handle): variable for variable in (*concrete.variables, *slots)}
        known = {id(variable.handle): name for name, variable in self.variables.items()}
        inputs = list(named(batch))
        for tensor in concrete.captured_inputs:
            if tensor.dtype != tf.resource:
                inputs.append(f"constant_{len(self._constants)}")
                self._constants[inputs[-1]] = tensor
            else:
                inputs.append(known.get(id(tensor), f"variable_{len(self.variables)}"))
                self.variables[inputs[-1]] = by_handle[id(tensor)]
        text, updated = portable(text, len(inputs))
        signature = {
            "inputs": inputs,
            "outputs": sorted(concrete.structured_outputs),
            "updates": [inputs[number] for number in updated],
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "signature.json").write_text(json.dumps(signature))
        (folder / "program.mlir.xz").write_bytes(lzma.compress(text.encode(), preset=3))
        return compiled

    def values(self) -> Arrays:
        return {name: x.numpy() for name, x in (self.variables | self._constants).items()}

    def assign(self, values: Arrays) -> None:
        for name, variable in self.variables.items():
            variable.assign(values[name])


def named(batch: Any) -> Arrays:
    return {f"batch_{number}": x.numpy() for number, x in enumerate(tf.nest.flatten(batch))}


def portable(text: str, input_count: int) -> tuple[str, list[int]]:
    """Rewrites TensorFlow's module in the form that JAX gives to a backend.

    Returns:
        The module, and the numbers of the inputs that its last results replace.
    """
    text = re.sub(r"(?m)^#loc.*\n", "", text)  # source locations, which hold local paths
    text = re.sub(r' loc\((?:"[^"]*"|[^"()])*\)', "", text)
    header, _, body = text.partition("\n")
    pairs = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", header)
    result_of = {int(number): int(result) for number, result in pairs}

    def aliased(match: re.Match) -> str:
        result = result_of.get(int(match[1]))
        return match[0] if result is None else f"{match[0]} {{tf.aliasing_output = {result} : i32}}"

    main = re.findall(r"func\.func @main\(.*", body)[0]
    arguments, count = re.subn(r"%arg(\d+): tensor<[^>]*>", aliased, main)
    if count != input_count:
        raise ValueError(f"The program takes {count} of the function's {input_count} inputs.")
    body = body.replace(main, arguments)
    # A GPU plug-in reads only versioned dialects, which MHLO is not.
    body = re.sub(r"mhlo\.copy (\S+) : (\S+)", r"stablehlo.reshape \1 : (\2) -> \2", body)
    body = re.sub(r"mhlo\.erf (\S+) : (\S+)", r"chlo.erf \1 : \2 -> \2", body)
    if left := set(re.findall(r'= "?(mhlo\.\w+)', body)):
        raise ValueError(f"The program has operations outside StableHLO: {sorted(left)}.")
    return f"module @step {{\n{body}", sorted(result_of, key=result_of.__getitem__)


def finish_pack(pack: Path, module: str) -> None:
    """Adds the host's code, and a run.py that calls `module`."""
    for source in "gpu_kit/__init__.py", "gpu_kit/host/*.py", "torch_peer/*.py":
        for path in (ROOT / "benchmarks").glob(source):
            _copy(path, pack / path.relative_to(ROOT / "benchmarks"))
    for name in "__init__.py", "utils/__init__.py", "utils/timing.py":
        _copy(ROOT / "keras_advrobust" / name, pack / "keras_advrobust" / name)
    (pack / "run.py").write_text(
        f"from pathlib import Path\n\nfrom gpu_kit.host.{module} import main\n\n"
        "main(Path(__file__).resolve().parent)\n"
    )
    files = [path for path in pack.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in files if not path.is_relative_to(pack / "work"))
    if size > _PACK_LIMIT:
        raise ValueError(
            f"{pack} has {size / 1e6:.0f} MB, and the limit is {_PACK_LIMIT / 1e6:.0f}."
        )
    print(f"{pack} is ready: {size / 1e6:.1f} MB.")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
