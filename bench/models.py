"""The models of examples/models on a GPU: their losses against PyTorch's, and the speed of the LSTM and the ResNet.

Each pair of contenders runs interleaved in one process, after their losses have been compared.
"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from common import has_driver, interleave, report_target

LSTM = 512, 32, 256  # hidden units, rows and turns
BURST = 10


def lstm_in_jax(width: int, rows: int, length: int) -> Callable[[int], Any]:
    import jax
    import model_pairs as pairs
    import optax

    def loss_of(p: Any, text: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            i, f, g, o = jax.numpy.split(x + state[0] @ p["hidden"], 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jax.numpy.tanh(g)
            h = jax.nn.sigmoid(o) * jax.numpy.tanh(c)
            return (h, c), h

        xs, zeros = p["embedding"][text.T[:-1]] @ p["input"] + p["bias"], jax.numpy.zeros((rows, width))
        logits = jax.lax.scan(cell, (zeros, zeros), xs)[1] @ p["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, text.T[1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update(p: Any, state: Any, text: Any) -> Any:
        loss, gradient = jax.value_and_grad(loss_of)(p, text)
        changes, state = optimizer.update(gradient, state)
        return optax.apply_updates(p, changes), state, loss

    def step(number: int) -> Any:
        *state[:], loss = update(*state, batches[number % pairs.BATCHES])
        return loss

    p, optimizer = jax.device_put(pairs.example("lstm").initial(np.random.default_rng(0), width)), optax.adam(1e-3)
    state = [p, optimizer.init(p)]
    batches = [jax.device_put(pairs.example("text").batch(n, rows, length).astype("i4")) for n in range(pairs.BATCHES)]
    return step


def follows(name: str, ours: Callable[[int], Any], theirs: Callable[[int], Any], steps: int) -> bool:
    got, want = (np.array([float(step(number)) for number in range(steps)]) for step in (ours, theirs))
    what = f"{name}, largest relative distance as the loss goes from {want[0]:.3f} to {want[-1]:.3f}"
    return bool(report_target(what, float(np.abs(got / want - 1).max()), 0.02, "")["met"])


def compare_times(
    name: str, ours: Callable[[int], Any], theirs: Callable[[int], Any], limit: float, rounds: int
) -> None:
    def burst(step: Callable[[int], Any]) -> None:
        float([step(number) for number in range(BURST)][-1])

    times = interleave({step: functools.partial(burst, step) for step in (ours, theirs)}, lambda: None, rounds)
    own, other = (times[step][0] / BURST * 1e3 for step in (ours, theirs))
    report_target(f"{name}, {own:.2f} ms a step against {other:.2f}", own / other, limit, "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--small", action="store_true", help="compare only the losses, of small models; needs no GPU")
    options = parser.parse_args()
    if not options.small and not has_driver():
        raise SystemExit("This benchmark needs a GPU, PyTorch, JAX and optax. Without them, pass --small.")
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(RICCI_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        import model_pairs as pairs
        import torch

        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
        sizes = {"lstm": LSTM, "resnet": (64, 32, 64), "gpt2": (12, 12, 4, 256), "lora": (12, 12, 4, 256)}
        if options.small:
            sizes = {"lstm": (32, 4, 32), "resnet": (8, 16, 64), "gpt2": (2, 2, 4, 32), "lora": (2, 2, 4, 32)}
        else:
            first, start = pairs.lstm(*LSTM).ours, time.perf_counter()
            float(first(0))
            report_target("lstm, first step with empty caches", time.perf_counter() - start, 3, " s")
        are_right = [follows(name, *getattr(pairs, name)(*each), options.steps) for name, each in sizes.items()]
        timed = (
            []
            if options.small
            else [
                ("lstm against jax.lax.scan", pairs.lstm(*LSTM).ours, lstm_in_jax(*LSTM), 1.0),
                ("resnet in bf16 against cuDNN", *pairs.resnet(64, 64, 224, torch.bfloat16), 1.3),
            ]
        )
        for name, ours, theirs, limit in timed:
            are_right.append(follows(name, ours, theirs, BURST))
            compare_times(name, ours, theirs, limit, options.rounds)
    if not all(are_right):
        raise SystemExit("Some losses do not follow those of the other library.")


if __name__ == "__main__":
    main()
