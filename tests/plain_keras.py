"""Runs a saved model in a process that cannot import this package."""

import subprocess
import sys

import numpy as np

_SCRIPT = """
import sys
sys.modules["keras_advrobust"] = None
import keras, numpy, {library}
outputs = keras.saving.load_model({name!r}, compile=False)(numpy.load("images.npy"))
numpy.savez("outputs.npz", *keras.tree.flatten(outputs))
"""


def outputs_without_this_package(path, images, library="keras"):
    np.save(path.with_name("images.npy"), images)
    script = _SCRIPT.format(library=library, name=path.name)
    subprocess.run([sys.executable, "-c", script], cwd=path.parent, check=True)
    return list(np.load(path.with_name("outputs.npz")).values())
