"""Trains the character-level model in gpt.ri on a text file, and then samples from it."""

import argparse
import time
from pathlib import Path

import numpy as np

import ricci.lang

gpt = ricci.lang.load(Path(__file__).with_name("gpt.ri"))
CONTEXT, LAYERS, HEADS, WIDTH, BATCH = 32, 2, 4, 64, 16


def initial(rng, characters, context, layers, width):
    def weights(*shape):
        return rng.normal(0, 0.02, shape).astype("float32")

    def norm():
        return {"gain": np.ones(width, "float32"), "bias": np.zeros(width, "float32")}

    def layer():
        attention = {"before_attention": norm(), "qkv": weights(width, 3 * width), "out": weights(width, width)}
        return attention | {"before_mlp": norm(), "up": weights(width, 4 * width), "down": weights(4 * width, width)}

    return {
        "characters": weights(characters, width),
        "positions": weights(context, width),
        "layers": [layer() for _ in range(layers)],
        "last": norm(),
        "head": weights(width, characters),
    }


def read(path):
    if path is None:
        from pydoc_data.topics import topics  # the language reference that help() shows

        return "\n".join(topics.values())
    try:
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) <= CONTEXT:
        raise SystemExit(f"{path} has {len(text)} characters. Training needs more than {CONTEXT}.")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="the text; by default, Python's own language reference")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--sample", type=int, default=400, metavar="CHARACTERS")
    options = parser.parse_args()
    alphabet, codes = np.unique([ord(each) for each in read(options.file)], return_inverse=True)
    codes, rng, dims = codes.astype("int32"), np.random.default_rng(0), {"H": HEADS}

    params = initial(rng, len(alphabet), CONTEXT, LAYERS, WIDTH)
    state, start = gpt.adam_init(params), time.perf_counter()
    for step in range(1, options.steps + 1):
        windows = codes[rng.integers(len(codes) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT + 1)]
        params, state, loss = gpt.step(params, state, windows[:, :-1], windows[:, 1:], 3e-3, dims=dims)
        if step in (1, options.steps) or step % 100 == 0:
            print(f"step {step}: loss {loss.numpy():.3f}, {time.perf_counter() - start:.1f} s", flush=True)

    text = list(codes[:CONTEXT])
    for _ in range(options.sample):
        chances = gpt.predict(params, np.array(text[-CONTEXT:], "int32"), 0.7, dims=dims).numpy().astype("float64")
        text.append(rng.choice(len(alphabet), p=chances / chances.sum()))
    print("".join(map(chr, alphabet[text])))


if __name__ == "__main__":
    main()
