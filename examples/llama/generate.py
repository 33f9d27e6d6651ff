"""Continues a text with a Llama from a Hugging Face checkpoint folder, on a GPU or the CPU.

It needs the `tokenizers` package:

    python examples/llama/generate.py FOLDER "The capital of France is"
"""

import argparse
import os
import sys
import time
from pathlib import Path

import checkpoint
import numpy as np

import ricci
import ricci.lang

llama = ricci.lang.load(Path(__file__).with_name("llama.ri"))
PIECE = 64  # a prompt is read in pieces of one length, so that all share their kernels


def empty_cache(model, texts, length):
    keys, width = model["layers"][0]["k"], 2 * model["frequencies"].size
    shape = texts, keys.shape[0] // width, length, width
    return [{name: ricci.zeros(shape, keys.dtype) for name in ("keys", "values")} for _ in model["layers"]]


def generate(model, prompt, count, temperature=0.0, top_k=1, seed=0):
    """Yields `count` tokens, each while the GPU is already at work on the next."""
    start = len(prompt) - 1
    cache = empty_cache(model, 1, max(PIECE, 1 << (start + count - 1).bit_length()))
    for at in range(0, start, PIECE):  # later tokens overwrite what the padding leaves in the cache
        piece = np.array([(prompt[at : at + PIECE] + [0] * PIECE)[:PIECE]], "int32")
        cache = llama.read(model, cache, piece, at, donate="cache")

    token, dims = ricci.array(np.array([prompt[-1:]], "int32")), {"N": min(top_k, model["head"].shape[0])}
    text = ricci.pinned((count, 1, 1), "int32")
    seen, copied = np.asarray(text), []
    for at in range(count + 1):
        if at < count:
            token, cache = llama.step(model, cache, token, start + at, temperature, seed, dims=dims, donate="cache")
            text[at].copy_from(token)
            copied.append(ricci.Event(timing=False).record())
        if at:
            copied.pop(0).synchronize()
            yield seen[at - 1].item()


def run(options):
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    try:
        tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"Cannot read {options.folder / 'tokenizer.json'}: {error}. Pass a folder with one.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # NumPy has no fast products of 16 bits.
    dtype = options.dtype or ("float32" if ricci.device().is_reference else None)
    model, ends, longest = checkpoint.load(options.folder, dtype)
    prompt = tokenizer.encode(options.prompt).ids
    if not 0 < len(prompt) < longest:
        raise ValueError(f"The prompt has {len(prompt)} tokens. Pass 1 to {longest - 1}.")

    stream, times, count = DecodeStream(prompt, True), [], min(options.tokens, longest - len(prompt))
    print(options.prompt, end="", flush=True)
    for token in generate(model, prompt, count, options.temperature, options.top_k, options.seed):
        times.append(time.perf_counter())
        if token in ends:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print(flush=True)
    if len(times) > 2:  # by the first, the second has been queued too
        rate = (len(times) - 2) / (times[-1] - times[1])
        print(f"{len(times)} tokens, at {rate:.1f} a second on {ricci.device().name}", file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description="Continues a text with a Llama.")
    parser.add_argument("folder", type=Path, help="with config.json, tokenizer.json and .safetensors files")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=50, help="how many of the likeliest tokens may be drawn")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="by default the checkpoint's")
    options = parser.parse_args()
    if min(options.tokens, options.top_k) < 1 or not 0 <= options.temperature < float("inf"):
        parser.error("--tokens and --top-k must be 1 or more, and --temperature 0 or more")
    if any("\ud800" <= letter <= "\udfff" for letter in options.prompt):
        parser.error("the prompt has bytes that are not text in this terminal's encoding")
    try:
        run(options)
    except (ValueError, IndexError, ricci.RicciError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # a reader such as `head` has had enough, and another flush would fail too
        os._exit(0)


if __name__ == "__main__":
    main()
