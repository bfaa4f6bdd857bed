"""The stages by which a classifier gets to CAP without collapsing."""

import dataclasses
from collections.abc import Callable

import keras

from keras_advrobust.classification.baselines import CleanTraining, FastAdversarialTraining
from keras_advrobust.classification.cap import CAP
from keras_advrobust.errors import UserError
from keras_advrobust.interfaces import Stage


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """Clean training, then one-step adversarial training, then CAP for the rest of the run.

    Args:
        clean_share: The first stage's share of the run's steps.
        fast_share: The second's.
        budget_ramp: The share of the second stage over which its budget rises.
        attack_ramp: The share of the CAP stage over which its attack's steps rise.
        noise_warmup: The share of the CAP stage that goes without weight noise.
        clean_rate_factor: Multiplies the learning rate in the first stage.
        fast_rate_factor: Likewise, in the second.
    """

    clean_share: float = 0.05
    fast_share: float = 0.2
    budget_ramp: float = 0.4
    attack_ramp: float = 0.09
    noise_warmup: float = 0.1
    clean_rate_factor: float = 1.0
    fast_rate_factor: float = 1.0

    def __post_init__(self) -> None:
        if min(self.clean_share, self.fast_share, self.cap_share) < 0:
            raise UserError("Curriculum's clean_share and fast_share must add up to 0 to 1.")

    @property
    def cap_share(self) -> float:
        return round(1 - self.clean_share - self.fast_share, 9)

    def stages(
        self, network: keras.Model, epsilon: float, seed: int, make_cap: Callable[..., CAP] = CAP
    ) -> list[Stage]:
        def clean(steps: int) -> keras.Model:
            return CleanTraining(network, seed=seed)

        def fast(steps: int) -> keras.Model:
            ramp = round(self.budget_ramp * steps)
            return FastAdversarialTraining(
                network, epsilon=epsilon, epsilon_ramp_steps=ramp, seed=seed
            )

        def cap(steps: int) -> keras.Model:
            return make_cap(
                network,
                epsilon=epsilon,
                attack_ramp_steps=round(self.attack_ramp * steps),
                noise_warmup_steps=round(self.noise_warmup * steps),
                seed=seed,
            )

        stages = [
            Stage("clean", clean, self.clean_share, self.clean_rate_factor),
            Stage("one-step adversarial", fast, self.fast_share, self.fast_rate_factor),
            Stage("CAP", cap, self.cap_share),
        ]
        return [stage for stage in stages if stage.share > 0]
