import gzip
import io
import struct

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from keras_advrobust.classification.data.formats.volumes import read_volume
from keras_advrobust.classification.data.inputs import find_inputs
from keras_advrobust.classification.data.loading import load_input
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from tests.classification.data import writers

SCAN = writers.scan(shape=(5, 6, 7))


def hounsfield(path):
    return read_volume(path).hounsfield


@given(st.permutations(range(3)), st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3))
def test_nifti_in_any_axis_order_comes_out_the_same(tmp_path_factory, order, signs):
    stored = SCAN.T.transpose(order)[:: signs[0], :: signs[1], :: signs[2]].T
    path = tmp_path_factory.mktemp("nifti") / "scan.nii.gz"
    writers.write_nifti(path, (stored + 1024) // 2, writers.LPS_AXES[:, order] * signs, 2, -1024)
    np.testing.assert_array_equal(hounsfield(path), SCAN)


@given(st.permutations(range(5)), st.sampled_from([1, -1]), st.sampled_from([1, -1]))
def test_dicom_goes_by_position_and_each_slices_own_rescale(tmp_path_factory, names, across, down):
    folder = tmp_path_factory.mktemp("series")
    for z, name in enumerate(names):
        stored, axes = SCAN[z, ::down, ::across], (across, 0, 0, 0, down, 0)
        writers.write_dicom(
            folder / str(name), stored, z, instance=name, slope=1 + z % 2, axes=axes
        )
    np.testing.assert_array_equal(hounsfield(folder), SCAN)


def test_slices_may_share_an_instance_number(tmp_path):
    for z, name in enumerate("caebd"):
        writers.write_dicom(tmp_path / name, SCAN[z], z, instance=1)
    np.testing.assert_array_equal(hounsfield(tmp_path), SCAN)


@given(st.permutations(range(5)), st.none() | st.lists(st.integers(1, 2), min_size=5, max_size=5))
def test_frames_go_by_position_and_their_own_rescale(tmp_path_factory, order, slopes):
    folder = tmp_path_factory.mktemp("frames")
    path = writers.write_multi_frame(folder / "scan.dcm", SCAN[order], order, slopes)
    assert find_inputs(folder)[0] == [path]
    np.testing.assert_array_equal(hounsfield(path), SCAN)


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("signed", [False, True])
def test_monochrome1_keeps_its_hounsfield_values(tmp_path, bits, signed):
    options = {"photometric": "MONOCHROME1", "bits": bits, "signed": signed}
    values = SCAN - 100 * signed
    series = writers.write_series(tmp_path / "series", values, slope=2, **options)
    np.testing.assert_array_equal(hounsfield(series), values)
    slopes = [1, 2, 1, 2, 2]
    frames = writers.write_multi_frame(tmp_path / "a.dcm", values, range(5), slopes, **options)
    np.testing.assert_array_equal(hounsfield(frames), values)


@pytest.mark.parametrize("shear", [0.001, 1.3, -2.9])
def test_nifti_with_skewed_axes_is_read_quietly(tmp_path, capfd, shear):
    axes = np.array([[0.8, 0, 0], [0, 0.8, shear], [0, 0, 5]])
    path = writers.write_nifti(tmp_path / "scan.nii.gz", SCAN[:, ::-1, ::-1], axes)
    np.testing.assert_array_equal(hounsfield(path), SCAN)
    assert not capfd.readouterr().err


def test_nifti_that_was_unpacked_and_kept_its_name(tmp_path):
    path = writers.write_nifti(tmp_path / "scan.nii", SCAN).rename(tmp_path / "scan.nii.gz")
    np.testing.assert_array_equal(hounsfield(path), SCAN)


def test_dicom_with_neither_preamble_nor_suffix(tmp_path):
    for path in writers.write_series(tmp_path, SCAN).iterdir():
        content = path.read_bytes()
        path.write_bytes(content[content.index(b"\x08\0\x08\0") :])
    assert find_inputs(tmp_path)[0] == [tmp_path]
    np.testing.assert_array_equal(hounsfield(tmp_path), SCAN)


def test_jpeg_lossless_dicom(tmp_path):
    path = tmp_path / "slice.dcm"
    image = sitk.GetImageFromArray(SCAN[:1].astype(np.int16))
    sitk.WriteImage(image, str(path), useCompression=True, compressor="JPEG")
    assert b"1.2.840.10008.1.2.4.70" in path.read_bytes()
    np.testing.assert_array_equal(hounsfield(path), SCAN[:1])


def test_other_series_and_gaps_are_reported(tmp_path):
    writers.write_series(tmp_path, SCAN, patient="p7")
    writers.write_dicom(tmp_path / "scout", SCAN[0], patient="p7", axes=(1, 0, 0, 0, 0, -1))
    (tmp_path / "IM2").write_bytes((tmp_path / "IM2").read_bytes()[:140])
    volume = read_volume(tmp_path)
    problems = volume.problems
    np.testing.assert_array_equal(volume.hounsfield, SCAN[[0, 1, 3, 4]])
    assert volume.patient == "p7"
    assert "IM2, scout" in str(problems[0])
    assert "1 to 2 mm apart" in str(problems[1])


def test_a_volume_that_looks_like_a_mask_is_reported(tmp_path):
    problems = read_volume(writers.write_nifti(tmp_path / "mask.nii", SCAN > 0)).problems
    assert "mask.nii has no value below 0" in str(problems[0])


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz", "cut.dcm"])
@pytest.mark.parametrize("fraction", [0, 0.7])
def test_a_cut_off_file_is_refused(tmp_path, name, fraction):
    values = writers.scan(shape=(4, 64, 64))
    if name.endswith("dcm"):
        path = writers.write_dicom(tmp_path / name, values[0])
    else:
        path = writers.write_nifti(tmp_path / name, values)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(UserError, match=name):
        hounsfield(path)


def test_a_time_series_is_refused(tmp_path):
    with pytest.raises(UserError, match="several volumes"):
        hounsfield(writers.write_nifti(tmp_path / "time.nii", np.stack([SCAN, SCAN])))


def test_find_inputs(tmp_path):
    expected = [
        writers.write_image(tmp_path / "a/slice.TIF", writers.texture(0)),
        writers.write_nifti(tmp_path / "b.nii.gz", SCAN),
        writers.write_dicom(tmp_path / "loose/1.dcm", SCAN[0], patient="one"),
        writers.write_dicom(tmp_path / "loose/2.dcm", SCAN[1], patient="other"),
        writers.write_series(tmp_path / "series", SCAN),
    ]
    writers.write_image(tmp_path / "__MACOSX/a.png", writers.texture(0))
    (tmp_path / "notes.txt").touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    inputs, problems = find_inputs(tmp_path)
    assert inputs == expected
    assert len(problems) == 1
    assert "notes.txt" in str(problems[0])
    assert [find_inputs(path)[0] for path in expected] == [[path] for path in expected]
    with pytest.raises(UserError, match="2 studies"):
        hounsfield(tmp_path / "loose")


@pytest.fixture
def volumes(shared):
    return shared / "data/ct/volumes"


@pytest.mark.parametrize("name", ["example_ct_sm", "pulmonary_ct_cropped"])
def test_real_nifti_matches_its_bytes(volumes, name):
    path = volumes / f"totalsegmentator/{name}.nii.gz"
    data = gzip.decompress(path.read_bytes())
    kind = {4: "<i2", 8: "<i4", 16: "<f4"}[struct.unpack_from("<h", data, 70)[0]]
    start = int(struct.unpack_from("<f", data, 108)[0])
    stored = np.frombuffer(data, kind, offset=start).reshape(
        struct.unpack_from("<3h", data, 42)[::-1]
    )
    right, front, up = np.sign(np.frombuffer(data, "<f4", 12, 280)[[0, 5, 10]]).astype(int)
    np.testing.assert_array_equal(hounsfield(path), stored[::up, ::-front, ::-right])


def test_real_uncompressed_series_matches_its_bytes(volumes):
    tails = [(volumes / f"lungmask/{z}.dcm").read_bytes()[-2 * 512**2 :] for z in range(2)]
    expected = np.frombuffer(b"".join(tails), "<i2").reshape(2, 512, 512)
    np.testing.assert_array_equal(hounsfield(volumes / "lungmask"), expected)


def test_real_jpeg_2000_series(volumes):
    folder = volumes / "totalsegmentator/example_ct_dicom"
    values = hounsfield(folder)
    assert (len(values), values.min(), values.max()) == (20, -1024, 1839)
    assert values.mean() == pytest.approx(-624.13, abs=0.005)
    files = sorted(folder.iterdir(), reverse=True)  # z falls as the names rise
    for z in (0, 7, 19):
        data = files[z].read_bytes()
        stream = data[data.index(b"\xff\x4f\xff\x51") :]
        bits = (stream[42] & 0x7F) + 1  # Pillow widens the values to 16 bits
        stored = np.asarray(Image.open(io.BytesIO(stream))).astype(int) >> (16 - bits)
        np.testing.assert_array_equal(values[z], stored - 1024)


@pytest.mark.parametrize("name", ["lungmask", "totalsegmentator/example_ct_dicom"])
def test_a_real_series_as_ras_nifti_gives_the_same_slices(volumes, tmp_path, name):
    stored = hounsfield(volumes / name)[:, ::-1, ::-1]
    nifti = writers.write_nifti(tmp_path / "scan.nii", stored, np.eye(3))
    images = [load_input(path, Preprocessing(16)) for path in (nifti, volumes / name)]
    np.testing.assert_array_equal(*images)
