import io

import numpy as np
import pytest
from PIL import Image

from keras_advrobust.detection import Detector
from keras_advrobust.detection.data.inspection import inspect_dataset
from keras_advrobust.errors import UserError
from tests.detection.data.writers import write_coco
from tests.evaluation.toys import SIZE, Patches, brightness_model

END = b"\xff\xd9"
KINDS = [{}, {"progressive": True}, {"optimize": True}, {"restart_marker_rows": 1}]


def jpeg(mode="RGB", pixels=None, **options):
    if pixels is None:
        pixels = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(pixels).resize((320, 240)).convert(mode).save(encoded, "JPEG", **options)
    return encoded.getvalue()


def zeroed(data, start, end):
    start, end = int(start * len(data)), min(int(end * len(data)), len(data) - 2)
    return data[:start] + bytes(end - start) + data[end:]


def refused(folder, files):
    scenes = [(f"{n}.jpg", data, 240, 320, [(0, (1, 1, 9, 9))]) for n, data in enumerate(files)]
    problems = inspect_dataset(write_coco(folder, scenes)).problems
    return sum(len(problem.items) for problem in problems if problem.is_fatal)


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_jpeg_with_lost_pixels_is_damaged(tmp_path, options):
    whole = jpeg(**options)
    files = [zeroed(whole, *part) for part in [(0.5, 1), (0.25, 0.75), (0.6, 0.7)]]
    files.append(whole[: len(whole) // 2] + END)
    assert refused(tmp_path, [whole, *files]) == len(files)


@pytest.mark.parametrize("oddity", ["stray bytes", "scan parameters", "version"])
def test_a_harmless_warning_hides_no_damage(tmp_path, oddity):
    whole = {
        "stray bytes": jpeg().replace(b"\xff\xdb", b"\x01\x02\xff\xdb", 1),
        "scan parameters": jpeg().replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00", 1),
        "version": jpeg().replace(b"JFIF\x00\x01", b"JFIF\x00\x07", 1),
    }[oddity]
    assert whole != jpeg()
    assert refused(tmp_path, [whole, zeroed(whole, 0.5, 1), whole[: len(whole) // 2] + END]) == 2


def test_unusual_but_intact_jpegs_are_accepted(tmp_path):
    whole, black = jpeg(), np.zeros((4, 4, 3), np.uint8)
    padded = [whole[:-2] + extra + END for extra in (b"\x01\x02\x03" * 9, bytes(3000))]
    others = [
        whole + b"a video follows",
        jpeg("L"),
        jpeg("CMYK"),
        jpeg(pixels=black, optimize=True),
    ]
    assert refused(tmp_path, [*padded, *others]) == 0


def test_neither_task_predicts_on_lost_pixels(tmp_path):
    (tmp_path / "0.jpg").write_bytes(zeroed(jpeg(), 0.5, 1))
    for model in Detector(Patches(1), {0: "a"}, SIZE), brightness_model():
        with pytest.raises(UserError, match=r"0.jpg is damaged"):
            model.predict(tmp_path / "0.jpg")
