"""Runs the manual's examples and its tutorial, and checks its lists against the code.

`make docs` checks the links between its pages.
"""

import ast
import importlib.util
import inspect
import re
import shlex
from pathlib import Path

import pytest
from markdown.extensions.toc import slugify

from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.cli import config, main
from keras_advrobust.detection.data import layouts
from keras_advrobust.detection.data.synthetic import generate_shapes
from tests.classification.data import writers
from tests.detection.data.writers import make_scenes, write_voc

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks_of(page, language="python"):
    """Each is padded, so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def shapes():
    return generate_shapes("data/shapes", train=16, others=2)


def phantoms():
    return generate_phantoms("data/phantoms", patients=24)


def train(name, data, *params):
    flags = [f"--gin_params={param}" for param in ("train.evaluations=1", *params)]
    if not Path("runs", name).exists():
        assert main(["train", f"--gin_file={name}.gin", f"--data={data}", *flags]) == 0


def mosmed():
    for number in range(10):
        path = Path(f"COVID19_1110/studies/CT-{number % 2}/study_{number:04}.nii.gz")
        writers.write_nifti(path, writers.scan(number, (10, 32, 32)))


# What an example may refer to, and how a small stand-in is made.
STAND_INS = {
    r"data/shapes": shapes,
    r"data/phantoms": phantoms,
    r"runs/demo\b": lambda: train(
        "demo", shapes(), "STEPS=2", "IMAGE_SIZE=64", "DetAdvProp.attack=None"
    ),
    r"runs/demo_cap": lambda: train("demo_cap", phantoms(), "STEPS=6", "DeiT.depth=1"),
    r"COVID19_1110": mosmed,
}
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if blocks_of(page) and page != TUTORIAL
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("manual")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, folder, monkeypatch):
    """A page's blocks run in order, and share their names."""
    monkeypatch.chdir(folder)
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        if "import keras_cv" in block and not importlib.util.find_spec("keras_cv"):
            continue  # `.ci/keras-cv` runs it
        for pattern, make in STAND_INS.items():
            if re.search(pattern, block):
                make()
        exec(compile(block, page, "exec"), names)


def test_the_example_of_a_label_format_reads_its_boxes(tmp_path, monkeypatch):
    example = {}
    exec(blocks_of(ROOT / "docs/extending.md")[1], example)
    label_format = layouts.LabelFormat(
        example["NAME"], (".json",), example["matches"], example["find_splits"]
    )
    monkeypatch.setattr(layouts, "FORMATS", (label_format, *layouts.FORMATS))
    writers.write_image(tmp_path / "train/a.png", writers.texture(0))
    labels = '[{"picture": "a.png", "objects": [{"name": "cat", "box": [1, 2, 7, 9]}]}]'
    (tmp_path / "train/labels.json").write_text(labels)
    dataset = layouts.find_layout(tmp_path).read("train")
    assert dataset.classes == {1: "cat"}
    assert dataset.images[0].boxes.tolist() == [[1, 2, 7, 9]]


# These need the network, keep running, or act on the shell.
SKIPPED_COMMANDS = "make install", "source ", "git clone ", "tensorboard ", "docker run "
# Appended to the tutorial's `train` command, so that it is quick and downloads nothing.
QUICK_TRAINING = [
    *("STEPS=2", "IMAGE_SIZE=64", "train.evaluations=1"),
    *("EfficientDet.variant='tiny'", "BACKBONE_WEIGHTS=None"),
]


def write_bccd_stand_in(folder):
    names = [f"BloodImage_{number:05}" for number in range(44, 56)]
    scenes = zip(names, make_scenes(counts=[3] * len(names)), strict=True)
    write_voc(folder, [(f"{name}.jpg", *scene[1:]) for name, scene in scenes])
    lists = folder / "ImageSets/Main"
    lists.mkdir(parents=True)
    for split, members in {"train": names[:8], "test": names[8:10], "val": names[10:]}.items():
        (lists / f"{split}.txt").write_text("\n".join(members))


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bccd_stand_in(Path("data/BCCD_Dataset/BCCD"))
    script = "".join(blocks_of(TUTORIAL, "sh")).replace("\\\n", "")
    for line in script.splitlines():
        if line and not line.startswith(SKIPPED_COMMANDS):
            program, *arguments = shlex.split(line)
            assert program == "keras-advrobust", line
            if arguments[0] == "train":
                arguments += [f"--gin_params={param}" for param in QUICK_TRAINING]
            assert main(arguments) == 0, line

    (block,) = blocks_of(TUTORIAL)
    names = {}
    exec(compile(block, TUTORIAL, "exec"), names)
    assert names["row"]["error"] == b""

    paths = re.findall(r"\b(?:data|out|runs)/[\w./]*\w", TUTORIAL.read_text(encoding="utf-8"))
    assert "out/evaluation/report.html" in paths
    assert [path for path in paths if not Path(path).exists()] == []


def test_the_readme_links_to_files_and_headings_that_exist():
    readme = ROOT / "README.md"
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", readme.read_text(encoding="utf-8"))
    assert links
    for name, anchor in links:
        target = ROOT / name if name else readme
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [slugify(heading, "-") for heading in headings], name


def table_rows(page):
    """The entries of each row of the page's tables."""
    lines = re.findall(r"(?m)^\| (.*) \|$", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    return [[entry.strip() for entry in line.split("|")] for line in lines]


def test_troubleshooting_quotes_messages_that_exist():
    strings = [
        node.value
        for path in ROOT.glob("keras_advrobust/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    symptoms = " ".join(row[0] for row in table_rows("troubleshooting.md"))
    parts = [part for quote in re.findall(r'"(.*?)"', symptoms) for part in quote.split("…")]
    assert parts
    assert [part for part in parts if not any(part in string for string in strings)] == []


def settings_table(first_column):
    """Maps the name in each matching row of the reference to the names in the row's last column."""
    return {
        match[1]: set(re.findall(r"`([\w.]+)`", row[-1]))
        for row in table_rows("reference/settings.md")
        if (match := re.match(first_column, row[0]))
    }


def test_the_reference_lists_every_macro_with_what_it_sets():
    macros = {}
    for path in config.SHIPPED.rglob("*.gin"):
        for setting, macro in re.findall(r"(?m)^(\S+) = .*%(\w+)", path.read_text("utf-8")):
            macros.setdefault(macro, set()).add(setting)
    assert settings_table(r"`([A-Z_]+)`") == macros


def test_the_reference_lists_every_configurable_with_what_gin_cannot_set():
    expected = {"experiment": set()}
    for name, item in config._UNWRAPPED.items():
        arguments = set(
            inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
        )
        expected[name] = arguments - {"self", "kwargs", *config._parameters(item)}
    assert settings_table(r"\[`(\w+)`\]") == expected


@pytest.mark.parametrize("name", config.CONFIGURABLES)
def test_every_gin_setting_has_a_description(name):
    item = config._UNWRAPPED[name]
    described = re.findall(r"(?m)^    (\w+): ", inspect.getdoc(item))
    assert set(config._parameters(item)) <= set(described)
