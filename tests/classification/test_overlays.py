"""The overlays, from the config to the stages and the run folder."""

import gin
import numpy as np
import pytest
import safetensors.numpy

import keras_advrobust
from keras_advrobust.classification import ClassificationTask, Curriculum, DeiT
from keras_advrobust.classification.data.synthetic import generate_phantoms
from keras_advrobust.cli import config, main
from keras_advrobust.errors import UserError
from keras_advrobust.training.trainer import Trainer

AUGMENTATIONS = "Mixup", "AutoAugment", "CutOut", "CutMix", "FACT", "APRS"
OVERLAYS = {
    "plain": ("clean", None),
    "fast_at": ("FAST", None),
    **{
        x.lower(): (x, None)
        for x in ["AT", "TRADES", "AVmixup", "HAT", "FAT", "AWP", "MMA", "SCORE"]
    },
    **{f"trades_{name.lower()}": ("TRADES", name) for name in AUGMENTATIONS},
}


@pytest.mark.parametrize("name", sorted(p.stem for p in config.SHIPPED.glob("baselines/*.gin")))
def test_an_overlay_makes_its_method_the_last_stage_with_the_config_s_attack(name):
    title, augmentation = OVERLAYS[name]
    config.parse(["sars_small_cap.gin", f"baselines/{name}.gin"], [])
    settings = gin.get_bindings("ClassificationTask")
    stages = settings["curriculum"].stages(DeiT(2, 16, width=6, depth=1), 4, 0, 10)
    warm_up = [] if name == "plain" else ["clean", "one-step adversarial"]
    assert [stage.name for stage in stages] == [*warm_up, title]
    assert type(settings.get("augmentation")).__name__ == (augmentation or "NoneType")
    method = stages[-1].make_model(100)
    if name not in ("plain", "fast_at"):
        assert (method.epsilon, method.attack_steps, method.step_size) == (4, 5, 3)


def test_a_wrong_step_size_is_reported_under_the_name_that_has_a_macro():
    with pytest.raises(UserError, match="`attack_step_size` must be"):
        Curriculum(attack_step_size=0)


def test_hat_without_a_clean_stage_asks_for_a_helper():
    config.parse(["demo_cap.gin", "baselines/hat.gin"], ["Curriculum.clean_share=0"])
    with pytest.raises(UserError, match="helper_from"):
        gin.get_configurable("Curriculum")().stages(DeiT(2, 16, width=6, depth=1), 4, 0, 10)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    data = generate_phantoms(str(tmp_path_factory.mktemp("data") / "ct"), patients=12)

    def run(folder, overlay, *params):
        params = (
            *("STEPS=8", "BATCH_SIZE=32", "IMAGE_SIZE=32", "ATTACK_STEPS=2", "train.evaluations=4"),
            *("DeiT.depth=1", "DeiT.width=6", "Curriculum.fast_share=0", *params),
        )
        flags = ["--gin_file=demo_cap", f"--gin_file=baselines/{overlay}", f"--data={data}"]
        return main(
            ["train", f"--model_dir={folder}", *flags, *(f"--gin_params={p}" for p in params)]
        )

    return run


@pytest.mark.slow
@pytest.mark.parametrize("overlay", ["hat", "mma"])
def test_a_method_s_own_state_survives_an_interruption(train, overlay, tmp_path, monkeypatch):
    monkeypatch.setattr(ClassificationTask, "validate", lambda _: {"mean_balanced_accuracy": 0.5})
    monkeypatch.setattr(ClassificationTask, "write_summaries", lambda *_: None)
    params = ("ClassificationTask.augmentation=@Mixup()",)
    assert train(tmp_path / "whole", overlay, *params) == 0
    save = Trainer.save_checkpoint

    def save_and_stop(self):
        save(self)
        if self._state.step == 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "save_checkpoint", save_and_stop)
        assert train(tmp_path / "parts", overlay, *params) == 130
    assert train(tmp_path / "parts", overlay, *params) == 0

    def results(run):
        own = safetensors.numpy.load_file(run / "auxiliary.safetensors").values()
        assert any(value.any() for value in own)
        return keras_advrobust.load(run).network.get_weights(), sorted(v.tobytes() for v in own)

    np.testing.assert_equal(results(tmp_path / "parts"), results(tmp_path / "whole"))


def test_hat_s_helper_is_the_result_of_the_clean_stage():
    config.parse(["demo_cap.gin", "baselines/hat.gin"], [])
    network = DeiT(2, 16, width=6, depth=1)
    stages = gin.get_configurable("Curriculum")().stages(network, 4, 0, 10)
    results = [network.get_weights()]
    for method in (stage.make_model(1) for stage in stages):
        method.compile("sgd")
        method.train_step((np.random.rand(2, 16, 16, 3), np.arange(2)))
        results.append(network.get_weights())
    np.testing.assert_equal(method.helper.get_weights(), results[1])
    assert len({weights[-1].tobytes() for weights in results}) == 4
