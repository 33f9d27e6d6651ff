"""An Adam step of GPT-2 124M and of a Llama of 201M weights, beside `torch.compile`.

Each contender has a process of its own, with empty caches. They start one after another, so that each one's first step
and memory are its own, and then take turns at bursts of steps. The fastest peer sets the targets.
"""

from __future__ import annotations

import argparse
import collections
import functools
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pretraining_models as models
import torch
from common import interleave, report_target
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map

RATE, BATCHES, BURST, ROUNDS = 1e-4, 8, 8, 7
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_step: Callable[[], Any]  # of this process's contender; it gives the loss


def in_ricci(model: str, p: Any, texts: torch.Tensor) -> Callable[[], Any]:
    import ricci.lang

    function = ricci.lang.load(Path(__file__).with_suffix(".ri"))[model]
    moments = {name: tree_map(torch.zeros_like, p) for name in "mv"}
    held = [p, {**moments, "step": torch.zeros((), dtype=torch.int32, device=DEVICE)}]
    batches = itertools.cycle(texts.int().unbind())

    def step() -> Any:
        *held[:], loss = function(*held, next(batches), RATE, donate=("p", "state"))
        return loss

    return step


def in_torch(model: str, p: Any, texts: torch.Tensor, mode: str) -> Callable[[], Any]:
    optimizer = torch.optim.Adam([each.requires_grad_() for each in tree_leaves(p)], RATE, fused=True)
    loss_of, batches = getattr(models, model), itertools.cycle(texts.unbind())
    loss_of = loss_of if mode == "eager" else torch.compile(loss_of, mode=mode, dynamic=False)
    backend = SDPBackend.CUDNN_ATTENTION if DEVICE == "cuda" else SDPBackend.MATH

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16), sdpa_kernel(backend):
            loss = loss_of(p, next(batches))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def start(contender: str, model: str, sizes: models.Sizes, steps: int, caches: str) -> tuple[float, list[float]]:
    """Gives the seconds of the first step, and the losses."""
    global _step
    os.environ.update(dict.fromkeys(["RICCI_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], caches))
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    torch.manual_seed(0)
    with torch.device(DEVICE):
        p, texts = models.initial(model, sizes), models.texts(sizes, BATCHES)
    texts.cpu()  # which waits for them
    started = time.perf_counter()
    _step = in_ricci(model, p, texts) if contender == "ricci" else in_torch(model, p, texts, contender)
    first = float(_step())
    return time.perf_counter() - started, [first, *(float(_step()) for _ in range(steps - 1))]


def burst() -> None:
    for _ in range(BURST):
        loss = _step()
    float(loss)


def slowest_kernels() -> str:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        float(_step())
    times: dict[str, list[float]] = collections.defaultdict(list)
    for event in profile.events():
        times[event.name].append(event.device_time)
    rows = sorted(times.items(), key=lambda row: -sum(row[1]))[:40]
    return "\n".join(f"{sum(each) / 1e3:10.2f} ms {len(each):4} x {name[:70]}" for name, each in rows)


def used_bytes() -> int:
    free, total = torch.cuda.mem_get_info() if DEVICE == "cuda" else (0, 0)
    return total - free


def compare(model: str, options: argparse.Namespace, folder: str) -> None:
    sizes, context = (models.TINY if options.tiny else models.FULL)[model], multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, context) for name in ("ricci", *options.peers)}
    for started in [pool.submit(os.getpid) for pool in pools.values()]:  # so that their imports overlap
        started.result()
    first, losses, memory = {}, {}, {}
    for name, pool in pools.items():
        before = used_bytes()
        first[name], losses[name] = pool.submit(start, name, model, sizes, options.steps, f"{folder}/{name}").result()
        memory[name] = used_bytes() - before

    def run(name: str) -> None:
        pools[name].submit(burst).result()

    timed = interleave({name: functools.partial(run, name) for name in pools}, lambda: None, ROUNDS)
    seconds = {name: done / BURST for name, (_, done) in timed.items()}
    for name, pool in pools.items():
        course = f"loss {losses[name][0]:.3f} to {losses[name][-1]:.3f}"
        costs = f"{seconds[name] * 1e3:.2f} ms, first {first[name]:.1f} s, {memory[name] >> 20} MiB"
        print(f"{model} {name}: {costs}, {course}")
        if options.profile:
            print(pool.submit(slowest_kernels).result())
        pool.shutdown()
    best = min(options.peers, key=seconds.__getitem__)
    distance = np.abs(np.divide(losses["ricci"], losses[best]) - 1).max()
    if not report_target(f"{model} losses, largest relative distance", distance, 0.02, "")["met"]:
        raise SystemExit("The losses differ, so the times mean nothing.")
    report_target(f"{model} step, against {best}", seconds["ricci"] / seconds[best], 0.9 if model == "gpt2" else 1, "x")
    if model == "gpt2" and not options.tiny:
        report_target("gpt2 memory", memory["ricci"] / memory[best], 1, "x")
        report_target("gpt2 first step", first["ricci"] / min(map(first.__getitem__, options.peers)), 0.15, "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.FULL, default=list(models.FULL))
    parser.add_argument(
        "--peers", nargs="+", default=["default", "max-autotune"], help="torch.compile's modes, or eager"
    )
    parser.add_argument("--steps", type=int, default=100, help="whose losses are compared")
    parser.add_argument("--profile", action="store_true", help="list each contender's slowest kernels")
    parser.add_argument("--tiny", action="store_true", help="sizes that only check the script, and need no GPU")
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.tiny:
        raise SystemExit("This benchmark needs a GPU.")
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "The CPU")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(model, options, folder)


if __name__ == "__main__":
    main()
