"""The language's large kernels: products against cuBLAS, and softmax and layernorm against a copy.

Contenders run interleaved on random data, in bursts of ten with a wait after each. Every result is checked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from common import burst_of, interleave, report_target

import ricci.lang

SOURCE = """
fn nn<E, M, N, K>(a: E[M, K], b: E[K, N]) -> E[M, N] { a @ b }
fn nt<E, M, N, K>(a: E[M, K], b: E[N, K]) -> E[M, N] { a @ transpose(b) }
fn tn<E, M, N, K>(a: E[K, M], b: E[K, N]) -> E[M, N] { transpose(a) @ b }
"""
ROUNDS, REPEATS, SIDE, ELEMENTS = 9, 10, 4096, 1 << 28
PRODUCTS = {"nn": torch.matmul, "nt": lambda a, b: a @ b.T, "tn": lambda a, b: a.T @ b}


def seconds(*contenders: Callable[[], object]) -> list[float]:
    bursts = {at: burst_of("go()", [], REPEATS, go=each) for at, each in enumerate(contenders)}
    interleave(bursts, torch.cuda.synchronize, 1)
    return [done / REPEATS for _, done in interleave(bursts, torch.cuda.synchronize, ROUNDS).values()]


def check(result: Any, expected: torch.Tensor, what: str) -> None:
    error = (torch.from_dlpack(result).float() - expected).norm() / expected.norm()
    if not error < (1e-3 if result.dtype == "float32" else 1e-2):
        raise SystemExit(f"{what} is wrong, by {error:.1e}.")


def products(module: Any, dtype: torch.dtype) -> None:
    a, b = torch.randn(2, SIDE, SIDE, device="cuda", dtype=dtype)
    for name, peer in PRODUCTS.items():
        check(module[name](a, b), peer(a.double(), b.double()).float(), name)
        ours, theirs = seconds(functools.partial(module[name], a, b), functools.partial(peer, a, b))
        what = f"{SIDE}^3 {dtype} product, {name}, {2 * SIDE**3 / ours / 1e12:.0f} TFLOP/s"
        if dtype == torch.bfloat16:
            report_target(what, 100 * theirs / ours, 80, "% of cuBLAS", at_least=True)
        else:
            print(f"       {what}: {100 * theirs / ours:.0f}% of cuBLAS")


def rows(module: Any, dtype: torch.dtype, columns: int) -> None:
    x = torch.randn(ELEMENTS // columns, columns, device="cuda", dtype=dtype)
    (gain, bias), target = torch.randn(2, columns, device="cuda", dtype=dtype), torch.empty_like(x)
    cases = {
        "softmax": (functools.partial(module.softmax, x), lambda: x.float().softmax(-1)),
        "layernorm": (
            functools.partial(module.layernorm, x, gain, bias),
            lambda: torch.layer_norm(x.float(), [columns], gain.float(), bias.float()),
        ),
    }
    for name, (function, expected) in cases.items():
        check(function(), expected(), name)
        ours, copy = seconds(function, functools.partial(target.copy_, x))
        report_target(f"{name} of {dtype} {list(x.shape)}", 100 * copy / ours, 85, "% of a copy", at_least=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(ricci.device().name)
    torch.set_float32_matmul_precision("high")
    module = ricci.lang.loads(SOURCE)
    for dtype in (torch.bfloat16, torch.float32):
        products(module, dtype)
        for columns in (1024, 4096, 16384):
            rows(module, dtype, columns)


if __name__ == "__main__":
    main()
