"""Times Foolbox's or ART's PGD-10 on our own Keras model, and prints a benchmark's line of JSON.

    pip install --no-deps --target=LIBRARIES foolbox eagerpy GitPython gitdb smmap \\
        adversarial-robustness-toolbox
    PYTHONPATH=LIBRARIES python benchmarks/pgd_libraries.py foolbox pgd --model=deit --batch=8

Both call the model eagerly. With --graph they are given it inside a `tf.function`.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

from keras_advrobust.cli.process import prepare_process
from keras_advrobust.utils.timing import time_step

RADIUS = 8 / 255
STEPS = 10


def with_foolbox(model: Callable, images: Any, labels: Any) -> Callable[[], Any]:
    import foolbox

    wrapped = foolbox.TensorFlowModel(model, bounds=(0, 1))
    attack = foolbox.attacks.LinfPGD(abs_stepsize=RADIUS / 4, steps=STEPS)
    return lambda: attack.run(wrapped, images, labels, epsilon=RADIUS)


def with_art(model: Callable, images: Any, labels: Any) -> Callable[[], Any]:
    import keras
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import TensorFlowV2Classifier

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    wrapped = TensorFlowV2Classifier(model, 2, images.shape[1:], loss, clip_values=(0, 1))
    attack = ProjectedGradientDescent(
        wrapped,
        eps=RADIUS,
        eps_step=RADIUS / 4,
        max_iter=STEPS,
        num_random_init=1,
        batch_size=len(images),
        verbose=False,
    )
    return lambda: attack.generate(images.numpy(), labels.numpy())


LIBRARIES = {"foolbox": with_foolbox, "art": with_art}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("workload", choices=["pgd"])
    parser.add_argument("--model", choices=["deit"], default="deit")
    parser.add_argument("--graph", action="store_true")
    for name, default in ("--batch", 4), ("--size", 224), ("--repeats", 5):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    prepare_process()
    import tensorflow as tf

    from keras_advrobust.classification import DeiT

    network = DeiT(2, options.size)
    images = tf.random.uniform([options.batch, *network.input_shape[1:]])
    model = tf.function(network) if options.graph else network
    attack = LIBRARIES[options.library](model, images, tf.argmax(network(images), 1))
    timings = time_step(lambda: {"images": len(attack())}, options.repeats)
    print(json.dumps({**vars(options), **timings}))


if __name__ == "__main__":
    main()
