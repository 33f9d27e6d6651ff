"""Trains the GPT-2 in gpt2.ri on bytes of text, with dropout, and then samples from it."""

import argparse
from pathlib import Path

import numpy as np
import text

import ricci.lang

gpt2 = ricci.lang.load(Path(__file__).with_name("gpt2.ri"))
CONTEXT = 32


def initial(rng, layers, heads, tokens=256, positions=CONTEXT):
    width = 64 * heads

    def weights(*shape):
        return rng.normal(0, 0.02, shape).astype("float32")

    def dense(inputs, outputs):
        return {"weight": weights(inputs, outputs), "bias": np.zeros(outputs, "float32")}

    def norm():
        return {"weight": np.ones(width, "float32"), "bias": np.zeros(width, "float32")}

    def layer():
        attn = {"c_attn": dense(width, 3 * width), "c_proj": dense(width, width)}
        mlp = {"c_fc": dense(width, 4 * width), "c_proj": dense(4 * width, width)}
        return {"ln_1": norm(), "attn": attn, "ln_2": norm(), "mlp": mlp}

    tables = {"wte": weights(tokens, width), "wpe": weights(positions, width)}
    return tables | {"h": [layer() for _ in range(layers)], "ln_f": norm()}


def public_weights(path):
    """Nests the arrays of a model.safetensors by their dotted names, without the causal masks that it also has."""
    p = {}
    for name, array in ricci.lang.restore(path).items():
        *outer, last = name.removeprefix("transformer.").split(".")
        if outer[-1] not in ("attn", "lm_head"):
            part = p
            for key in outer:
                part = part.setdefault(key, {})
            part[last] = array
    return p | {"wte": p["wte"]["weight"], "wpe": p["wpe"]["weight"], "h": [p["h"][n] for n in sorted(p["h"], key=int)]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--weights", type=Path, help="GPT-2's model.safetensors; by default, a small new model")
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from, if it exists, and to save to")
    options = parser.parse_args()
    if options.checkpoint and options.checkpoint.exists():
        p, state = ricci.lang.restore(options.checkpoint)
    else:
        p = public_weights(options.weights) if options.weights else initial(np.random.default_rng(0), 2, 2)
        state = gpt2.adam_init(p)
    for step in range(int(state["step"]) + 1, options.steps + 1):
        p, state, loss = gpt2.step(p, state, text.batch(step, 16, CONTEXT), 1e-3, 0.1, donate=("p", "state"))
        if step in (1, options.steps) or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}", flush=True)
            if options.checkpoint:
                ricci.lang.save(options.checkpoint, (p, state))

    tokens = text.BYTES[:CONTEXT]
    for at in range(4, CONTEXT):
        tokens = gpt2.extend(p, tokens, at, 0, donate="text")
    print(tokens.numpy().astype("uint8").tobytes())


if __name__ == "__main__":
    main()
