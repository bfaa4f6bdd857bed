"""`WORK REPEATS TRIALS` times PyTorch steps of one network in turn, sharing what they tune."""

import functools
import gc
import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config

from keras_advrobust.utils.timing import Step, time_step

from .workers import DeviceLock, Timings, others_paused, report

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_step(options: Namespace) -> Step:
    def accelerated(forward: Callable) -> Callable:
        if options.backend:
            forward = torch.compile(forward, backend=options.backend, dynamic=False)
        return torch.autocast(DEVICE, torch.bfloat16, options.precision == "bfloat16")(forward)

    if options.workload in ("vanilla", "det_advprop"):
        from torch_peer.detectors import Training

        peer: Any = Training(options)
        peer.losses = accelerated(peer.losses)
        peer.attack = _without_weight_gradients(peer.network, peer.attack)
        return getattr(peer, options.workload)

    from torch_peer.classifiers import LeanCAP, PublishedCAP

    peer = (LeanCAP if options.workload == "cap_lean" else PublishedCAP)(options)
    for network in filter(None, [peer.network, getattr(peer, "twin", None)]):
        network.forward = functools.partial(_as_float32, accelerated(network.forward))
    peer.attack = _without_weight_gradients(peer.network, peer.attack)
    return peer.step


def _as_float32(forward: Callable, images: torch.Tensor) -> torch.Tensor:
    return forward(images).float()


def _without_weight_gradients(network: torch.nn.Module, attack: Callable) -> Callable:
    """A compiled backward pass would compute them, although an attack does not ask for them."""
    weights = list(network.parameters())

    def run() -> Any:
        for weight in weights:
            weight.requires_grad = False
        result = attack()
        for weight in weights:
            weight.requires_grad = True
        return result

    return run


class Timer:
    """Holds the lock, except while PyTorch compiles."""

    def __init__(self, work: Path, repeats: int) -> None:
        self._lock, self._repeats, self._waited = DeviceLock(work), repeats, 0.0
        torch._dynamo.on_compile_start(self._release)
        torch._dynamo.on_compile_end(self._acquire)

    def __call__(self, options: Namespace) -> Timings:
        with torch.device(DEVICE):
            step = build_step(options)
        self._acquire()
        start, self._waited = time.perf_counter(), 0.0
        step()
        timings = {"compile_s": round(time.perf_counter() - start - self._waited, 1)}
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with others_paused():
            median = time_step(step, self._repeats)["median_s"]
        del step
        self._release()
        return timings | {"median_s": median, "peak_mb": torch.cuda.max_memory_allocated() >> 20}

    def _acquire(self, *_: Any) -> None:
        start = time.perf_counter()
        self._lock.acquire()
        self._waited += time.perf_counter() - start

    def _release(self, *_: Any) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        self._lock.release()


def main() -> None:
    sys.path.append("peer_packages")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")  # TF32, which our float32 steps use too
    torch._dynamo.config.recompile_limit = 64  # or it would fall back to eager execution
    torch._functorch.config.donated_buffer = False  # both attacks go back through one forward pass
    torch._functorch.config.force_non_lazy_backward_lowering = True  # while no activations are held
    timer = Timer(Path(sys.argv[1]), int(sys.argv[2]))
    for trial in json.loads(sys.argv[3]):
        names = {"case": trial["case"], "side": trial["side"], "torch": torch.__version__}
        report(names | timer(Namespace(**trial)))


if __name__ == "__main__":
    main()
