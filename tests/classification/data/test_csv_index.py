import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_advrobust.classification.data.formats.csv_index import read_csv_index
from keras_advrobust.errors import UserError

ROWS = [["ill/Scan (1).png", "ill, very", "p1", "train"], ["well/é%2.png", "well", "p2", "val"]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index") / "Set"
    for name in [row[0] for row in ROWS] + ["ill/1.png", "well/1.png"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def read(folder, text, encoding="utf-8"):
    (folder / "index.csv").write_bytes(text.encode(encoding))
    return read_csv_index(folder / "index.csv")


@given(
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    top=st.sampled_from(["", "\ufeff", "CT scans, March\n\n", "sep=;\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    order=st.permutations(range(5)),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    slash=st.sampled_from("/\\"),
    pad=st.sampled_from(["", " "]),
)
def test_any_way_of_saving_gives_the_same_entries(
    folder, delimiter, newline, top, quoting, order, case, slash, pad
):
    table = [[case(name) for name in ("file path", "label", "patient_id", "split", "notes")]]
    for path, label, patient, split in ROWS:
        table += [[path.replace("/", slash), label, case(patient), case(split), "x"], [""] * 5]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([[pad + row[column] + pad for column in order] for row in table])
    entries, _ = read(folder, top + text.getvalue())
    assert [[each.path, each.label, each.patient, each.split] for each in entries] == [
        [folder / path, *rest] for path, *rest in ROWS
    ]


@given(st.text('ab1 ,;"/\\.\n\0', max_size=30))
def test_any_rows_give_entries_or_a_user_error(folder, rows):
    try:
        entries, _ = read(folder, f"path,label\n{rows}")
    except UserError:
        return
    assert all(entry.path.exists() and entry.label for entry in entries)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (",path,label\n0,ill\\Scan (1).png,1", "1"),
        ("path,infection\nSet/ill/Scan (1).png,CT-2", "CT-2"),
        ("filename,label\nScan (1).png,1.0", "1"),
        ("path,label\nD:\\data\\ILL\\scan (1).PNG,1e+00", "1"),
        ("path,label\nill/Scan (1).png,1.01e+02", "101"),
    ],
)
def test_the_authors_columns_and_paths_from_elsewhere(folder, text, label):
    (entry,), _ = read(folder, text)
    assert (entry.path, entry.label, entry.patient) == (folder / ROWS[0][0], label, None)


def test_repeated_rows_and_searched_paths_are_reported(folder):
    entries, problems = read(folder, "path,label\nill/1.png,a\n/old/ill/1.png,a")
    assert len(entries) == 1
    assert "matched by their endings" in str(problems[0])
    assert "1 repeated rows" in str(problems[1])


def test_studies_belong_to_their_patient(folder):
    entries, _ = read(folder, "path,label,patient,study\nill/1.png,a,x,1\nwell/1.png,a,y,1")
    assert entries[0].study != entries[1].study


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("path,label\n", "no rows"),
        ("path,label\nill/1.png,#DIV/0!", "line 2: the label is missing"),
        ("path,label\nill/1.png,ill, very", "line 2: there are more cells"),
        ("path,label,split\n\nill/1.png,a,fold1", "line 3: the split 'fold1'"),
        ("path,label\nwell/Scan (1).png,a", r"well/Scan \(1\).png \(line 2\).*`images`"),
        ("path,label\n1.png,a", "could be"),
        ("path,label\nill/1.png,a\nill/1.png,b", "both 'a' and 'b'"),
        ("path,label\nill/1.png,é", "Save it as 'CSV UTF-8'"),
    ],
)
def test_mistakes_are_reported(folder, text, message):
    with pytest.raises(UserError, match=message):
        read(folder, text, encoding="cp1252")
