"""How long checking takes, and a training step on the CPU against the same step by hand in NumPy.

Contenders run interleaved, each figure is a median, and the losses of the two are compared at every step.
"""

from __future__ import annotations

import re
import runpy
import subprocess
import sys
from typing import Any

import by_hand
import numpy as np
from common import ROOT, interleave, report_target

import ricci.lang

GPT = ROOT / "examples/gpt.ri"


def checking() -> None:
    command = [sys.executable, "-m", "ricci", "check", GPT]
    runs = {
        "check": lambda: subprocess.run(command, check=True),
        "python": lambda: subprocess.run([sys.executable, "-c", ""]),
    }
    seconds = interleave(runs, lambda: None, rounds=15)
    print(f"Python alone starts in {seconds['python'][0]:.3f} s.")
    report_target("ricci check on the GPT, in a new process", seconds["check"][0], 0.3, " s")
    text = GPT.read_text()
    names = re.compile(rf"\b({'|'.join(re.findall(r'^(?:fn|struct) (.+?)<', text, re.MULTILINE))})\b(?=[<()])")
    sources = {size: "".join(names.sub(rf"\g<0>_{copy}", text) for copy in range(size)) for size in (1, 10, 100)}
    loads = {size: lambda source=source: ricci.lang.loads(source) for size, source in sources.items()}
    seconds_at = {size: pair[0] for size, pair in interleave(loads, lambda: None, rounds=9).items()}
    print(f"Checking the GPT takes {seconds_at[1] * 1e3:.1f} ms.")
    for size in (10, 100):
        report_target(
            f"  its time for each line, at {size} times the size", seconds_at[size] / seconds_at[1] / size, 1.2, "x"
        )


def race(label: str, ours: Any, theirs: Any, states: list[Any], steps: int, rounds: int) -> None:
    """Each takes a state, and returns the next with a loss after it."""
    losses: list[list[float]] = [[], []]

    def burst(which: int) -> None:
        for _ in range(steps):
            *states[which], loss = (ours, theirs)[which](*states[which])
            losses[which].append(float(np.asarray(loss)))

    seconds = interleave({which: lambda which=which: burst(which) for which in (0, 1)}, lambda: None, rounds)
    if not np.allclose(*losses, rtol=0.02, atol=1e-3) or not losses[0][-1] < losses[0][0]:
        raise SystemExit(f"Wrong result: the losses of {label}.")
    times = f"{seconds[0][0] / steps * 1e3:.2f} ms against {seconds[1][0] / steps * 1e3:.2f} ms"
    report_target(f"{label}, {times}", seconds[0][0] / seconds[1][0], 1.5, "x")


def mlp(inputs: int, batch: int) -> None:
    example, rng = runpy.run_path(str(ROOT / "examples/mlp.py")), np.random.default_rng(0)
    p, x, y = (
        example["initial"](rng, inputs, 256, 10),
        rng.random((batch, inputs), "f4"),
        rng.integers(0, 10, batch, "i4"),
    )
    steps = [lambda p, step=step: step(p, x, y, 0.01) for step in (example["mlp"].step, by_hand.mlp_step)]
    race(f"MLP {inputs}-256-10, batch {batch}", *steps, [[p], [p]], steps=10, rounds=51)


def gpt(layers: int, width: int, context: int, rounds: int) -> None:
    example, rng = runpy.run_path(str(ROOT / "examples/gpt.py")), np.random.default_rng(0)
    p, (text, following) = (
        example["initial"](rng, 256, context, layers, width),
        rng.integers(0, 256, (2, 16, context), "i4"),
    )
    state = {"m": by_hand.each(np.zeros_like, p), "v": by_hand.each(np.zeros_like, p), "step": 0}
    race(
        f"GPT of {layers} layers, width {width}, 16 x {context} characters",
        lambda p, state: example["gpt"].step(p, state, text, following, 1e-4, dims={"H": 4}),
        lambda p, state: by_hand.gpt_step(p, state, text, following, 1e-4, heads=4),
        [[p, state], [p, state]],
        steps=1,
        rounds=rounds,
    )


if __name__ == "__main__":
    checking()
    with ricci.device("cpu"):
        mlp(784, 128)
        mlp(64, 32)
        gpt(4, 128, 128, rounds=15)
        gpt(2, 64, 32, rounds=51)
