"""The Triton kernels of the corpus that use tensor cores. Each is compiled in several ways."""

import triton.language as tl
from triton_kernels import kernel


def matmul(a, b, c, m, n, k, SUMS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    """c = a @ b.T"""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column, along = tl.arange(0, TILE)[None, :], tl.arange(0, STEP)
    sums = tl.zeros((TILE, TILE), SUMS)
    for start in range(0, k, STEP):
        left = tl.load(a + row * k + start + along[None, :], (row < m) & (start + along[None, :] < k), 0.0)
        right = tl.load(b + column * k + start + along[:, None], (column < n) & (start + along[:, None] < k), 0.0)
        sums = tl.dot(left, right, sums, out_dtype=SUMS)
    tl.store(c + row * n + column, sums, (row < m) & (column < n))


MATMULS = {
    "f16": ("*fp16 *fp16 *fp16", tl.float16),
    "tf32": ("*fp32 *fp32 *fp32", tl.float32),
    "int8": ("*i8 *i8 *i32", tl.int32),
    "fp8": ("*fp8e4nv *fp8e5 *fp32", tl.float32),
}
for label, (pointers, sums) in MATMULS.items():
    for target in (89 if label == "fp8" else 80, 90):
        options = {"name": f"t_matmul_{label}_sm{target}", "target": target}
        kernel(f"{pointers} i32 i32 i32", 4, "a b c n k", options, SUMS=sums, TILE=64, STEP=32)(matmul)


def attention(q, k, v, out, n, scale, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """Causal, with a running softmax."""
    first = tl.program_id(0) * TILE
    row, across = first + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + row * WIDTH + across, row < n, 0.0)
    top, total = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, first + TILE, TILE):
        key = start + tl.arange(0, TILE)
        at, inside = key[:, None] * WIDTH + across, key[:, None] < n
        scores = tl.dot(queries, tl.trans(tl.load(k + at, inside, 0.0))) * scale
        scores = tl.where(key[None, :] <= row, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total, top = total * decay + tl.sum(weights, 1), higher
        sums = tl.dot(weights.to(queries.dtype), tl.load(v + at, inside, 0.0), sums * decay[:, None])
    tl.store(out + row * WIDTH + across, sums / total[:, None], row < n)


for target, pointer in ((80, "*fp16"), (90, "*bf16")):
    options = {"name": f"t_attention_sm{target}", "target": target}
    kernel(f"{pointer} " * 4 + "i32 fp32", 4, "q k v out", options, TILE=64, WIDTH=32)(attention)


def matmul_by_maps(a, b, c, m, n, k, SPECIALIZED: tl.constexpr, TILE: tl.constexpr):
    """c = a @ b, with tensor maps that the kernel makes."""
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [TILE, 32])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [32, TILE])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [TILE, TILE])
    row, sums = tl.program_id(0) * TILE, tl.zeros((TILE, TILE), tl.float32)
    for start in tl.range(0, k, 32, warp_specialize=SPECIALIZED):
        sums = tl.dot(left.load([row, start]), right.load([start, 0]), sums)
    out.store([row, 0], sums.to(c.dtype.element_ty))


for name, is_specialized in (("t_matmul_maps", False), ("t_matmul_specialized", True)):
    kernel("*bf16 *bf16 *bf16 i32 i32 i32", 4, "a b c", {"name": name}, SPECIALIZED=is_specialized, TILE=128)(
        matmul_by_maps
    )

options = {"name": "t_matmul_cluster", "num_ctas": 2}
kernel("*fp16 *fp16 *fp32 i32 i32 i32", 4, "a b c n k", options, SUMS=tl.float32, TILE=128, STEP=32)(matmul)
