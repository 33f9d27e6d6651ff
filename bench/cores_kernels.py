"""The Triton kernels of cores.py."""

import triton
import triton.language as tl


@triton.jit
def matmul(a, b, c, N: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column, along = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :], tl.arange(0, STEP)
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, N, STEP):
        left, right = tl.load(a + row * N + start + along[None, :]), tl.load(b + (start + along[:, None]) * N + column)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(c + row * N + column, sums)


@triton.jit
def softmax(x, y, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at)
    weights = tl.exp(row - tl.max(row))
    tl.store(y + at, weights / tl.sum(weights))


@triton.jit
def attention(q, k, v, out, N: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """With one head for each row of the grid."""
    first, across = tl.program_id(0) * TILE, tl.program_id(1) * N * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = first + tl.arange(0, TILE)[:, None]
    queries = tl.load(q + row * WIDTH + across)
    top, total = tl.full((TILE,), -float("inf"), tl.float32), tl.zeros((TILE,), tl.float32)
    sums = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, N, TILE):
        key = start + tl.arange(0, TILE)
        at = key[:, None] * WIDTH + across
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * WIDTH**-0.5
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total, top = total * decay + tl.sum(weights, 1), higher
        sums = tl.dot(weights.to(tl.float16), tl.load(v + at), sums * decay[:, None])
    tl.store(out + row * WIDTH + across, sums / total[:, None])
