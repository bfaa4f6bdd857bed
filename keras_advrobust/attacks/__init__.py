"""L-infinity attacks on classifiers of images in [0, 1], and checks for gradient masking."""

from keras_advrobust.attacks.apgd import APGD, TargetedAPGD
from keras_advrobust.attacks.autoattack import AutoAttack
from keras_advrobust.attacks.base import Attack, AttackResult, Batch, Progress, TargetedAttack
from keras_advrobust.attacks.classifier import Classifier
from keras_advrobust.attacks.fab import FAB
from keras_advrobust.attacks.masking import Finding, check_gradient_masking
from keras_advrobust.attacks.pgd import FGSM, MIM, PGD, RFGSM
from keras_advrobust.attacks.square import Square

ATTACKS: dict[str, type[Attack]] = {
    attack.name: attack
    for attack in (FGSM, RFGSM, PGD, MIM, APGD, TargetedAPGD, FAB, Square, AutoAttack)
}
"""The attacks that evaluation can run on a classifier, by name."""

__all__ = [
    "APGD",
    "ATTACKS",
    "FAB",
    "FGSM",
    "MIM",
    "PGD",
    "RFGSM",
    "Attack",
    "AttackResult",
    "AutoAttack",
    "Batch",
    "Classifier",
    "Finding",
    "Progress",
    "Square",
    "TargetedAPGD",
    "TargetedAttack",
    "check_gradient_masking",
]
