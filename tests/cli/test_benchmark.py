import json

import keras
import numpy as np

from keras_advrobust.cli import main


def test_input_prepares_the_images_of_a_set(shapes, capsys):
    flags = [f"--data={shapes}", "--model=tiny", "--size=32", "--batch=8", "--repeats=0"]
    assert main(["benchmark", "input", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == 256


def test_autoattack_reports_the_robust_accuracy(tmp_path, capsys):
    model = keras.Sequential(
        [keras.Input((1, 1, 1)), keras.layers.Flatten(), keras.layers.Dense(1)]
    )
    model.set_weights([np.ones((1, 1)), np.array([-0.5])])
    model.save(tmp_path / "model.keras")
    images = np.reshape([0.1, 0.49, 0.51, 0.52], (4, 1, 1, 1))
    np.savez(tmp_path / "case.npz", images=images, labels=[0, 0, 1, 1], epsilon=8)
    assert main(["benchmark", "autoattack", f"--data={tmp_path}", "--repeats=0"]) == 0
    assert json.loads(capsys.readouterr().out)["robust_accuracy"] == 0.25


def test_a_workload_that_reads_data_asks_for_it(error_of):
    assert "--data" in error_of(["benchmark", "input"])
