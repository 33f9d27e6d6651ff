"""Triton and Gluon kernels of the kind that train a transformer."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton_kernels import KERNELS, kernel

TYPES = "*fp16 *fp16 *fp16 *fp16 *fp32 *fp32 *fp32 *fp16 *fp16 i32 fp32"


@kernel(TYPES, 4, "q k v do log_sums deltas dq dk dv n", {"num_stages": 2}, TILE=64, WIDTH=32)
def t_attention_backward(q, k, v, do, log_sums, deltas, dq, dk, dv, n, scale, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Causal. A program owns a tile of keys, and adds its part of dq atomically. `log_sums` are in base 2."""
    first = tl.program_id(0) * TILE
    key, across = first + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    keys, values = tl.load(k + key * WIDTH + across, key < n, 0.0), tl.load(v + key * WIDTH + across, key < n, 0.0)
    q_at = tl.make_block_ptr(q, (WIDTH, n), (1, WIDTH), (0, first), (WIDTH, TILE), (0, 1))
    do_at = tl.make_block_ptr(do, (n, WIDTH), (WIDTH, 1), (first, 0), (TILE, WIDTH), (1, 0))
    key_sums, value_sums = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(first, n, TILE):
        row = start + tl.arange(0, TILE)
        queries = tl.load(q_at, boundary_check=(1,), padding_option="zero")
        slopes = tl.load(do_at, boundary_check=(0,), padding_option="zero")
        weights = tl.exp2(tl.dot(keys, queries) * (scale * 1.44269504) - tl.load(log_sums + row, row < n, 0.0)[None, :])
        weights = tl.where(key <= row[None, :], weights, 0.0)
        value_sums += tl.dot(weights.to(tl.float16), slopes)
        ds = weights * (tl.dot(values, tl.trans(slopes)) - tl.load(deltas + row, row < n, 0.0)[None, :])
        ds = ds.to(tl.float16)
        key_sums += tl.dot(ds, tl.trans(queries))
        part = tl.dot(tl.trans(ds), keys) * scale
        tl.atomic_add(dq + row[:, None] * WIDTH + across, part, row[:, None] < n, sem="relaxed")
        q_at, do_at = tl.advance(q_at, (0, TILE)), tl.advance(do_at, (TILE, 0))
    tl.store(dk + key * WIDTH + across, key_sums * scale, key < n)
    tl.store(dv + key * WIDTH + across, value_sums, key < n)


TYPES = "tensordesc<fp8e4nv[128,64]> tensordesc<u8[32,32]> tensordesc<fp32[128,32]> *u8 *u8 i32 i32 i32"


@kernel(TYPES, 8, "a_scales b_scales k", {"num_stages": 4}, ROWS=128, COLUMNS=32, STEP=64)
def t_matmul_microscaled(
    a, b, c, a_scales, b_scales, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr
):
    """c += a @ b.T, for MXFP8 times MXFP4. Persistent, with tensor maps from the host."""
    across = tl.cdiv(n, COLUMNS)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * across, tl.num_programs(0), flatten=True):
        top, left = tile // across * ROWS, tile % across * COLUMNS
        row, column = (top + tl.arange(0, ROWS)[:, None]) % m, (left + tl.arange(0, COLUMNS)[:, None]) % n
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, k, STEP):
            group = start // 32 + tl.arange(0, STEP // 32)[None, :]
            x, x_scales = a.load([top, start]), tl.load(a_scales + row * (k // 32) + group)
            y, y_scales = b.load([left, start // 2]), tl.load(b_scales + column * (k // 32) + group)
            sums = tl.dot_scaled(x, x_scales, "e4m3", y.T, y_scales, "e2m1", sums)
        c.atomic_add([top, left], sums)


@gluon.jit
def fetch_rows(x, dy, xs, dys, full, empty, steps, STAGES: gl.constexpr):
    for step in range(steps):
        at = step % STAGES
        mbarrier.wait(empty.index(at), step // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(at), x.block_type.nbytes + dy.block_type.nbytes)
        tma.async_copy_global_to_shared(x, [step * 32, gl.program_id(0) * 64], full.index(at), xs.index(at))
        tma.async_copy_global_to_shared(dy, [step * 32, 0], full.index(at), dys.index(at))


@gluon.jit
def multiply_rows(dw, xs, dys, full, empty, steps, STAGES: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16])
    sums = hopper.warpgroup_mma_init(gl.zeros((64, 16), gl.float32, layout))
    for step in range(steps):
        at = step % STAGES
        mbarrier.wait(full.index(at), step // STAGES & 1)
        sums = hopper.warpgroup_mma(xs.index(at).permute((1, 0)), dys.index(at), sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(0, deps=(sums,)))
        gl.thread_barrier()  # one thread arrives for all
        mbarrier.arrive(empty.index(at))
    staged = gl.allocate_shared_memory(gl.float32, [64, 16], dw.layout, hopper.warpgroup_mma_wait(0, deps=(sums,)))
    hopper.fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(dw, [gl.program_id(0) * 64, 0], staged)
    tma.store_wait(0)


@gluon.jit
def sum_rows(db, dys, full, empty, steps, STAGES: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [2, 1], [1, 0])
    sums = gl.zeros((32, 16), gl.float32, layout)
    for step in range(steps):
        at = step % STAGES
        mbarrier.wait(full.index(at), step // STAGES & 1)
        sums += dys.index(at).load(layout).to(gl.float32)
        hopper.fence_async_shared()
        gl.thread_barrier()
        mbarrier.arrive(empty.index(at))
    gl.store(db + gl.arange(0, 16, gl.SliceLayout(0, layout)), gl.sum(sums, 0), gl.program_id(0) == 0)


@gluon.jit
def t_gluon_weight_gradient(x, dy, dw, db, n, STAGES: gl.constexpr):
    """dw = x.T @ dy and db = dy.sum(0). Four warps multiply, two add, and one fetches."""
    xs = gl.allocate_shared_memory(x.dtype, [STAGES, 32, 64], x.layout)
    dys = gl.allocate_shared_memory(dy.dtype, [STAGES, 32, 16], dy.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=2)
    hopper.fence_async_shared()
    steps = gl.cdiv(n, 32)
    gl.warp_specialize(
        [
            (multiply_rows, (dw, xs, dys, full, empty, steps, STAGES)),
            (sum_rows, (db, dys, full, empty, steps, STAGES)),
            (fetch_rows, (x, dy, xs, dys, full, empty, steps, STAGES)),
        ],
        [2, 1],
        [40, 40],
    )


TYPES = [
    f"tensordesc<{dtype}{box},{gl.NVMMASharedLayout.get_default_for(box, dtype)!r}>"
    for dtype, box in ((gl.bfloat16, [32, 64]), (gl.bfloat16, [32, 16]), (gl.float32, [64, 16]))
]
KERNELS["t_gluon_weight_gradient"] = (
    t_gluon_weight_gradient,
    [*TYPES, "*fp32", "i32"],
    {"num_warps": 4, "maxnreg": 128},
    ["db"],
    {"STAGES": 3},
)
