import contextlib
import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_advrobust.detection.data.datasets import open_for_evaluation, open_for_training
from keras_advrobust.errors import UserError
from tests.detection.data.writers import assert_holds, make_scenes, table_rows, write_images

SCENES = make_scenes(counts=[3, 0, 1])
HEADER = "filename,class,xmin,ymin,xmax,ymax\n"


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    write_images(folder / "images", SCENES)

    def write(text, name="labels.csv", encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return folder / name

    return write


@given(
    open_images=st.booleans(),
    delimiter=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    top=st.sampled_from(["", "\ufeff", "Boxes, March\n\n", "sep=;\n"]),
    order=st.permutations(range(7)),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    mark=st.sampled_from(".,"),
    folder=st.sampled_from(["", "images\\", "C:\\My data\\images\\"]),
)
def test_any_way_of_saving_gives_the_same_set(
    save, open_images, delimiter, newline, top, order, case, mark, folder
):
    header, *rows = table_rows(SCENES, open_images)
    table = [[*map(case, header), "Notes"]]
    for name, label, *corners in rows:
        numbers = [str(number).replace(".", mark) for number in corners]
        table += [[folder + name, f" {label} ", *numbers, ""], [""] * 7]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows([[row[column] for column in order] for row in table])
    assert_holds(open_for_evaluation(save(top + text.getvalue())), SCENES)


@given(st.text('a19 ,;"/\\.-e\n\0', max_size=30))
def test_any_rows_give_boxes_inside_the_image_or_a_user_error(save, rest):
    with contextlib.suppress(UserError):
        for image in open_for_evaluation(save(f"{HEADER}image 0.jpg,a,1,1,9,9{rest}")).images:
            assert np.all((image.boxes >= 0) & (image.boxes <= image.size * 2))


def test_open_images_groups_are_crowds_and_its_codes_get_their_names(save):
    save("/m/01,Ant\n/m/02,Bee\n", "class-descriptions-boxable.csv")
    header = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\n"
    dataset = open_for_evaluation(save(f"{header}image 0,/m/02,0,1,0,1,1\nimage 0,/m/01,0,1,0,1,0"))
    assert dataset.classes == {1: "Ant", 2: "Bee"}
    assert dataset.images[0].crowd.tolist() == [True, False]


def test_a_column_gives_the_splits_and_numbers_stay_the_class_ids(save):
    rows = "".join(
        f"{s},image {i}.jpg,0.0,1,1,9,9\n" for i, s in enumerate(["Valid", "test", "train"])
    )
    training, validation = open_for_training(save(f"split,{HEADER}{rows}"))
    assert [i.file_name for i in training.images + validation.images] == [
        "image 2.jpg",
        "image 0.jpg",
    ]
    assert training.classes == {0: "0"}


def test_classes_that_differ_in_case_stay_apart_and_are_reported(save):
    dataset = open_for_evaluation(save(f"{HEADER}image 0.jpg,K,1,1,9,9\nimage 0.jpg,k,1,1,9,9"))
    assert dataset.class_counts() == {"K": 1, "k": 1}
    assert "only in letter case" in dataset.problems[0].text


@pytest.mark.parametrize(("delimiter", "top"), [(",", ""), (";", "sep=;\n"), (",", "Boxes,,,,,\n")])
def test_retinanets_table_needs_no_header(delimiter, top, tmp_path):
    text = top + "".join(
        delimiter.join(map(str, [name, *corners, label])) + "\n"
        for name, label, *corners in table_rows(SCENES)[1:]
    )
    for split in "train", "valid":
        write_images(tmp_path / split, SCENES)
        (tmp_path / split / "_annotations.csv").write_text(text, "utf-8")
    for dataset in open_for_training(tmp_path):
        assert_holds(dataset, SCENES)


def test_makesenses_table_has_a_corner_and_a_size(save):
    header = "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\n"
    dataset = open_for_evaluation(save(f"{header}ant,1,2,10,20,image 0.jpg"))
    assert dataset.images[0].boxes.tolist() == [[2, 1, 22, 11]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image 0.jpg,a,1,1,9,9", "no header"),
        ("image 0.jpg,1,2,3,9,9", "no header"),  # the class could be first or last
        (HEADER, "lists no images"),
        (f"{HEADER}image 0.jpg,,1,1,9,9", "line 2: the class is missing"),
        (f"{HEADER}\nimage 0.jpg,a,1,#N/A,9,9", "line 3: '#N/A' is not a number"),
        (f'{HEADER}image 0.jpg,a,1,1,"1,234",9', "decimal comma or a thousands separator"),
        (f"{HEADER}image 0.jpg,a,1,5,1,9,9", "more cells than headings"),
        (f"{HEADER}image 0.jpg,é,1,1,9,9", "Save it as 'CSV UTF-8'"),
        (f"width,height,{HEADER}9,9,image 0.jpg,a,1,1,9,9", r"image 0\.jpg is .*, not 9×9"),
    ],
)
def test_mistakes_are_reported(save, text, message):
    with pytest.raises(UserError, match=message):
        open_for_evaluation(save(text, encoding="cp1252"))


@pytest.mark.parametrize("name", ["\uff41\uff4e\uff54", "ant\0", "\u200bant\u00a0"])
def test_a_class_that_looks_the_same_is_the_same(save, name):
    rows = f"image 0.jpg,ant,1,1,9,9\nimage 0.jpg,{name},1,1,\uff19\uff0e\uff15,9"
    assert open_for_evaluation(save(HEADER + rows)).class_counts() == {"ant": 2}
