import os
import shutil

import numpy as np
import pytest

from keras_advrobust.errors import UserError
from keras_advrobust.io.video import read_frames, video_writer
from keras_advrobust.utils.terminal import log
from tests.prediction.videos import read_video, write_video


def red_corner(height=32, width=48):
    pixels = np.full((height, width, 3), 60, np.uint8)
    pixels[:16, :16, 0] = 220
    return pixels


@pytest.mark.parametrize("clockwise", [0, 90, 180, 270])
def test_frames_come_upright_in_rgb_with_their_times(clockwise, tmp_path):
    path = write_video(tmp_path / "été 100%d.MP4", [red_corner()] * 3, clockwise=clockwise)
    places, frames = zip(*read_frames(path), strict=True)
    assert [(place.number, place.seconds) for place in places] == [(0, 0), (1, 0.1), (2, 0.2)]
    expected = np.rot90(red_corner(), -clockwise // 90)
    assert np.abs(np.array(frames, int) - expected).mean() < 5


@pytest.mark.parametrize("rate", [30000 / 1001, 120.013])
def test_the_writer_keeps_an_odd_size_and_the_rate(rate, tmp_path):
    with video_writer(tmp_path / "out.mp4", 33, 47, rate) as append:
        for _ in range(3):
            append(red_corner(33, 47))
    frames, stored_rate = read_video(tmp_path / "out.mp4")
    assert len(frames) == 3
    assert np.abs(frames[:, :33, :47].astype(int) - red_corner(33, 47)).mean() < 5
    assert stored_rate == pytest.approx(rate, abs=0.01)


def test_a_video_that_cannot_be_written_leaves_no_file(tmp_path):
    with (
        pytest.raises(OSError, match="8190"),
        video_writer(tmp_path / "a.mp4", 16, 8200, 10) as add,
    ):
        add(red_corner(16, 8200))
    assert not list(tmp_path.iterdir())


def test_bad_videos_are_reported(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    noise = np.random.randint(0, 256, (60, 32, 32, 3), np.uint8)
    avi, mp4 = (write_video(tmp_path / name, noise) for name in ("a.avi", "a.mp4"))
    assert len(list(read_frames(avi))) == 60
    assert not caplog.text
    with pytest.raises(UserError, match="not UTF-8"):
        read_frames(shutil.copy(avi, tmp_path / os.fsdecode(b"\xe9.avi")))
    for path in avi, mp4:
        os.truncate(path, path.stat().st_size // 2)
    assert 20 < len(list(read_frames(avi))) < 40
    assert "header gives 6.0 s" in caplog.text
    with pytest.raises(UserError, match=r"a\.mp4 is damaged"):
        read_frames(mp4)
