"""Asks NVIDIA's driver for what TensorFlow does not report about this host's GPUs."""

import ctypes
import os
from pathlib import Path

import tensorflow as tf

_DRIVER = "libcuda.so.1"
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NO_GPU_STATUSES = 34, 100  # the driver's codes for a stub library, and for no visible device


def gpu_memory() -> int | None:
    """The memory in bytes of the smallest GPU that TensorFlow uses, or None if it uses none."""
    gpus = tf.config.get_visible_devices("GPU")
    driver = _load_driver() if gpus else None
    if driver is None or driver.cuInit(0):
        return None
    sizes = []
    for gpu in gpus:
        handle, size = ctypes.c_int(), ctypes.c_size_t()
        number = int(gpu.name.rpartition(":")[2])
        if driver.cuDeviceGet(ctypes.pointer(handle), number):
            return None
        if driver.cuDeviceTotalMem_v2(ctypes.pointer(size), handle):
            return None
        sizes.append(size.value)
    return min(sizes)


def unused_gpu_hint() -> str | None:
    """Returns a hint if the host has a GPU that TensorFlow cannot use and that is not hidden."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or tf.config.list_physical_devices("GPU"):
        return None
    driver = _load_driver()
    if driver is None:
        hint = "Install NVIDIA's driver, or start the container with --gpus=all."
        return hint if _has_pci_gpu() else None
    if status := driver.cuInit(0):
        hint = f"NVIDIA's driver fails with error {status}: repair it until nvidia-smi works."
        return None if status in _NO_GPU_STATUSES else hint
    return (
        "Install the CUDA libraries with `make install EXTRAS=dev,gpu`, or with "
        "`pip install '.[gpu]'` in a clone. If they are there, TF_CPP_MIN_LOG_LEVEL=0 shows "
        "TensorFlow's reason."
    )


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        return None


def _has_pci_gpu() -> bool:
    try:
        return any(
            (device / "vendor").read_text().startswith(_NVIDIA)
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False
