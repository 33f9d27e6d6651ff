"""One token of examples/llama with 1.2B random weights in bf16, beside `torch.compile` in a CUDA graph.

A cache of 1,024 is half full, and is updated in place. Each contender's logits and new rows of the cache are checked
against PyTorch's in f32. The peers take a minute to compile, so each batch size's has a process of its own. Bursts of
20 tokens are then interleaved across the processes. Without a GPU it runs a tiny model, to check only itself.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import llama_peer as peer
import torch
from common import ROOT, interleave, report_target
from torch.utils._pytree import tree_leaves, tree_map_only

import ricci.lang

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = peer.Sizes() if DEVICE == "cuda" else peer.Sizes(99, 1, 32, 2, 4, 16, 64, 64)
BURST, ROUNDS, TOP_K, TEMPERATURE, START = 20, 9, 50, 0.8, SIZES.context // 2
TARGETS = {1: 0.85, 8: 1.0}
WORK = ("logits", "sampled token")
wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None


def inputs(batch: int) -> tuple[Any, Any, torch.Tensor, torch.Tensor]:
    tokens = torch.arange(7, 7 + batch, dtype=torch.int32, device=DEVICE)[:, None]
    at = torch.tensor(START, dtype=torch.int32, device=DEVICE)
    return *peer.random_model(SIZES, batch, torch.bfloat16, DEVICE), tokens, at


def check(name: str, forward: Callable[..., torch.Tensor], model: Any, cache: Any, *more: torch.Tensor) -> None:
    """Its error may be twice that of PyTorch's own bf16."""

    def outcome(forward: Callable[..., torch.Tensor], model: Any, cache: Any) -> list[torch.Tensor]:
        logits = forward(model, cache, *more)
        return [logits.float(), torch.stack([each[:, :, START].float() for each in tree_leaves(cache)])]

    exact = outcome(peer.forward, *tree_map_only(torch.Tensor, torch.Tensor.float, (model, cache)))
    eager = outcome(peer.forward, model, tree_map_only(torch.Tensor, torch.clone, cache))
    for what, wanted, *found in zip(("logits", "cache"), exact, outcome(forward, model, cache), eager, strict=True):
        error, usual = (float((each - wanted).norm() / wanted.norm()) for each in found)
        print(f"{name}: {what} within {error:.1e} of f32's, and eager bf16 within {usual:.1e}", file=sys.stderr)
        if not error <= 2 * usual:
            raise SystemExit(f"{name} is wrong.")


def serve_peer(batch: int) -> None:
    """Answers each line of its input, which names some work, once it has run a burst of that."""
    torch._inductor.config.coordinate_descent_tuning = True
    compile = functools.partial(torch.compile, dynamic=False, disable=DEVICE == "cpu")
    forward, sample, arguments = compile(peer.forward), compile(peer.sample), inputs(batch)
    start = time.perf_counter()
    check(f"torch.compile, batch {batch}", forward, *arguments)
    print(f"torch.compile, batch {batch}: first call {time.perf_counter() - start:.1f} s", file=sys.stderr)

    def draw() -> None:
        arguments[2].copy_(sample(forward(*arguments), TEMPERATURE, TOP_K))

    steps: dict[str, Callable[[], object]] = dict(zip(WORK, (lambda: forward(*arguments), draw), strict=True))
    for work, step in steps.items() if DEVICE == "cuda" else ():
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        steps[work] = graph.replay
    for line in sys.stdin:
        for _ in range(BURST):
            steps[line.strip()]()
        wait()
        print(flush=True)


def peer_burst(process: subprocess.Popen[str], work: str) -> None:
    assert process.stdin and process.stdout
    print(work, file=process.stdin, flush=True)
    if not process.stdout.readline():
        raise SystemExit("The peer has failed.")


def our_bursts(batch: int) -> tuple[dict[str, Callable[[], None]], int]:
    """Also gives the bytes of the weights."""
    llama = ricci.lang.load(ROOT / "examples/llama/llama.ri")
    model, cache, tokens, at = inputs(batch)

    def forward(model: Any, cache: Any, tokens: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        logits = torch.from_dlpack(llama.forward(model, cache, tokens, int(at), donate="cache")[0])
        print(f"Ricci, batch {batch}: first call {time.perf_counter() - start:.1f} s", file=sys.stderr)
        return logits

    check(f"Ricci, batch {batch}", forward, model, cache, tokens, at)
    model, cache, tokens, at = tree_map_only(torch.Tensor, ricci.array, (model, cache, tokens, at))

    def logits(positions: Any) -> None:
        nonlocal cache
        for position in itertools.islice(positions, BURST):
            cache = llama.forward(model, cache, tokens, position, donate="cache")[1]

    def sampled() -> None:
        nonlocal cache, tokens
        for position in range(START, START + BURST):
            tokens, cache = llama.step(
                model, cache, tokens, position, TEMPERATURE, 0, dims={"N": TOP_K}, donate="cache"
            )

    bursts = {
        "logits": lambda: logits(itertools.count(START)),
        "sampled token": sampled,
        "logits, with the position in an array": lambda: logits(itertools.repeat(at)),
    }
    return bursts, sum(each.nbytes for each in (model["head"], *tree_leaves(model["layers"])))


def main() -> None:
    parser = argparse.ArgumentParser(description="Times one token of a Llama.")
    parser.add_argument("--batch", type=int, nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--no-peer", action="store_true", help="time only Ricci, which takes seconds")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve_peer(options.serve)
    source, target = torch.zeros(2, SIZES.tokens * SIZES.width, dtype=torch.bfloat16, device=DEVICE)
    bursts: dict[Any, Callable[[], object]] = {"copy": lambda: [target.copy_(source) for _ in range(BURST)]}
    with contextlib.ExitStack() as stack:
        for batch in [] if options.no_peer else options.batch:
            command = [sys.executable, __file__, f"--serve={batch}"]
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
            bursts |= {("peer", batch, work): functools.partial(peer_burst, process, work) for work in WORK}
        for batch in options.batch:
            ours, weights = our_bursts(batch)
            bursts |= {("Ricci", batch, work): burst for work, burst in ours.items()}
        interleave(bursts, wait, 2)
        times = {key: (host / BURST, done / BURST) for key, (host, done) in interleave(bursts, wait, ROUNDS).items()}
    bandwidth = 2 * source.nbytes / times.pop("copy")[1]
    print(f"A copy moves {bandwidth / 1e9:,.0f} GB/s, so reading the weights takes {weights / bandwidth * 1e3:.3f} ms.")
    for (who, batch, work), (host, done) in times.items():
        queued = f", queued in {host * 1e3:.3f} ms" if who == "Ricci" else ""
        print(
            f"{who:<6}batch {batch}, {work:<38}{done * 1e3:7.3f} ms, {weights / done / bandwidth:.0%} of a copy{queued}"
        )
    for batch, work in itertools.product([] if options.no_peer else options.batch, WORK):
        ratio = times["Ricci", batch, work][1] / times["peer", batch, work][1]
        report_target(f"{work} at batch {batch}", ratio, TARGETS[batch], "x torch.compile in a graph")


if __name__ == "__main__":
    main()
