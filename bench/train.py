"""One Adam step of an MLP and of a GPT, in Ricci, PyTorch and JAX, all in f32 with TF32 products.

The contenders start from the same weights, and their losses must agree for 100 steps. They then run interleaved in one
process, in bursts of 100 steps with a wait after each. A first step is timed in a new process, with every cache empty
and the context made.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import train_models as models
import train_peers as peers
from common import has_driver, interleave, report_target
from train_models import Model, Trainer

import ricci

STEPS = 100
OURS, JAX, EAGER = "Ricci", "JAX", "PyTorch eager"
CONTENDERS: dict[str, Callable[[Model], Trainer]] = {
    OURS: models.in_ricci,
    "Ricci with donate=": functools.partial(models.in_ricci, donates=True),
    EAGER: peers.in_torch,
    "PyTorch in a CUDA graph": functools.partial(peers.in_torch, captures=True),
    "torch.compile in a CUDA graph": functools.partial(peers.in_torch, captures=True, compiles=True),
    JAX: peers.in_jax,
    "JAX, attention written out": functools.partial(peers.in_jax, spells_attention=True),
}
STEP_TARGETS = {"mlp": 0.7, "gpt": 1.0}
LOSS_TOLERANCE = 0.02  # relative; on the GPT the peers drift up to 0.01 from each other


def as_number(loss: Any) -> float:
    return float(loss.numpy() if isinstance(loss, ricci.Array) else loss)


def burst(trainer: Trainer) -> None:
    step = trainer.step
    for _ in range(STEPS):
        step()
    trainer.wait()


def steady(model: Model, rounds: int) -> Iterator[dict[str, Any]]:
    trainers = {
        name: make(model) for name, make in CONTENDERS.items() if model.name == "gpt" or "attention" not in name
    }
    losses = {name: np.array([as_number(each.step()) for _ in range(STEPS)]) for name, each in trainers.items()}
    times = interleave({name: functools.partial(burst, each) for name, each in trainers.items()}, lambda: None, rounds)
    for name, (seconds, _) in times.items():
        gap, micros = float(np.abs(losses[name] / losses[EAGER] - 1).max()), seconds / STEPS * 1e6
        course = f"loss {losses[name][0]:.4f} to {losses[name][-1]:.4f}, within {gap:.2%} of eager's"
        print(f"{model.name}, batch {len(model.x):>4}  {name:<30}{micros:>9,.1f} us   {course}")
        yield {"model": model.name, "batch": len(model.x), "contender": name, "step_us": micros, "loss_gap": gap}


def first_step_here(name: str, contender: str) -> float:
    trainer = CONTENDERS[contender](models.model(name))
    trainer.wait()
    start = time.perf_counter()
    trainer.step()
    trainer.wait()
    return time.perf_counter() - start


def first_step(name: str, contender: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        cold = {"RICCI_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        command = [sys.executable, __file__, "--first", name, contender]
        return float(subprocess.run(command, env=os.environ | cold, stdout=subprocess.PIPE, check=True).stdout)


def measure(scales: list[int], rounds: int) -> dict[str, Any]:
    print(ricci.device().name)
    firsts = {name: {each: first_step(name, each) for each in (OURS, JAX)} for name in STEP_TARGETS}
    rows = [row for scale in scales for name in STEP_TARGETS for row in steady(models.model(name, scale), rounds)]
    gaps = [row["loss_gap"] for row in rows]
    targets = [
        report_target(
            "the losses' largest relative distance from eager PyTorch's", float(np.max(gaps)), LOSS_TOLERANCE, ""
        )
    ]
    for name, limit in STEP_TARGETS.items():
        usual = {
            row["contender"]: row["step_us"]
            for row in rows
            if (row["model"], row["batch"]) == (name, models.BATCHES[name])
        }
        if usual:
            fastest = min(micros for contender, micros in usual.items() if not contender.startswith(OURS))
            targets.append(report_target(f"{name}, step", usual[OURS] / fastest, limit, "x the fastest peer"))
        ours, theirs = firsts[name].values()
        targets.append(
            report_target(f"{name}, first step, {ours:.2f} s against {theirs:.2f}", ours / theirs, 0.5, "x JAX")
        )
    return {"device": ricci.device().name, "steps": rows, "first_seconds": firsts, "targets": targets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="multiples of the usual batch")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", action="store_true", help="print one object, for bench/chart.py; tables go to stderr")
    parser.add_argument("--first", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not has_driver():
        raise SystemExit("This benchmark needs a GPU, PyTorch, JAX and optax.")
    if options.first:
        return print(first_step_here(*options.first))
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        report = measure(options.scales, options.rounds)
    if options.json:
        print(json.dumps(report, indent=1))
    if not report["targets"][0]["met"]:
        raise SystemExit("A contender does not follow PyTorch's losses, so its time means nothing.")


if __name__ == "__main__":
    main()
