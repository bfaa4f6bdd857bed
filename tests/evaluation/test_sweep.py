"""The sweep, its cache and its bootstrap, on classifiers whose predictions can be worked out."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy import stats

from keras_advrobust import corruptions
from keras_advrobust.classification import Preprocessing
from keras_advrobust.classification.evaluator import ClassificationEvaluator
from keras_advrobust.errors import UserError
from keras_advrobust.evaluation import Request, evaluate, short_names
from keras_advrobust.interfaces import Condition, EvalData
from keras_advrobust.io.input_keys import keys_of_path
from tests.evaluation.toys import brightness_model, write_slices

LEVELS = [60, 110, 118, 123, 126], [130, 134, 139, 150, 200]


@pytest.fixture
def index(tmp_path):
    return write_slices(tmp_path / "data", LEVELS)


@pytest.fixture(autouse=True)
def _no_masking_checks(monkeypatch):
    monkeypatch.setattr(ClassificationEvaluator, "check_masking", lambda *_: {})


@pytest.fixture
def scored(monkeypatch):
    """The conditions that get scored. One that is `scored.stop_at` is interrupted."""

    class Conditions(list):
        stop_at = None

    conditions, score = Conditions(), ClassificationEvaluator.score

    def spy(evaluator, condition, progress):
        if condition == conditions.stop_at:
            raise KeyboardInterrupt
        conditions.append(condition)
        return score(evaluator, condition, progress)

    monkeypatch.setattr(ClassificationEvaluator, "score", spy)
    return conditions


@pytest.mark.slow
def test_a_full_sweep_equals_a_plain_loop(index):
    paths = [index.parent / f"slice{number}.png" for number in range(1, 11)]
    is_light = np.arange(10) >= 5

    def margins(condition):
        images = [
            corruptions.corrupt(
                np.asarray(Image.open(path).convert("RGB")),
                condition.corruption,
                condition.severity,
                condition.seed(f"{keys_of_path(path).named}:0"),
            )
            for path in paths
        ]
        return (np.mean(images, (1, 2, 3)) - 128.501) * np.where(is_light, 1, -1)

    grid = np.array([[margins(Condition(n, s)) for s in range(1, 6)] for n in corruptions.NAMES])
    metrics = brightness_model(128.501).evaluate(
        index, corruptions="all", attacks=["pgd"], budgets=()
    )
    summary = metrics["corruptions"]
    assert (summary["partial"], summary["P"]) == (False, 1)
    assert summary["mPC"] == summary["rPC"] == pytest.approx(np.mean(grid > 0))
    assert summary["CCE"] == pytest.approx(np.mean(grid < 0))
    assert list(summary["by_corruption"].values()) == pytest.approx(np.mean(grid > 0, (1, 2)))
    assert list(summary["by_severity"].values()) == pytest.approx(np.mean(grid > 0, (0, 2)))
    # PGD moves the mean by 8 levels, or by less where pixels are already black or white.
    assert np.mean(grid < 4) <= summary["ACE"] <= np.mean(grid < 8) + 1e-9
    assert summary["ACE"] > summary["CCE"]
    json.dumps(metrics, allow_nan=False)


@pytest.mark.parametrize(
    "options", [{"corruptions": ["fog"]}, {"corruptions": "all", "severities": [2]}]
)
def test_a_partial_sweep_has_none_of_the_published_names(index, options):
    metrics = brightness_model().evaluate(index, attacks=(), **options)
    assert metrics["corruptions"]["partial"]
    assert not any(name in json.dumps(metrics) for name in ("mPC", "rPC", "CCE", "ACE"))


def test_the_validation_corruptions_stay_out_of_the_published_means(index):
    model = brightness_model()
    standard, both, alone = (
        model.evaluate(index, attacks=(), corruptions=names)["corruptions"]
        for names in ("all", ["all", "spatter"], "validation")
    )
    assert list(alone["cells"]) == ["speckle_noise", "gaussian_blur", "spatter", "saturate"]
    assert alone["partial"]
    assert not set(alone["cells"]) & set(standard["cells"])
    assert both["mPC"] == standard["mPC"] != both["mean"]


def test_budgets_and_shifted_sets(index, tmp_path):
    shifted = write_slices(tmp_path / "brighter", ([100, 125, 140, 150], [180]))
    metrics = brightness_model().evaluate(index, attacks=["fgsm", "pgd"], shifted=[shifted])
    curve = {key: point["accuracy"] for key, point in metrics["budgets"]["pgd"].items()}
    assert curve == {"2": 0.9, "4": 0.8, "8": 0.6, "16": 0.4}
    assert list(metrics["budgets"]["fgsm"]) == ["8"]
    other = metrics["shifted"]["brighter/index.csv"]
    assert (other["clean"]["accuracy"], other["attacks"]["pgd"]["accuracy"]) == (0.6, 0.4)


def test_a_volume_is_corrupted_at_its_own_size_after_the_window(tmp_path):
    hounsfield = np.random.default_rng(0).integers(-1400, 200, (5, 40, 40)).astype(np.int16)
    (tmp_path / "dark").mkdir()
    sitk.WriteImage(sitk.GetImageFromArray(hounsfield), tmp_path / "dark/a.nii.gz")
    (tmp_path / "index.csv").write_text("path,label\ndark/a.nii.gz,dark")
    evaluator = brightness_model().make_evaluator(EvalData(tmp_path / "index.csv")).subset([0, 2])
    condition = Condition("gaussian_noise", 5)
    images, _ = next(evaluator.batches(condition))
    for image, number, key in zip(images, (1, 3), evaluator.keys, strict=True):
        grey = np.round(255 * np.clip((hounsfield[number] + 600) / 1500 + 0.5, 0, 1))
        pixels = np.dstack([grey] * 3).astype(np.uint8)
        noisy = corruptions.corrupt(pixels, "gaussian_noise", 5, condition.seed(key))
        np.testing.assert_allclose(image, Preprocessing(8).from_pixels(noisy), atol=1 / 255)


def test_an_interrupted_sweep_resumes_at_its_condition(index, scored, tmp_path):
    models, request = {"a": brightness_model()}, Request(index, corruptions=["fog"], attacks=())
    uninterrupted = evaluate(models, request).as_metrics()
    scored.stop_at = Condition("fog", 4)
    with pytest.raises(KeyboardInterrupt):
        evaluate(models, request, tmp_path / "cells")
    scored.stop_at = None
    scored.clear()
    resumed = evaluate({"a": brightness_model()}, request, tmp_path / "cells").as_metrics()
    assert scored == [Condition("fog", 4), Condition("fog", 5)]
    assert resumed == uninterrupted


@pytest.mark.parametrize("change", ["weights", "label", "pixel", "window", "max_images", "steps"])
def test_cached_results_are_not_reused_after_a_change(index, scored, tmp_path, change):
    big = index.parent / "big.bmp"
    pixels = np.full((200, 200), 50, np.uint8)
    Image.fromarray(pixels).save(big)
    index.write_text(index.read_text() + "\nbig.bmp,dark,big")
    model, options = brightness_model(), {"attacks": ["mim" if change == "steps" else "fgsm"]}
    evaluate({"a": model}, Request(index, **options), tmp_path / "cells")
    if change == "weights":
        model = brightness_model(129)
    elif change == "label":
        index.write_text(index.read_text().replace("big.bmp,dark", "big.bmp,light"))
    elif change == "pixel":
        key, pixels[-1, 0] = keys_of_path(big).named, 51  # a BMP starts with its last row
        Image.fromarray(pixels).save(big)
        assert keys_of_path(big).named == key
    else:
        options |= {
            "window": {"window": "mediastinal"},
            "max_images": {"max_images": 5},
            "steps": {"attack_steps": 3},
        }[change]
    scored.clear()
    evaluate({"a": model}, Request(index, **options), tmp_path / "cells")
    assert len(scored) == (1 if change == "steps" else 2)


def test_differences_are_paired_and_agree_with_scipy(tmp_path):
    levels = np.random.default_rng(1).integers(100, 160, (2, 100)) + np.array([[-12], [12]])
    index = write_slices(tmp_path / "data", levels)
    thresholds = {"a": 128.5, "same": 128.5, "b": 140.5}
    models = {name: brightness_model(level) for name, level in thresholds.items()}
    metrics = evaluate(models, Request(index, attacks=())).as_metrics()
    same, other = (metrics["differences"][name]["clean"]["accuracy"] for name in ("same", "b"))
    assert same == {"value": 0, "interval": [0, 0]}
    a, b = (((levels > level) == [[False], [True]]).ravel() * 1.0 for level in (128.5, 140.5))
    expected = stats.bootstrap((b - a,), np.mean, method="percentile", random_state=0)
    assert other["value"] == pytest.approx(np.mean(b - a))
    assert other["interval"] == pytest.approx(list(expected.confidence_interval), abs=0.011)


def test_copies_of_a_patients_slice_do_not_narrow_the_interval(index):
    def interval():
        models = {"a": brightness_model(), "b": brightness_model(145)}
        return evaluate(models, Request(index, attacks=())).differences["b"]["clean"]["accuracy"]

    before, (header, *rows) = interval(), index.read_text().splitlines()
    for row in rows:
        name = row.split(",")[0]
        (index.parent / f"copy_{name}").write_bytes((index.parent / name).read_bytes())
    index.write_text("\n".join([header, *rows, *(f"copy_{row}" for row in rows)]))
    assert before["interval"][0] < before["value"] < before["interval"][1]
    assert interval()["interval"] == pytest.approx(before["interval"])


def test_compared_models_get_the_images_that_neither_trained_on(index):
    index.write_text(index.read_text().replace("patient", "split,patient", 1))
    index.write_text(index.read_text().replace("dark,", "dark,test,").replace("ght,", "ght,test,"))
    seen = [{keys_of_path(index.parent / f"slice{number}.png").named} for number in (1, 2)]
    models = {
        name: brightness_model(trained_on=keys) for name, keys in zip("ab", seen, strict=True)
    }
    for metrics in evaluate(models, Request(index, attacks=())).models.values():
        assert metrics["images"] == 8
        assert "Leaving out 2 of the 10" in metrics["problems"][0]


@pytest.mark.parametrize(
    ("rival", "options", "message"),
    [
        ({"epsilon": 4}, {}, "Choose one with `epsilon`"),
        ({"classes": ("dark", "light", "grey")}, {}, "knows grey"),
        ({}, {"corruptions": ["fogg"]}, "Did you mean fog"),
        ({}, {"corruptions": "all", "severities": [6]}, "no severity 6"),
        ({}, {"severities": [1]}, "needs a corruption"),
        ({}, {"attacks": ["pgd_box"]}, "no attack 'pgd_box'"),
        ({}, {"attacks": "none", "budgets": [1]}, "needs an attack"),
        ({}, {"budgets": [-1]}, "from 0 to 255"),
    ],
)
def test_mistakes_are_refused_before_any_scoring(index, scored, rival, options, message):
    with pytest.raises(UserError, match=message):
        evaluate(
            {"a": brightness_model(), "b": brightness_model(**rival)}, Request(index, **options)
        )
    assert not scored


def test_names_are_the_shortest_that_are_unique():
    assert short_names(["/r/x/run", "/r/y/run/", "/r/z"]) == ["x/run", "y/run", "z"]
    with pytest.raises(UserError, match="twice"):
        short_names(["/r/a", "/r/b/../a"])
