"""Only axial CT is used of all that a study holds, and the rest is named."""

import numpy as np
import pytest

from keras_advrobust.classification.data.datasets import load_evaluation_data, load_training_data
from keras_advrobust.classification.data.formats.volumes import read_volume
from keras_advrobust.classification.data.inputs import find_inputs
from keras_advrobust.classification.data.inspection import inspect_dataset
from keras_advrobust.classification.data.preprocessing import Preprocessing
from keras_advrobust.errors import UserError
from tests.classification.data import writers
from tests.classification.data.writers import CAPTURE, CORONAL, SAGITTAL

SCAN = writers.scan(shape=(5, 12, 12))
SMALL = Preprocessing(8)


def images(count, **tags):
    def write(folder, **ids):
        values = writers.scan(1, (count, 12, 12))
        writers.write_series(folder, values, "other", series=9, **ids | tags)

    return write


def report(name, *tags):
    return lambda folder, **_: writers.write_report(folder / name, *tags)


NEVER_USED = {
    "scout": images(1, image_type="ORIGINAL/PRIMARY/LOCALIZER", axes=CORONAL),
    "scouts that claim to be axial": images(2, image_type="ORIGINAL/PRIMARY/LOCALIZER"),
    "scouts with no type": images(2, axes=SAGITTAL),
    "screenshot": images(1, kind=CAPTURE, image_type="DERIVED/SECONDARY/SCREEN SAVE"),
    "capture": images(6, kind=CAPTURE, image_type="DERIVED/SECONDARY", axes=None),
    "capture of a reformat": images(6, kind=CAPTURE, image_type="DERIVED/SECONDARY", axes=CORONAL),
    "capture in 8 bits": images(1, kind=CAPTURE, bits=8),
    "colour": images(1, photometric="RGB", bits=8),
    "coronal": images(8, image_type="DERIVED/SECONDARY/REFORMATTED", axes=CORONAL),
    "sagittal": images(8, image_type="DERIVED/PRIMARY/AXIAL/CT_SOM5 MPR", axes=SAGITTAL),
    "MIP": images(8, image_type="DERIVED/PRIMARY/AXIAL/CT_SOM5 MIP"),
    "PET": images(8, kind="1.2.840.10008.5.1.4.1.1.128", modality="PT"),
    "dose report": report("other.dcm"),
    "raw data": report("other", "1.2.840.10008.5.1.4.1.1.66", "CT"),
    "index": report("other", "1.2.840.10008.1.3.10", ""),
}
FALLBACKS = {
    "converted": images(8, kind=CAPTURE, modality="OT"),
    "coronal scan": images(8, image_type="ORIGINAL/PRIMARY/AXIAL", axes=CORONAL),
    "MIP by description": images(8, description="Lung_MIP 10mm"),
}
OTHERS = NEVER_USED | FALLBACKS


@pytest.mark.parametrize("place", ["axial", "more"])
@pytest.mark.parametrize("kind", OTHERS)
def test_the_axial_series_is_used_and_the_other_named(tmp_path, kind, place):
    axial = writers.write_series(tmp_path / "axial", SCAN, study="1.5")
    OTHERS[kind](tmp_path / place, study="1.5")
    (inputs, problems), volume = find_inputs(tmp_path), read_volume(axial)
    assert inputs == [axial]
    np.testing.assert_array_equal(volume.hounsfield, SCAN)
    (remark,) = map(str, [*problems, *volume.problems])
    assert "other" in remark.replace(str(tmp_path), "").replace("another", "")
    assert "unreadable" not in remark


@pytest.mark.parametrize("kind", NEVER_USED)
def test_given_alone_it_is_refused_as_what_it_is(tmp_path, kind):
    NEVER_USED[kind](tmp_path)
    with pytest.raises(UserError, match=r"holds no axial CT slices.*each being"):
        find_inputs(tmp_path)
    with pytest.raises(UserError, match="not axial CT"):
        read_volume(next(tmp_path.iterdir()))


@pytest.mark.parametrize("kind", FALLBACKS)
def test_a_study_with_nothing_better_uses_it(tmp_path, kind):
    writers.write_series(tmp_path / "a", SCAN, study="1.5")
    FALLBACKS[kind](tmp_path / "b", study="1.6")
    assert find_inputs(tmp_path)[0] == [tmp_path / "a", tmp_path / "b"]
    expected = writers.scan(1, (8, 12, 12))
    if kind == "coronal scan":
        expected = expected.transpose(1, 0, 2)[::-1]
    np.testing.assert_array_equal(read_volume(tmp_path / "b").hounsfield, expected)


@pytest.mark.parametrize(
    "tags",
    [
        {"image_type": "DERIVED/SECONDARY/AXIAL"},
        {"image_type": "ORIGINAL/PRIMARY/VOLUME/NONE", "modality": ""},
        {"axes": (1, 0, 0, 0, 0.866025, -0.5)},
    ],
)
def test_axial_slices_are_kept_however_they_were_made(tmp_path, tags):
    plain = writers.write_series(tmp_path / "a", SCAN)
    other = writers.write_series(tmp_path / "b", SCAN, series=2, **tags)
    assert find_inputs(tmp_path)[0] == [plain, other]
    np.testing.assert_array_equal(read_volume(other).hounsfield, SCAN)


def test_loose_files_of_several_studies(tmp_path):
    expected = [writers.write_dicom(tmp_path / f"{n}.dcm", SCAN[n], study=f"1.{n}") for n in (0, 1)]
    expected.append(writers.write_multi_frame(tmp_path / "2.dcm", SCAN, range(5), study="1.2"))
    FALLBACKS["coronal scan"](tmp_path, study="1.3")
    writers.write_report(tmp_path / "DICOMDIR", "1.2.840.10008.1.3.10", "")
    inputs, problems = find_inputs(tmp_path)
    assert inputs == expected
    assert "other0" in str(problems[0])
    assert "DICOMDIR" in str(problems[1])


@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_a_slice_cut_off_anywhere_is_not_taken_for_a_report(tmp_path):
    path = writers.write_dicom(tmp_path / "a.dcm", SCAN[0], image_type="ORIGINAL/PRIMARY/AXIAL")
    content = path.read_bytes()
    for length in range(len(content) - SCAN[0].nbytes):
        path.write_bytes(content[:length])
        assert find_inputs(tmp_path)[0] == [path]


@pytest.mark.parametrize("count", [1, 2])
def test_scouts_converted_to_nifti(tmp_path, count):
    scan = writers.write_nifti(tmp_path / "scan.nii.gz", SCAN)
    writers.write_nifti(tmp_path / "scout.nii.gz", SCAN[:count], writers.LPS_AXES[:, [0, 2, 1]])
    inputs, problems = find_inputs(tmp_path)
    assert inputs == [scan]
    assert "scout.nii.gz" in str(problems[0])


@pytest.mark.parametrize("listed", [None, "*/*/*", "*/*/*/*"])
def test_whole_studies_are_checked_trained_on_and_evaluated(tmp_path, listed):
    for number in range(6):
        folder, ids = tmp_path / "ab"[number % 2] / f"p{number}", {"patient": f"p{number}"}
        writers.write_series(folder / "axial", writers.scan(number, (5, 12, 12)), **ids)
        for kind, write in OTHERS.items():
            write(folder / kind, **ids)
    data = tmp_path
    if listed:
        paths = [path.relative_to(data) for path in data.glob(listed)]
        rows = [f"{path},{path.parts[0]}" for path in paths]
        data = tmp_path / "index.csv"
        data.write_text("\n".join(["path,label", *rows]))
    each = 5 if listed == "*/*/*/*" else 3  # of a series, the middle is used
    inspection = inspect_dataset(data)
    found = inspection.summary()
    assert (found["images"], found["studies"], found["unreadable"]) == (6 * each, 6, 0)
    training = load_training_data(data, SMALL)
    assert len(training.train) + len(training.val) + len(training.test) == 6 * each
    slices, problems = load_evaluation_data(data, SMALL, "ab", split="all")
    assert len(slices) == 6 * each
    for remarks in inspection.problems, training.problems, problems:
        assert any("a scout" in str(remark) for remark in remarks)
