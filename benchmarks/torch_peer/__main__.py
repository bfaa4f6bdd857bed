"""Times a workload in PyTorch, and prints the same line of JSON as tools/benchmark.py.

    python3 -m venv PEERS && PEERS/bin/pip install effdet==0.4.1 timm pyautoattack
    PEERS/bin/python -m benchmarks.torch_peer det_advprop --batch=4

Run it in the repository's root, on Linux. Networks compute in float32 and channels-last memory.
"""

import argparse
import ctypes
import json

import torch

from keras_advrobust.utils.timing import time_step

from . import autoattack, classifiers, detectors, loading

WORKLOADS = {
    "det_advprop": lambda options: detectors.Training(options).det_advprop,
    "vanilla": lambda options: detectors.Training(options).vanilla,
    "detect": detectors.detect,
    "cap": lambda options: classifiers.PublishedCAP(options).step,
    "cap_lean": lambda options: classifiers.LeanCAP(options).step,
    "pgd": classifiers.pgd,
    "autoattack": autoattack.autoattack,
    "input": loading.training_input,
}
# The allocator settings of our own commands, by their numbers in malloc.h.
GLIBC_SETTINGS = {-1: -1, -4: 0}  # M_TRIM_THRESHOLD, M_MMAP_MAX


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", help="d0 (the default) to d7; visformer (the default) or deit")
    parser.add_argument("--data", help="input: COCO's folder. autoattack: a case's folder")
    parser.add_argument("--workers", type=int, default=2, help="input: the loader's processes")
    parser.add_argument("--size", type=int, help="the images' side. Default: the model's")
    for name, default in ("--batch", 4), ("--classes", 90), ("--repeats", 5):
        parser.add_argument(name, type=int, default=default)
    return parser.parse_args()


if __name__ == "__main__":
    for setting in GLIBC_SETTINGS.items():
        ctypes.CDLL(None).mallopt(*setting)
    torch.manual_seed(0)
    options = parse_options()
    timings = time_step(WORKLOADS[options.workload](options), options.repeats)
    print(json.dumps({**vars(options), **timings}))
