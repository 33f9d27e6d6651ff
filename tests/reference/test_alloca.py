import numpy as np
import pytest
from support.kernels import from_cuda, from_ptx

import ricci

SOURCE = """
__noinline__ __device__ int sum(int count, int depth) {
    volatile int* values;
    asm volatile("alloca.u64 %0, %1; cvta.local.u64 %0, %0;" : "=l"(values) : "l"(count * sizeof(int)));
    for (int at = 0; at < count; at++) values[at] = at + depth;
    int total = depth ? sum(count, depth - 1) : 0;
    for (int at = 0; at < count; at++) total += values[at];
    return total;
}
KERNEL k(int* out, int count, int turns) {
    for (int turn = 0; turn < turns; turn++) out[threadIdx.x] += sum(count + threadIdx.x, 2);
}"""


def test_each_call_has_its_own_memory_and_frees_it(device):
    out = ricci.zeros(8, "int32")
    from_cuda(SOURCE)[1, 8](out, 10, 200)
    assert out.numpy().tolist() == [200 * (np.arange(count)[:, None] + [0, 1, 2]).sum() for count in range(10, 18)]


def test_alignment_and_restoring(device):
    out = ricci.zeros(3, "uint64")
    from_ptx("""alloca.u64 %d1, 3; stacksave.u64 %d2; alloca.u64 %d3, 5, 64; stackrestore.u64 %d2;
        alloca.u64 %d4, 5, 64;
        st.local.u8 [%d1], 7; st.local.u8 [%d4], 9; ld.local.u8 %d5, [%d1];
        st.global.v2.u64 [%d0], {%d3, %d4}; st.global.u64 [%d0+16], %d5;""")[1, 1](out)
    first, second, kept = out.numpy()
    assert (first % 64, first, kept) == (0, second, 7)


def test_too_much_is_a_fault(reference):
    with pytest.raises(ricci.CudaError, match="past the end of the memory of alloca"):
        from_cuda(SOURCE)[1, 1](ricci.zeros(1, "int32"), 2000, 1)
