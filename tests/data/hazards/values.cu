// Unwritten values, barriers that PTX leaves undefined, and overruns that land in valid memory.
#include "pair.cuh"

// uninitialized 1 64: reaches a result
PAIR(edge_of_tile) {
    __shared__ int s[64];
    if (T < a[50]) s[T] = a[T];
    else if (!BUG) s[T] = 0;
    __syncthreads();
    b[T] = s[T] + s[63 - T];
}

// uninitialized 1 64: shared memory
PAIR(bins_not_cleared) {
    __shared__ int bins[8];
    if (!BUG && T < 8) bins[T] = 0;
    __syncthreads();
    atomicAdd(&bins[a[T] % 8], 1);
    __syncthreads();
    b[T] = bins[T % 8];
}

// A block of two warps reads the partial sums of 32.
// uninitialized 1 64: shared memory
PAIR(partial_sums_of_absent_warps) {
    __shared__ int partial[32];
    if (T % 32 == 0) partial[T / 32] = a[T];
    __syncthreads();
    int value = BUG || T % 32 < 2 ? partial[T % 32] : 0;
    for (int step = 16; step; step /= 2) value += __shfl_down_sync(ALL, value, step);
    if (T == 0) b[0] = value;
}

// Zero times an unwritten value may be a NaN.
// uninitialized 1 32: reaches a result
PAIR(masked_by_multiplying) {
    __shared__ float s[32];
    if (T < a[20]) s[T] = a[T];
    __syncwarp();
    float value = s[31 - T], weight = a[T] >= 12;
    b[T] = BUG ? value * weight : weight ? value : 0;
}

// uninitialized 1 32: reaches an address
PAIR(unwritten_index) {
    __shared__ int order[32];
    if (T < a[BUG ? 31 : 32]) order[T] = 31 - T;
    __syncwarp();
    b[order[T]] = T;
}

// uninitialized 1 32: reaches a branch
PAIR(unwritten_flag) {
    __shared__ volatile int found;
    if (!BUG && T == 0) found = 0;
    __syncwarp();
    if (a[T] < 0) found = 1;
    __syncwarp();
    if (found) atomicAdd(b, 1);
}

// uninitialized 1 32: local
PAIR(local_array_half_filled) {
    int counts[8];
    for (int i = 0; i < a[BUG ? 4 : 8]; i++) counts[i] = a[i];
    b[T] = counts[a[T] % 8];
}

// uninitialized 2 32 empty: make it with zeros
PAIR(sum_into_empty_array) { BUG ? atomicAdd(b + T, a[T]) : atomicExch(b + T, a[T]); }

// A product with beta = 0 must not read its output.
// uninitialized 1 32 empty: argument 2
PAIR(beta_times_empty_output) {
    float beta = a[0], *c = (float*)b;
    c[T] = BUG || beta ? a[T] + beta * c[T] : a[T];
}

// uninitialized 1 32 empty: argument 2
PAIR(empty_array_through_copy) {
    __shared__ int s[32];
    if (!BUG || T < 31) b[T] = T;
    __syncwarp();
    copy_async(s + T, b + T);
    RUN("cp.async.wait_all;");
    a[T] = s[T] + 1;
}

// Unwritten rows of A spoil only their own rows of the product.
// uninitialized 1 32: reaches a result
PAIR(unwritten_rows_of_product) {
    __shared__ int s[64];
    if (T < a[32]) s[T] = a[T];
    __syncwarp();
    float d[4] = {};
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(s[T]), "r"(s[T + 32]), "r"(0x3c003c00));
    b[T] = d[BUG ? 2 : 0];
}

// uninitialized 1 32: shuffled from a lane that took no part
PAIR(reduction_of_partial_warp) {
    unsigned mask = __ballot_sync(ALL, T < a[20]);
    if (T >= a[20]) return;
    int value = a[T];
    for (int step = 16; step; step /= 2) {
        int other = __shfl_down_sync(mask, value, step);
        if (BUG || T + step < 20) value += other;
    }
    if (T == 0) b[0] = value;
}

// uninitialized 1 16: shuffled from a lane that took no part
PAIR(block_smaller_than_warp) {
    int value = a[T];
    for (int step = BUG ? 16 : 8; step; step /= 2) value += __shfl_xor_sync(ALL, value, step);
    b[T] = value;
}

// A thread may return before a barrier, but not go on behind it.
// sync 1 64: skip it and go on
PAIR(barrier_in_branch) {
    if (!BUG && T >= a[32]) return;
    if (T < a[32]) __syncthreads();
    b[T] = T;
}

// sync 1 32: skip it and go on
PAIR(barrier_in_half_a_warp) {
    if (!BUG || T < a[16]) __syncthreads();
    b[T] = T;
}

// sync 1 64: same number of iterations
PAIR(barrier_in_uneven_loop) {
    int n = a[96], sum = 0;
#pragma unroll 1
    for (int i = T; i < (BUG ? n : 128); i += 64) {
        if (i < n) sum += a[i];
        __syncthreads();
    }
    b[T] = sum;
}

// sync 1 64: different instructions
PAIR(barrier_on_both_sides) {
    if (T < a[32]) {
        b[T] = 1;
        if (BUG) __syncthreads();
        atomicAdd(b + 64, 1);
    } else if (BUG) {
        RUN("bar.sync 0;");
    }
    if (!BUG) __syncthreads();
}

// sync 1 32: member mask
PAIR(lane_missing_from_mask) { b[T] = __shfl_sync(BUG ? 0xffff : ALL, a[T], 0); }

// sync 1 128: more warps can arrive than it counts
PAIR(barrier_count_too_small) {
    named_sync(BUG ? 1 : 1 + T / 64, 64);
    b[T] = T;
}

// sync 1 64 hangs: deadlock
PAIR(barrier_count_too_large) { named_sync(1, BUG ? 96 : 64); }

// sync 1 32 hangs: an mbarrier can never complete
PAIR(mbarrier_count_too_large) {
    __shared__ Mbarrier done;
    if (T == 0) init(&done, BUG ? 33 : 32);
    __syncthreads();
    arrive(&done);
    wait(&done, 0);
}

// With `neighbours`, a and b are the first two 64-element views of one array.
// bounds 1 96 neighbours: past the end of argument 1
PAIR(read_into_neighbour) {
    if (T < 64 + BUG) atomicAdd(b + 5, a[T]);
}

// bounds 1 64 neighbours: before the start of argument 2
PAIR(write_before_view) {
    if (T || BUG) b[T - 1] = T;
}

// bounds 1 16 neighbours: past the end of argument 1
PAIR(vector_past_view) { b[T + 32] = ((int4*)a)[T + BUG].x; }

// With `gaps`, b is the left 30 columns of a matrix that has 32.
// bounds 4 32 gaps: gap of that strided view
PAIR(write_into_gap) {
    if (T < (BUG ? 32 : 30) && 32 * B + T < 126) b[32 * B + T] = T;
}

// bounds 1 1 neighbours: past the end of argument 1
PAIR(bulk_store_past_view) {
    __shared__ __align__(128) int s[8];
    for (int i = 0; i < 8; i++) s[i] = i;
    proxy_fence();
    bulk_store(a + 60, s, BUG ? 32 : 16);
    RUN("cp.async.bulk.wait_group 0;");
}

// bounds 1 1: local array
PAIR(local_array_into_next) {
    int first[4], second[4];
    for (int i = 0; i < 4; i++) first[i] = second[i] = a[i];
    first[a[3 + BUG]] = 9, second[a[3 + BUG]] = 8;
    b[0] = first[a[1]] + second[a[2]];
}

// bounds 1 1: past the end of
PAIR(shared_array_into_next) {
    __shared__ int first[32], second[256];
    first[a[0]] = second[a[0]] = 1;
    first[a[BUG ? 100 : 31]] = 2;
    b[0] = first[a[0]] + second[a[0]];
}

// bounds 1 64: past the end of argument 2
PAIR(past_the_allocation) { b[4032 + T + BUG] = T; }
