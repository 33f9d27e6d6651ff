"""The launch benchmark's kernel in Triton, which reads a kernel's source from its file."""

import triton
import triton.language as tl


@triton.jit
def add(a, b, out, n, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    inside = index < n
    tl.atomic_add(out + index, tl.load(a + index, inside) + tl.load(b + index, inside), inside, sem="relaxed")
