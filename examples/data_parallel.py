"""Trains the classifier of mlp.ri on several GPUs, or on several processes of the CPU.

It needs torch. The losses are the same for any number of ranks that divides the batch:

    torchrun --nproc-per-node 2 examples/data_parallel.py --checkpoint run.safetensors
"""

import argparse
import datetime
import os
from pathlib import Path

import numpy as np
import torch.distributed as dist

import ricci
import ricci.lang

BATCH, SHAPES = 240, {"w1": (16, 64), "b1": 64, "w2": (64, 4), "b2": 4}


def examples(step, rank, ranks):
    """This rank's share of a step's points. The label says which of the first four coordinates is the largest."""
    x = np.split(np.random.default_rng(step).standard_normal((BATCH, 16), "float32"), ranks)[rank]
    return x, x[:, :4].argmax(1).astype("int32")


def train(steps, checkpoint):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = ricci.lang.load(Path(__file__).with_suffix(".ri"), group=dist.group.WORLD)
    if checkpoint and checkpoint.exists():
        p, state = ricci.lang.restore(checkpoint)
    else:
        rng = np.random.default_rng(0)  # the same on every rank
        p = {name: ricci.array(rng.normal(0, 0.1, shape).astype("float32")) for name, shape in SHAPES.items()}
        state = model.adam_init(p)
    for step in range(int(state["step"]) + 1, steps + 1):
        p, state, loss = model.step(p, state, *examples(step, rank, ranks), 0.01, donate=("p", "state"))
        if rank == 0 and (step % 20 == 0 or step == steps):
            if checkpoint:
                ricci.lang.save(checkpoint, (p, state))
            print(f"step {step}: loss {loss:.5f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Trains a classifier on several ranks. Start it with torchrun.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from, if it exists, and to save to")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 examples/data_parallel.py")
    gpus = ricci.devices()
    # Gloo only introduces the ranks. Between GPUs, NCCL moves the gradients.
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=2))
    try:
        with gpus[int(os.environ["LOCAL_RANK"]) % len(gpus)] if gpus else ricci.device("cpu"):
            train(options.steps, options.checkpoint)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
