"""The language's large kernels: products against cuBLAS, and what is bound by memory against a copy.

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
fn merged<B, H, T, K, N>(h: bf16[B, H, T, K], w: bf16[H*K, N]) -> bf16[B, T, N] {
    reshape(transpose(h, 1, 2), [B, T, H*K]) @ w
}
fn flipped<E, M, N>(x: E[M, N]) -> E[N, M] { transpose(x) }
fn append<L, S, K>(cache: bf16[L, S, K], row: bf16[L, 1, K], at: i32) -> bf16[L, S, K] {
    update(cache, row, at, axis = 1)
}
"""
ROUNDS, REPEATS, SIDE, ELEMENTS = 9, 10, 4096, 1 << 28
PRODUCTS = {"nn": torch.matmul, "nt": lambda a, b: a @ b.T, "tn": lambda a, b: a.T @ b}
# The layout, the dtype, and m, k and n.
CASES = [
    *((name, dtype, SIDE, SIDE, SIDE) for dtype in (torch.bfloat16, torch.float32) for name in PRODUCTS),
    *(("nt", torch.bfloat16, 16384, k, n) for k, n in ((768, 2304), (3072, 768), (768, 50257))),
    *(("nt", torch.bfloat16, m, 8192, 28672) for m in (16, 8, 1)),
    ("nn", torch.bfloat16, 1, 8192, 28672),
    ("tn", torch.bfloat16, 768, 16384, 768),
    ("tn", torch.bfloat16, 768, 16384, 3072),
]
LIMIT = 1.25  # times the peer


def seconds(*contenders: Callable[[], object]) -> list[float]:
    bursts = {at: burst_of("go()", [], REPEATS, go=each) for at, each in enumerate(contenders)}
    interleave(bursts, torch.cuda.synchronize, 1)
    return [done / REPEATS for _, done in interleave(bursts, torch.cuda.synchronize, ROUNDS).values()]


def check(result: Any, expected: torch.Tensor, what: str) -> None:
    error = (torch.from_dlpack(result).float() - expected).norm() / expected.norm()
    if not error < (1e-3 if result.dtype == "float32" else 1e-2):
        raise SystemExit(f"{what} is wrong, by {error:.1e}.")


def against(what: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    times = seconds(ours, theirs)
    report_target(f"{what}, {times[0] * 1e6:.0f} us against {times[1] * 1e6:.0f}", times[0] / times[1], LIMIT, "x")


def products(module: Any) -> None:
    for name, dtype, m, k, n in CASES:
        shapes = (k, m) if name == "tn" else (m, k), (n, k) if name == "nt" else (k, n)
        a, b = (torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes)
        wide = torch.float64 if dtype == torch.float32 else torch.float32
        what, peer = f"{m} x {k} x {n} {dtype} {name}", PRODUCTS[name]
        check(module[name](a, b), peer(a.to(wide), b.to(wide)).float(), what)
        against(what, functools.partial(module[name], a, b), functools.partial(peer, a, b))


def layouts(module: Any) -> None:
    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    heads, weight = random(32, 12, 1024, 64), random(768, 768)
    flat = heads.transpose(1, 2).flatten(2)
    check(module.merged(heads, weight), flat.float() @ weight.float(), "merged heads")
    against("merged heads, against a flat input", lambda: module.merged(heads, weight), lambda: flat @ weight)
    for x in (random(8192, 8192).float(), random(8192, 16384)):
        check(module.flipped(x), x.T.float(), "a transpose")
        against(f"transposing {x.dtype}, against a copy", functools.partial(module.flipped, x), x.clone)
    cache, row, at = random(288, 4096, 128), random(288, 1, 128), torch.tensor([7], device="cuda")
    place = at[0].int()
    module.append(cache, row, place, donate="cache")
    if not torch.equal(cache[:, 7:8], row):
        raise SystemExit("The row was not written.")
    ours = functools.partial(module.append, cache, row, place, donate="cache")
    theirs = functools.partial(cache.index_copy_, 1, at, row)
    against("a row into a cache of 302 MB", ours, theirs)
    against("the same in a CUDA graph, without the host's time", captured(ours), captured(theirs))


def captured(call: Callable[[], object]) -> Callable[[], None]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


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
    products(module)
    layouts(module)
    for dtype in (torch.bfloat16, torch.float32):
        for columns in (1024, 4096, 16384, 65536):
            rows(module, dtype, columns)


if __name__ == "__main__":
    main()
