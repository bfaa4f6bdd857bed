"""A label says what was run, and on how much."""

import re

import pytest

from keras_advrobust.classification.evaluator import ClassificationEvaluator
from keras_advrobust.cli.tables import print_evaluation
from keras_advrobust.detection import Detector
from keras_advrobust.evaluation import Evaluation, Request, evaluate
from keras_advrobust.evaluation.plan import make_plan
from keras_advrobust.reporting import tables
from keras_advrobust.reporting.report import render_report
from tests.evaluation.toys import SIZE, Patches, brightness_model, write_slices

LEVELS = [60, 100, 110], [130, 150, 200]


@pytest.fixture(autouse=True)
def _no_gallery(monkeypatch):
    monkeypatch.setattr(Evaluation, "draw_gallery", lambda self: {"a": {"clean": []}})


def labels(model, attacks, **options):
    plan = make_plan(Request("unused", attacks=attacks, epsilon=8, **options), {"a": model})
    return [str(condition).removesuffix(" 8/255") for condition in plan.attacked]


def with_patients(index, patients):
    header, *rows = index.read_text().splitlines()
    rows = [f"{row.rpartition(',')[0]},{name}" for row, name in zip(rows, patients, strict=True)]
    index.write_text("\n".join([header, *rows]))
    return index


def test_only_what_differs_from_an_attack_s_standard_is_named():
    model, attacks = brightness_model(), ["fgsm", "pgd", "apgd_t", "square", "autoattack"]
    assert labels(model, attacks, attack_steps=100, queries=5000) == [
        *("FGSM", "PGD (100 steps)", "APGD-t", "SQUARE", "AutoAttack")
    ]
    assert labels(model, attacks, attack_steps=10, queries=1) == [
        *("FGSM", "PGD", "APGD-t (10 steps)", "SQUARE (1 query)"),
        "Non-standard AutoAttack (10 steps, 1 query)",
    ]
    detector = Detector(Patches(1), {0: "a"}, SIZE)
    assert labels(detector, ["fgsm_box", "pgd_box"], attack_steps=3) == [
        *("FGSM-box", "PGD-box (3 steps)")
    ]


def test_tables_report_and_metrics_name_a_weakened_attack(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ClassificationEvaluator, "check_masking", lambda *_: {})
    options = {"attacks": ["pgd"], "attack_steps": 2, "corruptions": "fog", "severities": [1]}
    request = Request(write_slices(tmp_path, LEVELS), budgets=[4], **options)
    evaluation = evaluate({"a": brightness_model()}, request)
    metrics = evaluation.as_metrics()
    for attacked in metrics["attacks"]["pgd"], metrics["corruptions"]["attacked"]:
        assert attacked["notes"]["label"] == "PGD (2 steps)"
    assert metrics["attacks"]["pgd"]["notes"]["settings"]["steps"] == 2
    monkeypatch.setenv("COLUMNS", "300")
    print_evaluation(evaluation)
    text = capsys.readouterr().out
    assert "1 conditions, under PGD (2 steps) 8/255" in text
    assert set(re.findall(r"PGD.{10}", text)) == {"PGD (2 steps)"}
    page = render_report(evaluation, "slices")
    assert "<li>PGD (2 steps): " in page
    assert set(re.findall(r"PGD.{10}", re.sub(r'"data:.*?"', "", page))) == {"PGD (2 steps)"}


def test_each_set_s_table_by_study_has_its_own_count(tmp_path):
    main = with_patients(write_slices(tmp_path / "main", LEVELS), "aabccd")
    shifted = [
        write_slices(tmp_path / "loose", LEVELS),
        with_patients(write_slices(tmp_path / "mixed", LEVELS), "aabbcc"),
    ]
    evaluation = evaluate({"a": brightness_model()}, Request(main, attacks=(), shifted=shifted))
    _, *by_study = tables.all_metrics(evaluation)
    assert [(table.title, table.header) for table in by_study] == [
        ("a, by study: 4 studies", ["%", "Clean"]),
        (
            "a on mixed/index.csv, by study: 3 studies, scored as 4, once for each label",
            ["%", "Clean"],
        ),
    ]


def test_the_report_opens_with_every_model_s_problems_as_text(tmp_path):
    index = write_slices(tmp_path / "data", LEVELS)
    models = {name: brightness_model() for name in "ab"}
    evaluation = evaluate(models, Request(index, attacks=(), shifted=[index]))
    metrics = evaluation.models
    for name, problems in ("a", ["<b>leak"]), ("b", ["<b>leak", "seen"]):
        metrics[name]["problems"] = problems
        metrics[name]["shifted"]["data/index.csv"]["problems"] = ["damaged"]
    header = render_report(evaluation, "slices").partition("</header>")[0]
    assert re.findall("<li>(.*?)</li>", header) == [
        *("&lt;b&gt;leak", "data/index.csv: damaged", "b: seen")
    ]
