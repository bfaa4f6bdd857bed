"""A host with NVIDIA GPUs, as TensorFlow's device lists and the driver would show it."""

import tensorflow as tf


class Driver:
    def __init__(self, gigabytes=(), status=0):
        self.gigabytes, self.status = gigabytes, status

    def cuInit(self, flags):
        return self.status

    def cuDeviceGet(self, handle, number):
        handle.contents.value = number
        return 0

    def cuDeviceTotalMem_v2(self, size, handle):
        size.contents.value = int(self.gigabytes[handle.value] * 1e9)
        return 0


def install_gpus(monkeypatch, *gigabytes):
    """Returns the list of visible GPUs, which `set_visible_devices` changes."""
    names = [f"/physical_device:GPU:{number}" for number in range(len(gigabytes))]
    gpus = [tf.config.PhysicalDevice(name, "GPU") for name in names]
    visible = list(gpus)

    def set_visible(devices, kind):
        visible[:] = devices if isinstance(devices, list) else [devices]

    monkeypatch.setattr("keras_advrobust.distributed.gpus._load_driver", lambda: Driver(gigabytes))
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind=None: list(gpus))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: list(visible))
    monkeypatch.setattr(tf.config, "set_visible_devices", set_visible)
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda gpu: {"device_name": "Card"}
    )
    return visible
