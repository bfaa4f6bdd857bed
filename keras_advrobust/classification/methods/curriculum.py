"""The warm-up stages that keep a classifier from collapsing when adversarial training starts."""

import dataclasses

import keras

from keras_advrobust.classification.methods.base import TrainingMethod
from keras_advrobust.classification.methods.cap import CAP
from keras_advrobust.classification.methods.cross_entropy import (
    CleanTraining,
    FastAdversarialTraining,
)
from keras_advrobust.classification.methods.hat import HelperTraining
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import TrainingStage
from keras_advrobust.utils.validation import require_positive


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """Clean training, then one-step adversarial training, then `method` for the rest of the run.

    Args:
        method: The class of the last stage. It receives the settings in its `run_arguments`.
        attack_steps: The number of steps in the last stage's attack.
        attack_step_size: That attack's step size, in units of 1/255.
        clean_share: The fraction of the run's steps that goes to the clean stage.
        fast_share: The fraction that goes to the one-step stage.
        budget_ramp: The fraction of the one-step stage over which epsilon rises.
        attack_ramp: The fraction of the last stage over which the number of attack steps rises.
        noise_warmup: The fraction of the last stage without weight noise, in CAP and AWP.
        tau_ramp: The fraction of the last stage over which FAT's `tau` rises.
        clean_rate_factor: Multiplies the learning rate in the clean stage.
        fast_rate_factor: Multiplies the learning rate in the one-step stage.
    """

    method: type[TrainingMethod] = CAP
    attack_steps: int = 10
    attack_step_size: float = 2.0
    clean_share: float = 0.05
    fast_share: float = 0.2
    budget_ramp: float = 0.4
    attack_ramp: float = 0.09
    noise_warmup: float = 0.1
    tau_ramp: float = 0.8
    clean_rate_factor: float = 1.0
    fast_rate_factor: float = 1.0

    def __post_init__(self) -> None:
        if min(self.clean_share, self.fast_share, self.method_share) < 0:
            raise UserError(
                "Curriculum.clean_share and fast_share must be at least 0, with a sum of at most 1."
            )
        if not (isinstance(self.method, type) and issubclass(self.method, TrainingMethod)):
            raise UserError("Set Curriculum.method to a class, such as TRADES (@TRADES in gin).")
        if "step_size" in self.method.run_arguments:  # the method knows it by another name
            require_positive("`attack_step_size`", self.attack_step_size)

    @property
    def method_share(self) -> float:
        return round(1 - self.clean_share - self.fast_share, 9)

    def stages(
        self,
        network: keras.Model,
        epsilon: float,
        seed: int,
        training_size: int,
        helper: keras.Model | None = None,
    ) -> list[TrainingStage]:
        """Lists the stages. If HAT is given no `helper`, the clean stage's result becomes one."""
        trains_helper = helper is None and "helper" in self.method.run_arguments
        if trains_helper:
            helper = self._untrained_helper(network)

        def clean(steps: int) -> keras.Model:
            if trains_helper:
                return HelperTraining(network, helper, seed=seed)
            return CleanTraining(network, seed=seed)

        def fast(steps: int) -> keras.Model:
            ramp = round(self.budget_ramp * steps)
            return FastAdversarialTraining(
                network, epsilon=epsilon, epsilon_ramp_steps=ramp, seed=seed
            )

        def last(steps: int) -> keras.Model:
            available = {
                "epsilon": epsilon,
                "step_size": self.attack_step_size,
                "attack_steps": self.attack_steps,
                "attack_ramp_steps": round(self.attack_ramp * steps),
                "noise_warmup_steps": round(self.noise_warmup * steps),
                "tau_ramp_steps": round(self.tau_ramp * steps),
                "training_size": training_size,
                "helper": helper,
            }
            arguments = {name: available[name] for name in self.method.run_arguments}
            return self.method(network, seed=seed, **arguments)

        stages = [
            TrainingStage("clean", clean, self.clean_share, self.clean_rate_factor),
            TrainingStage("one-step adversarial", fast, self.fast_share, self.fast_rate_factor),
            TrainingStage(self.method.title, last, self.method_share),
        ]
        return [stage for stage in stages if stage.fraction > 0]

    def _untrained_helper(self, network: keras.Model) -> keras.Model:
        if not self.clean_share:
            raise UserError(
                f"{self.method.title} needs a cleanly trained helper. Set Curriculum.clean_share "
                "above 0, or ClassificationTask.helper_from to a run of clean training."
            )
        return keras.models.clone_model(network)
