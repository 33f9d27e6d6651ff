// Kernels that bend PTX's memory model, or use undefined values, as shipped code does. The comment gives each one's grid
// and block. The arrays are those of a PAIR.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "pair.cuh"

#define HARMLESS(name) extern "C" __global__ void name(int* a, int* b)

// 4 64
HARMLESS(threads_store_one_value) {
    __shared__ int scale;
    scale = a[3];
    if (a[T] % 2) b[0] = scale;
}

// 1 64
HARMLESS(threads_copy_one_value) {
    __shared__ int s[32];
    copy_async(s + T % 32, a + T % 32);
    RUN("cp.async.wait_all;");
    __syncthreads();
    b[T] = s[31 - T % 32];
}

// 4 32
HARMLESS(first_guess_of_compare_and_swap) {
    int seen = *b, guess;
    do guess = seen, seen = atomicCAS(b, guess, 3 * guess + a[T]);
    while (seen != guess);
}

// 4 32
HARMLESS(uncached_read_of_atomic_sum) {
    if (__ldcg(b) < a[T]) atomicMax(b, a[T]);
}

// 1 32
HARMLESS(volatile_lanes_in_step) {
    __shared__ volatile int s[48];
    s[T] = a[T], s[32 + T / 2] = 0;
    for (int step = 16; step; step /= 2) s[T] += s[T + step];
    if (T == 0) b[0] = s[0];
}

// 2 64
HARMLESS(fence_then_barrier_then_flag) {
    if (B == 1) {
        b[64 + T] = a[T];
        __threadfence(), __syncthreads();
        if (T == 0) store_relaxed(b, 1);
    } else {
        while (T == 0 && !load_relaxed(b)) {}
        __syncthreads(), __threadfence();
        b[128 + T] = b[127 - T];
    }
}

// 1 64
HARMLESS(write_then_return) {
    __shared__ int s[32];
    if (T >= a[32]) {
        s[T - 32] = T;
        return;
    }
    __syncthreads();
    b[T] = s[T];
}

// 1 128
HARMLESS(tiles_of_several_warps) {
    auto tile = cooperative_groups::tiled_partition<64>(cooperative_groups::this_thread_block());
    b[T] = cooperative_groups::reduce(tile, a[T], cooperative_groups::plus<int>());
}

// 1 64
HARMLESS(bytes_of_one_word) { ((char*)b)[T * 37 % 64] = T; }

// 4 32
HARMLESS(memory_from_malloc_is_reused) {
    int* own = (int*)malloc(8);
    own[a[0]] = T;
    b[32 * B + T] = own[a[0]];
    free(own);
}

struct __align__(16) Padded { double value; char tag; };

// 1 32
HARMLESS(padding_is_copied) {
    __shared__ Padded s[32];
    s[T].value = a[T], s[T].tag = 1;
    __syncwarp();
    ((int4*)b)[T] = ((int4*)s)[31 - T];
}

// 1 32
HARMLESS(unwritten_half_is_dropped) {
    __shared__ unsigned s[32];
    ((short*)s)[2 * T] = a[T];
    __syncwarp();
    unsigned both = s[31 - T];
    b[T] = (both & 0xffff) + (both << 16) + __byte_perm(both, 0, 0x4401);
}

// 1 32
HARMLESS(unwritten_bits_are_masked) {
    struct { unsigned low : 3, high : 20; } fields[4];
    fields[a[T] % 4].low = a[T];
    b[T] = fields[a[T + 4] % 4].low;
}

__device__ __noinline__ int pick(int first, int second, int which) { return which ? first : second; }

// 1 32
HARMLESS(unwritten_argument_is_dropped) {
    __shared__ int s[32];
    if (T < a[16]) s[T] = T;
    __syncwarp();
    b[T] = pick(s[a[T]], 5, T < 16);
}

// 1 32
HARMLESS(distance_between_arrays) {
    long long distance = b - a;
    asm("" : "+l"(distance));
    a[distance + T] = T;
}
