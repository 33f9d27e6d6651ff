"""Trains the LSTM in lstm.ri on bytes of text."""

import argparse
from pathlib import Path

import numpy as np
import text

import ricci.lang

lstm = ricci.lang.load(Path(__file__).with_name("lstm.ri"))


def initial(rng, width):
    shapes = {"embedding": (256, width), "input": (width, 4 * width), "hidden": (width, 4 * width)}
    shapes |= {"bias": 4 * width, "head": (width, 256)}
    return {name: rng.normal(0, width**-0.5, shape).astype("float32") for name, shape in shapes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--length", type=int, default=64)
    options = parser.parse_args()
    p = initial(np.random.default_rng(0), 128)
    state = lstm.adam_init(p)
    for step in range(1, options.steps + 1):
        p, state, loss = lstm.step(p, state, text.batch(step, 16, options.length), 5e-3, donate=("p", "state"))
        if step in (1, options.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
