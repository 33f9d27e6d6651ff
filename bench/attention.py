"""The language's attention against cuDNN: causal with its gradient, other masks and biases, and one query.

Contenders run interleaved on random data. Every result is checked against f32, and must repeat exactly.
With `--tiles`, it also times each wgmma kernel in other tilings, for `WGMMA_LIMITS` in the compiler.
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from common import report_target
from operations import seconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

import ricci.lang
from ricci.lang.gpu.attention import tiling

TARGETS = [(16, 12, 1024, 64), (2, 16, 4096, 128)]
OTHER_SHAPES = [(16, 16, 1000, 32), (4, 16, 2048, 96), (2, 8, 4096, 256)]
CACHES = [(1, 8, 4, 1024, 64), (8, 8, 4, 1024, 64), (1, 8, 4, 32768, 128)]  # batch, groups, their heads, length, width
LIMITS = [
    *(tiling.TileLimit(128, step, 4, turns) for step, turns in itertools.product((128, 64), (True, False))),
    *(tiling.TileLimit(192, 128, 4, turns) for turns in (True, False)),
    tiling.TileLimit(128, 128, 2, True),
]
CAUSAL = "causal_attention(q, k, v)"
# Each has the scores in the language, and the same in PyTorch.
FORMULAS: dict[str, tuple[str, Callable[[Any, Any, Any], Any]]] = {
    "no mask": ("s", lambda s, i, j: s),
    "a window of 256": ("where(j <= i & i - j < 256, s, -inf)", lambda s, i, j: hidden(s, (j > i) | (i - j >= 256))),
    "ALiBi": ("where(j <= i, s - 0.01 * f32(i - j), -inf)", lambda s, i, j: hidden(s - 0.01 * (i - j), j > i)),
    "a soft cap": ("where(j <= i, 3 * tanh(s / 3), -inf)", lambda s, i, j: hidden(3 * (s / 3).tanh(), j > i)),
}
SOURCE = """
fn forward<B, H, T, K>(x: [bf16[B, H, T, K]; 3]) -> bf16[B, H, T, K] {
    let (q, k, v, i, j) = (x[0], x[1], x[2], iota(T)[:, None], iota(T)[None]);
    let s = f32(q @ transpose(k)) / sqrt(K);
    BODY
}
fn loss<B, H, T, K>(x: [bf16[B, H, T, K]; 3], g: bf16[B, H, T, K]) -> f32 { sum(f32(forward(x) * g)) }
fn gradient<B, H, T, K>(x: [bf16[B, H, T, K]; 3], g: bf16[B, H, T, K]) -> [bf16[B, H, T, K]; 3] { grad(loss)(x, g) }
fn next<B, G, R, S, K>(q: bf16[B, G*R, 1, K], k: bf16[B, G, S, K], v: bf16[B, G, S, K], at: i32) -> bf16[B, G*R, 1, K] {
    grouped_attention(q, k, v, (iota(S) <= at) | zeros(bool[B, 1, S]))
}"""


def hidden(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return scores.masked_fill(mask, -torch.inf)


def random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def check(what: str, call: Callable[[], Sequence[Any]], expected: Sequence[torch.Tensor]) -> None:
    """`expected` has the last item of the batch."""
    first, second = ([torch.from_dlpack(x).clone() for x in call()] for _ in range(2))
    error = max(float((x[-1:].float() - want).norm() / want.norm()) for x, want in zip(first, expected, strict=True))
    if not error < 1e-2:
        raise SystemExit(f"{what} is wrong, by {error:.1e}.")
    if not all(map(torch.equal, first, second)):
        raise SystemExit(f"{what} does not repeat exactly.")


class Case:
    def __init__(self, shape: tuple[int, ...], scores: Callable[[Any, Any, Any], Any] | None = None) -> None:
        self.shape, self.x, self.g = shape, [random(*shape) for _ in range(3)], random(*shape)
        q, k, v = wide = [x[-1:].float().requires_grad_() for x in self.x]
        j = torch.arange(shape[2], device="cuda")
        s = (scores or (lambda s, i, j: hidden(s, j > i)))(q @ k.mT * shape[3] ** -0.5, j[:, None], j)
        result = s.softmax(-1) @ v
        self.result, self.gradients = result.detach(), torch.autograd.grad(result, wide, self.g[-1:].float())

    def ours(self, body: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
        module = ricci.lang.loads(SOURCE.replace("BODY", body))
        forward, gradient = (
            functools.partial(module.forward, self.x),
            functools.partial(module.gradient, self.x, self.g),
        )
        check(f"{body} at {self.shape}", lambda: [forward()], [self.result])
        check(f"the gradient of {body} at {self.shape}", gradient, self.gradients)
        return forward, gradient

    def against_cudnn(self, name: str, body: str) -> float:
        """cuDNN's attention is causal, whatever `body` is. Gives the ratio with the gradient."""
        q, k, v = leaves = [x.clone().requires_grad_() for x in self.x]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if self.shape[3] <= 128 else SDPBackend.FLASH_ATTENTION):
            times = seconds(
                *self.ours(body),
                lambda: attend(self.x[0], self.x[1], self.x[2], is_causal=True),
                lambda: torch.autograd.grad(attend(q, k, v, is_causal=True), leaves, self.g),
            )
        ours, theirs = (" and ".join(f"{x * 1e6:.0f}" for x in pair) for pair in (times[:2], times[2:]))
        peer = "cuDNN" if self.shape[3] <= 128 else "FlashAttention"
        print(f"       {name} {self.shape}, forward and with gradient: {ours} us; {peer}'s causal: {theirs}")
        return times[1] / times[3]


def kernel_times(call: Callable[[], object], repeats: int = 10) -> dict[str, float]:
    """In microseconds, for each call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / repeats for event in profile.key_averages() if event.device_time_total}


def tiles(case: Case) -> None:
    for limit in LIMITS:
        with mock.patch.dict(tiling.WGMMA_LIMITS, dict.fromkeys(tiling.WGMMA_LIMITS, limit)):
            _, gradient = case.ours(f"{CAUSAL}  // {limit}")  # the comment keeps the cached plans apart
        times = ", ".join(f"{name} {time:.0f}" for name, time in sorted(kernel_times(gradient).items()))
        print(f"       {case.shape} {limit}: {times}")


def one_query(batch: int, groups: int, heads: int, length: int, width: int) -> None:
    """Only the kernels are timed, since a call takes the host longer than that."""
    q, (k, v) = random(batch, groups * heads, 1, width), random(2, batch, groups, length, width)
    function = ricci.lang.loads(SOURCE.replace("BODY", CAUSAL)).next
    for filled in (length // 2, length):
        ours, parts = functools.partial(function, q, k, v, filled - 1), (q, k[:, :, :filled], v[:, :, :filled])
        wide = [x[-1:].float() for x in parts]
        check("one query", lambda: [ours()], [attend(wide[0], wide[1], wide[2], enable_gqa=True)])  # noqa: B023
        times = [sum(kernel_times(x).values()) for x in (ours, functools.partial(attend, *parts, enable_gqa=True))]
        print(f"       one query for {filled} of {list(k.shape)}: {times[0]:.1f} us; PyTorch {times[1]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", action="store_true", help="also time other tilings")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(ricci.device().name)
    for case in map(Case, TARGETS):
        ratio = case.against_cudnn("causal", CAUSAL)
        report_target(f"causal attention with its gradient at {case.shape}", ratio, 1.3, "x cuDNN")
        if options.tiles:
            tiles(case)
    for cache in CACHES:
        one_query(*cache)
    for name, (scores, in_torch) in FORMULAS.items():
        Case(TARGETS[1], in_torch).against_cudnn(name, f"bf16(softmax({scores})) @ v")
    for shape in OTHER_SHAPES:
        Case(shape).against_cudnn("causal", CAUSAL)


if __name__ == "__main__":
    main()
