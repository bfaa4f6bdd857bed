import json

import numpy as np
from PIL import Image

from keras_advrobust.cli import main
from tests.detection.data.writers import make_scenes, write_images, write_table, write_yolo


def summary_of(capsys, *arguments, status=0):
    assert main(["check_data", "--json", *arguments]) == status
    return json.loads(capsys.readouterr().out)


def test_samples_are_drawn_and_records_hold_the_same_set(tmp_path, capsys):
    data, output = write_yolo(tmp_path / "data", make_scenes()), tmp_path / "out"
    summary = summary_of(capsys, f"--data={data}", f"--output={output}", "--tfrecords=ram://cli/a")
    assert (summary["images"], summary["boxes"]) == (4, 133)
    assert json.loads((output / "summary.json").read_text()) == summary
    colours = [np.ptp(Image.open(path), axis=2).max() for path in sorted(output.glob("samples/*"))]
    assert [colour > 50 for colour in colours] == [True, False, True, True]  # the photos are grey
    assert summary_of(capsys, "--data=ram://cli/a")["classes"] == summary["classes"]


def test_the_config_gives_the_anchors(tmp_path, capsys):
    scenes = [(*scene[:4], [(0, [0, 0, 9, 9])]) for scene in make_scenes()]
    data = f"--data={write_table(tmp_path, scenes)}"
    assert summary_of(capsys, data)["problems"] == []
    small = "--gin_params=IMAGE_SIZE=64"
    (problem,) = summary_of(capsys, data, "--gin_file=finetune_ntg.gin", small)["problems"]
    assert "at 64×64, 4 of 4 boxes are too small" in problem
    small_anchors = "--gin_params=IMAGE_SIZE=64", "--gin_params=EfficientDet.anchor_scale=1"
    assert summary_of(capsys, data, "--gin_file=d0_ntg.gin", *small_anchors)["problems"] == []
    larger = "--gin_params=IMAGE_SIZE=(128,128)"
    assert summary_of(capsys, data, "--gin_file=finetune_ntg.gin", larger)["problems"]
    assert summary_of(capsys, data, larger)["problems"] == []  # the default config fits anchors


def test_a_fatal_problem_lists_every_file_and_writes_no_records(tmp_path, capsys):
    data = write_table(tmp_path / "data", make_scenes(counts=[3] * 6))
    for path in sorted(data.glob("images/*"))[1:]:
        path.unlink()
    summary = summary_of(capsys, f"--data={data}", f"--tfrecords={tmp_path / 'out'}", status=2)
    assert (summary["images"], len(summary["details"][0]["items"])) == (1, 5)
    assert not (tmp_path / "out").exists()


def test_problems_name_flags_and_macros(tmp_path, capsys):
    data = write_table(tmp_path, [(*scene[:4], [(0, [0, 0, 9, 9])]) for scene in make_scenes()])
    (data / "images/image 0.jpg").unlink()
    arguments = f"--data={data}", "--gin_file=d0_ntg.gin", "--gin_params=IMAGE_SIZE=64"
    summary = summary_of(capsys, *arguments, status=2)
    for texts in summary["problems"], [detail["cure"] for detail in summary["details"]]:
        assert "with --images." in texts[0]
        assert "raise IMAGE_SIZE or" in texts[-1]


def test_the_format_the_splits_and_unread_labels_are_printed(tmp_path, capsys):
    (write_yolo(tmp_path, make_scenes()) / "more.xml").write_text("<annotations/>")
    (tmp_path / "data.yaml").write_text("train: images\nnames: [a, b, c]")
    assert main(["check_data", f"--data={tmp_path}"]) == 0
    printed = capsys.readouterr().out
    assert f"The labels are YOLO: train from {tmp_path}/images." in printed
    assert f"none of the splits: {tmp_path}/more.xml" in printed


def test_boxes_in_an_unknown_format_do_not_pass_for_ct_in_silence(tmp_path, error_of):
    write_images(tmp_path / "train", make_scenes())
    (tmp_path / "train/_annotations.txt").write_text("image 0.jpg 1,2,30,40,0 5,6,20,30,1")
    assert "train/_annotations.txt" in error_of(["check_data", f"--data={tmp_path}"])


def test_ct_samples_and_refusals(tmp_path, capsys, error_of):
    for label in "ill", "well":
        (tmp_path / "ct" / label).mkdir(parents=True)
        for number in range(4):
            pixels = np.random.randint(0, 256, (32, 32), np.uint8)
            Image.fromarray(pixels).save(tmp_path / f"ct/{label}/{number}.png")
    data = f"--data={tmp_path / 'ct'}"
    assert summary_of(capsys, data, f"--output={tmp_path / 'out'}")["images"] == 8
    assert len(list(tmp_path.glob("out/samples/*.jpg"))) == 8
    assert "outside the data" in error_of(["check_data", data, f"--output={tmp_path / 'ct/out'}"])
    assert "only to detection" in error_of(["check_data", data, f"--tfrecords={tmp_path / 'r'}"])
    in_bucket = ["check_data", "--data=ram://ct/a", "--task=classification"]
    assert "cannot be read from a bucket" in error_of(in_bucket)
