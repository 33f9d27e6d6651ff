"""Adam over lists of tensors, beside PyTorch's fused Adam. It is part of calls.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from common import interleave, report_target

import ricci
from ricci import templates

CALLS, STEPS = 5, 100
_LAYER = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,), (768,), (768,), (768, 3072), (3072,), (3072, 768)]
GPT2 = [(50257, 768), (1024, 768), *[*_LAYER, (768,)] * 12, (768,), (768,)]  # its 148 tensors


def print_overhead(tensor: Callable[[Any], Any], rounds: int) -> None:
    lists, adam = [[tensor(np.ones(256, "float32")) for _ in range(100)] for _ in range(4)], templates.adam()
    seconds, _ = interleave({0: lambda: [adam(*lists, 1) for _ in range(CALLS)]}, ricci.synchronize, rounds)[0]
    print(f"{'Adam on 100 tensors':<48}{seconds / CALLS * 1e9:>9,.0f} ns")


class Pair:
    """The same weights under both optimizers. PyTorch's is its fused kernel, without the optimizer's Python."""

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        import torch

        self.torch, self.adam, self.step = torch, templates.adam(), 1
        weights = [torch.randn(shape, device="cuda") * 0.02 for shape in shapes]
        self.grads, self.steps = list(map(torch.randn_like, weights)), torch.ones(len(shapes), device="cuda")
        self.each_step = list(self.steps)
        self.ours, self.theirs = (
            [list(map(torch.clone, weights)), self.grads, *(list(map(torch.zeros_like, weights)) for _ in "mv")]
            for _ in range(2)
        )

    def with_ricci(self) -> None:
        self.adam(*self.ours, self.step)

    def with_torch(self) -> None:
        self.torch._fused_adam_(
            *self.theirs, [], self.each_step, lr=1e-3, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8,
            amsgrad=False, maximize=False,
        )  # fmt: skip

    def check(self) -> None:
        for self.step in range(1, STEPS + 1):
            self.steps.fill_(self.step)
            for grad in self.grads:
                grad.normal_()
            self.with_ricci()
            self.with_torch()
        self.torch.testing.assert_close(self.ours[0], self.theirs[0], rtol=1e-4, atol=1e-6)

    def times(self, rounds: int) -> list[tuple[float, float]]:
        """Ricci's and PyTorch's seconds for a call: on the host, and to completion."""
        bursts = {each: lambda each=each: [each() for _ in range(CALLS)] for each in (self.with_ricci, self.with_torch)}
        return [(host / CALLS, done / CALLS) for host, done in interleave(bursts, ricci.synchronize, rounds).values()]


def targets(rounds: int) -> Iterator[dict[str, Any]]:
    for what, shapes, which, limit in (
        ("Adam on 100 small tensors, host time", [(256,)] * 100, 0, 0.7),
        (f"Adam on GPT-2's {len(GPT2)} tensors, to completion", GPT2, 1, 1.0),
    ):
        pair = Pair(shapes)
        pair.check()
        ours, theirs = (each[which] for each in pair.times(rounds))
        print(f"{what}: {ours * 1e6:,.1f} us against {theirs * 1e6:,.1f}; the weights agree after {STEPS} steps.")
        yield report_target(f"{what}, over PyTorch's fused Adam", ours / theirs, limit, "x")
