"""Trains the adapters in lora.ri on bytes of text, beside a GPT-2 that is frozen in 4 bits."""

import argparse
from pathlib import Path

import gpt2
import numpy as np
import text

import ricci.lang

lora = ricci.lang.load(Path(__file__).with_name("lora.ri"))


def initial(rng, layers, width, rank=8):
    def adapter(inputs, outputs):
        a = rng.normal(0, inputs**-0.5, (inputs, rank)).astype("float32")
        return {"a": a, "b": np.zeros((rank, outputs), "float32")}

    return [{"qkv": adapter(width, 3 * width), "down": adapter(4 * width, width)} for _ in range(layers)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--weights", type=Path, help="GPT-2's model.safetensors; by default, a small random model")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    base = lora.quantize(gpt2.public_weights(options.weights) if options.weights else gpt2.initial(rng, 2, 2))
    p = initial(rng, len(base["h"]), base["wte"].shape[1])
    state = lora.adam_init(p)
    for step in range(1, options.steps + 1):
        p, state, loss = lora.step(p, state, base, text.batch(step, 16, gpt2.CONTEXT), 3e-3, donate=("p", "state"))
        if step in (1, options.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
