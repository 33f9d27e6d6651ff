"""`ring_append` in Triton, which reads a kernel's source from its file."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import ricci

WARPS = 4
# Triton adds two scratch pointers to every kernel. This one uses neither.
SIGNATURE = "u64* ring, u64* offset, u64 size, u64 id, const u64* values, u64 count, void* scratch, void* profile"


@triton.jit
def append(ring, offset, size, id, values, count, BLOCK: tl.constexpr):
    start = tl.load(offset, volatile=True)
    for first in range(0, count + 1, BLOCK):
        index = first + tl.arange(0, BLOCK)
        word = tl.load(values + index - 1, (index > 0) & (index <= count))
        tl.store(ring + (start + index) % size, tl.where(index == 0, id, word), index <= count)
    tl.debug_barrier()
    # The same promise as the template's: a host that sees the new offset sees the words too.
    end = (start + count + 1) % size
    tl.store(offset, tl.inline_asm_elementwise("membar.sys; mov.b64 $0, $1;", "=l,l", [end], tl.int64, False, 1))


def compile_for(capability):
    types = {"ring": "*i64", "offset": "*i64", "size": "i64", "id": "i64", "values": "*i64", "count": "i64"}
    source = ASTSource(append, types | {"BLOCK": "constexpr"}, {"BLOCK": 32 * WARPS})
    target = GPUTarget("cuda", 10 * capability[0] + capability[1], 32)
    return triton.compile(source, target=target, options={"num_warps": WARPS})


def borrow():
    """A launcher for the function that Triton loads on torch's GPU, and what must outlive it."""
    compiled = compile_for(ricci.device().compute_capability)
    compiled._init_handles()
    kernel = ricci.Kernel.from_handle(compiled.function, SIGNATURE)
    return kernel.configure(1, 32 * WARPS, shared=compiled.metadata.shared), compiled
