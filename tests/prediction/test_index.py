import json

import keras

from keras_advrobust.classification import SliceClassifier
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.prediction import write_predictions
from tests.classification.data import writers


def test_the_inputs_of_an_index_are_predicted_wherever_they_lie(tmp_path):
    layers = [keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(2)]
    model = SliceClassifier(keras.Sequential(layers), ["clear", "opacity"], Preprocessing(8))
    inside = writers.write_image(tmp_path / "set/a/1.png", writers.texture(0))
    outside = writers.write_image(tmp_path / "2.png", writers.texture(1))
    index = tmp_path / "set/index.csv"
    index.write_text("path\na/1.png\n../2.png\n")

    write_predictions(model, index, tmp_path / "out", pictures=False)
    records = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [record["file"] for record in records] == ["a/1.png", outside.as_posix().lstrip("/")]
    predicted = [model.predict(path)["class_name"] for path in (inside, outside)]
    assert [record["class_name"] for record in records] == predicted
