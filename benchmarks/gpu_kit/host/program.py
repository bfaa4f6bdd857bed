"""Runs a StableHLO program from `lowering` on JAX's default backend."""

import json
import lzma
import os
from pathlib import Path

import jax
from jax.extend.backend import get_backend
from jaxlib import xla_client

from .arrays import Arrays

jax.config.update("jax_enable_x64", True)  # TensorFlow counts steps in int64
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning a Triton kernel for each matrix product would take more than a command's nine minutes.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")


def turn_tf32_off() -> None:
    """Makes cuBLAS and cuDNN round as a CPU does. Call it before the backend starts."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def device_name() -> str:
    return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"


class Program:
    """Compiles the program in `folder`, or loads what `save` wrote to `compiled`."""

    def __init__(self, folder: Path, compiled: Path | None = None) -> None:
        names = json.loads((folder / "signature.json").read_bytes())
        self.inputs, self.outputs, self.updates = (
            names[key] for key in ("inputs", "outputs", "updates")
        )
        backend, devices = get_backend(), xla_client.DeviceList(tuple(jax.devices()[:1]))
        if compiled is None:
            text = lzma.decompress((folder / "program.mlir.xz").read_bytes()).decode()
            self._executable = backend.compile_and_load(text, devices, xla_client.CompileOptions())
        else:
            self._executable = backend.deserialize_executable(compiled.read_bytes(), devices)

    def __call__(self, state: Arrays) -> Arrays:
        """Reads its inputs from `state`, replaces the variables there, and returns its outputs."""
        results = self._executable.execute([state[name] for name in self.inputs])
        state.update(zip(self.updates, results[len(self.outputs) :], strict=True))
        return dict(zip(self.outputs, results, strict=False))

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".partial")
        draft.write_bytes(get_backend().serialize_executable(self._executable))
        draft.replace(path)

    def peak_bytes(self) -> int:
        """What XLA sets aside for the arguments, results and temporary buffers."""
        sizes = self._executable.get_compiled_memory_stats()
        results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes
