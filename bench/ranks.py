"""What summing gradients over the ranks adds to a step, and how much of that the backward pass hides.

    torchrun --standalone --nproc-per-node 2 bench/ranks.py

With one GPU, the ranks share it over the loopback interface, which checks the results but shows nothing about speed.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch.distributed as dist
from common import interleave

import ricci.lang

SOURCE = """
fn loss<L, B, D>(p: [f32[D, D]; L], x: f32[B, D]) -> f32 {
    mean(tanh(for w in p with h = x { h + tanh(f32(bf16(h) @ bf16(w))) }))
}
fn step<L, B, D>(p: [f32[D, D]; L], x: f32[B, D]) -> [f32[D, D]; L] { p - 0.01 * all_mean(grad(loss)(p, x)) }
fn slope<L, B, D>(p: [f32[D, D]; L], x: f32[B, D]) -> [f32[D, D]; L] { all_mean(grad(loss)(p, x)) }
fn sums<P>(p: P) -> P { all_mean(p) }
"""
BURST, ROUNDS, LAYERS = 5, 5, 8


def measure(rank: int, ranks: int, width: int, batch: int) -> None:
    together, alone = ricci.lang.loads(SOURCE, group=dist.group.WORLD), ricci.lang.loads(SOURCE)
    rng = np.random.default_rng(0)
    p = [ricci.array(rng.standard_normal((width, width), "float32") * width**-0.5) for _ in range(LAYERS)]
    whole = rng.standard_normal((ranks * batch, width), "float32")
    x = ricci.array(np.split(whole, ranks)[rank])
    for found, wanted in zip(together.slope(p, x), alone.slope(p, whole), strict=True):
        if not np.linalg.norm(found.numpy() - wanted.numpy()) < 0.02 * np.linalg.norm(wanted.numpy()):
            raise SystemExit("The ranks' gradient is not that of the whole batch.")

    def burst(function: Any, *arguments: Any) -> Any:
        return lambda: [function(*arguments) and None for _ in range(BURST)]

    def settle() -> None:
        ricci.synchronize()
        dist.barrier()

    bursts = {
        "one rank": burst(alone.step, p, x),
        "all ranks": burst(together.step, p, x),
        "sums": burst(together.sums, p),
    }
    interleave(bursts, settle, 2)
    times = {name: [1e3 * each / BURST for each in pair] for name, pair in interleave(bursts, settle, ROUNDS).items()}
    if rank == 0:
        for name, (host, done) in times.items():
            print(f"{name:<10}{done:9.3f} ms, queued in {host:.3f} ms")
        added = times["all ranks"][1] - times["one rank"][1]
        print(
            f"The backward pass hides {1 - added / times['sums'][1]:.0%} of the sums' time, on {ricci.device().name}."
        )


def main() -> None:
    gpus, local = ricci.devices(), int(os.environ["LOCAL_RANK"])
    if len(gpus) < int(os.environ["LOCAL_WORLD_SIZE"]):
        os.environ |= {"NCCL_HOSTID": f"rank{local}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_MAX_CTAS": "4"}
    dist.init_process_group("gloo")
    try:
        with gpus[local % len(gpus)] if gpus else ricci.device("cpu"):
            measure(dist.get_rank(), dist.get_world_size(), *((2048, 4096) if gpus else (32, 16)))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
