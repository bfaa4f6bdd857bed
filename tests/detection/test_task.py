import functools

import numpy as np
import pytest

from keras_advrobust.detection import DetAdvProp, DetectionTask, EfficientDet
from keras_advrobust.detection.data.synthetic import generate_shapes
from keras_advrobust.detection.metrics import CocoScores
from keras_advrobust.errors import UserError
from keras_advrobust.utils.terminal import log


@pytest.fixture(scope="module")
def make_task(tmp_path_factory):
    data = generate_shapes(str(tmp_path_factory.mktemp("data") / "shapes"), train=20, others=8)
    return functools.partial(
        DetectionTask,
        data,
        64,
        make_network=functools.partial(EfficientDet, variant="tiny"),
        make_model=functools.partial(DetAdvProp, attack=None),
    )


def test_a_subset_keeps_the_ids_and_boxes_of_its_classes(make_task):
    whole, part = make_task(), make_task(classes=["triangle", "disc"])
    assert part.predictor.classes == {1: "disc", 5: "triangle"}
    for name in "training_set", "validation_set":
        for old, new in zip(getattr(whole, name).images, getattr(part, name).images, strict=True):
            np.testing.assert_array_equal(new.boxes, old.boxes[old.classes != 1])
            np.testing.assert_array_equal(new.classes, old.classes[old.classes != 1] // 2)

    single = make_task(classes="square", drop_empty_images=True)
    expected = [image.name for image in whole.training_set.images if 1 in image.classes]
    assert [image.name for image in single.training_set.images] == expected
    assert single.training_size == len(expected) < whole.training_size
    assert single.predictor.network.num_classes == 1


@pytest.mark.parametrize(
    ("classes", "message"),
    [("Disk", "Did you mean disc"), (["cat"], "It has disc, square, triangle"), ([], "no boxes")],
)
def test_wrong_classes_are_explained(classes, message, make_task):
    with pytest.raises(UserError, match=message):
        make_task(classes=classes)


def test_a_backbone_from_scratch_is_not_slowed_down(make_task):
    assert not make_task().backbone_variables


@pytest.mark.parametrize("shift", [0, 1000])
def test_an_ap_of_zero_points_to_the_labels(shift, make_task, caplog, monkeypatch):
    task = make_task()
    found = [
        {"boxes": each.boxes + shift, "classes": each.classes, "scores": np.ones(len(each.boxes))}
        for each in task.validation_set.images
    ]
    monkeypatch.setattr(task.predictor, "score", lambda dataset: CocoScores(dataset, found))
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    assert task.validate()["clean"]["AP"] == pytest.approx(0 if shift else 1)
    assert ("check_data `output`" in caplog.text) == bool(shift)
