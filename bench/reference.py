"""Speed and memory of the reference device. Every result is checked."""

from __future__ import annotations

import platform
import resource
import time

import numpy as np
from common import report_target

import ricci

HEADER = ".version 7.0\n.target sm_70\n.address_size 64\n"
TILE, SIDE = 16, 256

# One thread for each element, as in a first CUDA program.
ADD = f"""{HEADER}.entry add(.param .u64 a, .param .u64 b, .param .u64 c, .param .u32 n) {{
    .reg .pred %outside; .reg .u32 %r<5>; .reg .u64 %a, %b, %c, %at; .reg .f32 %x, %y;
    ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u64 %c, [c]; ld.param.u32 %r0, [n];
    mov.u32 %r1, %ctaid.x; mov.u32 %r2, %ntid.x; mov.u32 %r3, %tid.x; mad.lo.u32 %r4, %r1, %r2, %r3;
    setp.ge.u32 %outside, %r4, %r0; @%outside bra DONE;
    cvta.to.global.u64 %a, %a; cvta.to.global.u64 %b, %b; cvta.to.global.u64 %c, %c;
    mul.wide.u32 %at, %r4, 4; add.u64 %a, %a, %at; add.u64 %b, %b, %at; add.u64 %c, %c, %at;
    ld.global.f32 %x, [%a]; ld.global.f32 %y, [%b]; add.f32 %x, %x, %y; st.global.f32 [%c], %x;
    DONE: ret; }}"""

PRODUCTS = "".join(
    f"ld.shared.f32 %x, [%left+{4 * k}]; ld.shared.f32 %y, [%up+{4 * TILE * k}]; fma.rn.f32 %sum, %x, %y, %sum;\n"
    for k in range(TILE)
)
MATMUL = f"""{HEADER}.entry matmul(.param .u64 a, .param .u64 b, .param .u64 c) {{
    .shared .f32 a_tile[{TILE * TILE}], b_tile[{TILE * TILE}];
    .reg .pred %more; .reg .u32 %tx, %ty, %row, %column, %k, %i, %left, %up, %mine; .reg .u64 %a, %b, %at;
    .reg .f32 %x, %y, %sum;
    mov.u32 %tx, %tid.x; mov.u32 %ty, %tid.y; mov.u32 %row, %ctaid.y; mov.u32 %column, %ctaid.x;
    mad.lo.u32 %row, %row, {TILE}, %ty; mad.lo.u32 %column, %column, {TILE}, %tx;
    mov.u32 %left, a_tile; mad.lo.u32 %left, %ty, {4 * TILE}, %left; mov.u32 %up, b_tile; mad.lo.u32 %up, %tx, 4, %up;
    ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; mov.f32 %sum, 0.0; mov.u32 %k, 0;
    TILES:
    mad.lo.u32 %i, %row, {SIDE}, %tx; add.u32 %i, %i, %k; mad.wide.u32 %at, %i, 4, %a; ld.global.f32 %x, [%at];
    mad.lo.u32 %mine, %tx, 4, %left; st.shared.f32 [%mine], %x;
    add.u32 %i, %k, %ty; mad.lo.u32 %i, %i, {SIDE}, %column; mad.wide.u32 %at, %i, 4, %b; ld.global.f32 %y, [%at];
    mad.lo.u32 %mine, %ty, {4 * TILE}, %up; st.shared.f32 [%mine], %y;
    bar.sync 0; {PRODUCTS} bar.sync 0;
    add.u32 %k, %k, {TILE}; setp.lt.u32 %more, %k, {SIDE}; @%more bra TILES;
    ld.param.u64 %at, [c]; mad.lo.u32 %i, %row, {SIDE}, %column; mad.wide.u32 %at, %i, 4, %at;
    st.global.f32 [%at], %sum; ret; }}"""


def seconds(launcher: ricci.Launcher, *args: object) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        launcher(*args)
        times.append(time.perf_counter() - start)
    return sorted(times)[1]


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def vector_add() -> None:
    kernel, largest = ricci.load(ADD)["add"], 1 << 24
    a, b = np.random.default_rng(0).random((2, largest), dtype="float32")
    c, rates = np.empty_like(a), {}
    for n in (1 << 18, 1 << 20, 1 << 22, largest):
        c.fill(np.nan)
        rates[n] = n / seconds(kernel.over(n), a, b, c, n) / 1e6
        print(f"vector add, {n:>10,} threads: {rates[n]:.1f} million a second")
        for at in range(0, n, 1 << 18):  # in parts, to keep the check out of the peak
            part = slice(at, at + (1 << 18))
            if not (c[part] == a[part] + b[part]).all():
                raise SystemExit("The vector add is wrong.")
    report_target("slowest vector add", min(rates.values()), 5, " million threads a second", at_least=True)
    report_target("time for each thread at 16M, over that at 256K", rates[1 << 18] / rates[largest], 1.25, "x")
    report_target("the whole process's peak memory beyond the arrays", (peak_bytes() - 3 * a.nbytes) / 1e6, 500, " MB")


def matmul() -> None:
    a, b = np.random.default_rng(1).standard_normal((2, SIDE, SIDE), dtype="float32")
    c = np.full_like(a, np.nan)
    taken = seconds(ricci.load(MATMUL)["matmul"][(SIDE // TILE,) * 2, (TILE, TILE)], a, b, c)
    np.testing.assert_allclose(c, a.astype("float64") @ b, atol=2e-4)
    report_target(f"{SIDE}x{SIDE}x{SIDE} tiled matmul", taken, 5, " s")


if __name__ == "__main__":
    print(f"The reference device, on {platform.machine()} with Python {platform.python_version()}. No GPU is used.")
    with ricci.device("cpu"):
        vector_add()
        matmul()
