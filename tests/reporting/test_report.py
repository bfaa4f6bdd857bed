"""The report, as a browser shows it."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from keras_advrobust.cli.tables import print_evaluation
from keras_advrobust.evaluation import Request, evaluate
from keras_advrobust.reporting.report import render_report
from tests.evaluation.toys import brightness_model, write_slices

pytestmark = pytest.mark.slow

CLASSES = "<script>alert(1)</script>", "$\\frac$ [red]肺"
MODELS = "<b>first", "\"'><script>second"
STEM = "<img src=x>"

# The report forbids scripts, so a page around it takes the measurements.
PROBE = """<iframe src="report.html" style="width:360px; border:0"></iframe>
<iframe src="report.html" style="width:1400px; border:0"></iframe>
<script>
const measure = ({document}) => ({
  text: document.body.innerText,
  injected: document.querySelectorAll("script, b, [src]:not([src^='data:']), [href]").length,
  images: [...document.images].map(image => image.naturalWidth),
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
});
onload = () => document.body.textContent = JSON.stringify(Array.from(frames, measure));
</script>"""


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    levels = [60, 110, 118, 126], [130, 134, 150, 200]
    index = write_slices(tmp_path_factory.mktemp("data"), levels, CLASSES, stem=STEM)
    thresholds = zip(MODELS, (160, 128.5), strict=True)
    models = {name: brightness_model(level, CLASSES) for name, level in thresholds}
    options = {"corruptions": ["contrast"], "severities": [1, 5], "attacks": ["pgd"]}
    return evaluate(models, Request(index, shifted=[index], budgets=[2], **options))


def test_the_terminal_has_the_same_metrics_and_names(evaluation, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    print_evaluation(evaluation)
    output = capsys.readouterr().out
    assert re.search(r"Clean accuracy +62.5 +100.0 +\+37.5", output)
    assert all(text in output for text in (*CLASSES, *MODELS, "partial sweep: 2 of the 75"))
    assert "mPC" not in output


def test_many_models_get_a_row_each(tmp_path, capsys, monkeypatch):
    index = write_slices(tmp_path, ([60, 110], [130, 200]))
    models = {f"threshold_at_{level}": brightness_model(level) for level in (160, 120, 30)}
    monkeypatch.setenv("COLUMNS", "100")
    print_evaluation(evaluate(models, Request(index, attacks=[])))
    output = capsys.readouterr().out
    assert re.search(r"threshold_at_120 +100.0 +100.0", output)
    assert re.search(r"threshold_at_30 minus threshold_at_160 +-25.0 +-25.0", output)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_chromium_shows_it_wide_and_narrow_with_names_as_text(evaluation, tmp_path):
    (tmp_path / "report.html").write_text(render_report(evaluation, "<script>"), encoding="utf-8")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    page = subprocess.run(
        [*command, (tmp_path / "probe.html").as_uri()], capture_output=True, check=True, timeout=300
    ).stdout.decode()
    narrow, wide = json.loads(html.unescape(re.search("<body>(.*)</body>", page, re.S)[1]))
    for view in narrow, wide:
        assert (view["injected"], view["overflow"]) == (0, 0)
        assert len(view["images"]) == 3 + 2 * 3 * 3 * 2  # charts; models, slices, conditions, maps
        assert all(view["images"])
        assert all(text in view["text"] for text in (*CLASSES, *MODELS, STEM, "A partial sweep"))
        assert re.search(r"Clean accuracy\s+62.5.*?100.0.*?\+37.5", view["text"], re.S)
