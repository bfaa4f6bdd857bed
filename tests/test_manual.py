"""Runs the manual's Python examples. A page's blocks run in order, and share their names."""

import importlib.util
import re
from pathlib import Path

import pytest

from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.cli import main
from keras_advrobust.detection.data.synthetic import generate_shapes
from tests.classification.data import writers

ROOT = Path(__file__).parents[1]


def blocks_of(page):
    """Each is padded, so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def shapes():
    return generate_shapes("data/shapes", train=16, others=2)


def phantoms():
    return generate_phantoms("data/phantoms", patients=24)


def train(config, data, *params):
    flags = [f"--gin_params={param}" for param in ("train.evaluations=1", *params)]
    if not Path("runs", config).exists():
        assert main(["train", f"--gin_file={config}.gin", f"--data={data}", *flags]) == 0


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
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(page)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("manual")


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        if "import keras_cv" in block and not importlib.util.find_spec("keras_cv"):
            continue  # `.ci/keras-cv` runs it
        for pattern, make in STAND_INS.items():
            if re.search(pattern, block):
                make()
        exec(compile(block, page, "exec"), names)
