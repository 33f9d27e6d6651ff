"""A Triton function for the tests of operators."""

import triton
import triton.language as tl


@triton.jit
def scale(x, a, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, a * tl.load(x + i, i < n), i < n)
