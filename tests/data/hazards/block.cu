// Races between the threads of one block.
#include "pair.cuh"

// race 1 64: Put __syncthreads()
PAIR(read_after_write) {
    __shared__ int s[64];
    s[T] = a[T];
    if (!BUG) __syncthreads();
    b[T] = s[63 - T];
}

// The writer happens to run first here, so the answer is right.
// race 1 64: Put __syncthreads()
PAIR(broadcast) {
    __shared__ int s;
    if (T == 0) s = a[7];
    __syncwarp();
    if (!BUG) __syncthreads();
    b[T] = s;
}

// race 1 64: Put __syncthreads()
PAIR(write_after_read) {
    __shared__ int s[64];
    s[T] = a[T];
    __syncthreads();
    int other = s[63 - T];
    if (!BUG) __syncthreads();
    s[T] = other;
    __syncthreads();
    b[T] = s[T ^ 1];
}

// race 1 64: Both threads write one place
PAIR(write_after_write) {
    __shared__ int s[64];
    s[BUG ? T / 2 : T] = a[T];
    __syncthreads();
    b[T] = s[T / 2];
}

// The tile of a matrix product. All its values are the same, which must not hide the race.
// race 1 64: end of the loop
PAIR(end_of_loop) {
    __shared__ int s[64];
    int sum = 0;
#pragma unroll 1
    for (int k = 0; k < a[3]; k++) {
        s[T] = a[1];
        __syncthreads();
        sum += s[63 - T];
        if (!BUG) __syncthreads();
    }
    b[T] = sum;
}

// race 1 128: Put __sync
PAIR(tree_reduction) {
    __shared__ int s[128];
    s[T] = a[T];
    __syncthreads();
    for (int step = 64; step; step /= 2) {
        if (T < step) s[T] += s[T + step];
        if (!BUG || step < 64) __syncthreads();
    }
    if (T == 0) b[0] = s[0];
}

// The last steps of a reduction, as they were written before Volta.
// race 1 32: Put __syncwarp()
PAIR(lanes_in_step) {
    __shared__ int s[64];
    s[T] = a[T], s[T + 32] = 0;
    __syncwarp();
    for (int step = 16; step; step /= 2) {
        int other = s[T + step];
        if (!BUG) __syncwarp();
        s[T] += other;
        __syncwarp();
    }
    b[T] = s[T];
}

// race 1 32: Put __syncwarp()
PAIR(shuffle_is_no_barrier) {
    __shared__ int s[32];
    s[T] = a[T];
    int other = __shfl_xor_sync(ALL, T, 1);
    if (!BUG) __syncwarp();
    b[T] = s[other];
}

// race 1 32: Put __syncwarp()
PAIR(half_a_warp) {
    __shared__ int s[32];
    s[T] = a[T];
    __syncwarp(!BUG ? ALL : T < 16 ? 0xffff : 0xffff0000);
    b[T] = s[31 - T];
}

// race 1 64: Put __syncthreads()
PAIR(warp_barrier_for_block) {
    __shared__ int s[2];
    if (T % 32 == 0) s[T / 32] = a[T];
    BUG ? __syncwarp() : __syncthreads();
    b[T] = s[0] + s[1];
}

// Two block reductions in a row share their scratch space, as in many layer norms.
// race 1 64: Put __sync
PAIR(scratch_used_twice) {
    __shared__ int partial[2];
    int value = a[T];
    for (int pass = 0; pass < 2; pass++) {
        int sum = __reduce_add_sync(ALL, value);
        if (T % 32 == 0) partial[T / 32] = sum;
        __syncthreads();
        value -= (partial[0] + partial[1]) / 64;
        if (!BUG) __syncthreads();
    }
    b[T] = value;
}

// race 1 64: Put __sync
PAIR(scan_in_place) {
    __shared__ int s[64];
    s[T] = a[T];
    for (int step = 1; step < 64; step *= 2) {
        __syncthreads();
        int other = T >= step ? s[T - step] : 0;
        if (!BUG) __syncthreads();
        s[T] += other;
    }
    b[T] = s[T];
}

// race 1 64: shared memory
PAIR(histogram_without_atomics) {
    __shared__ int bins[8];
    if (T < 8) bins[T] = 0;
    __syncthreads();
    if (BUG) bins[a[T] % 8]++;
    else atomicAdd(&bins[a[T] % 8], 1);
    __syncthreads();
    b[T] = bins[T % 8];
}

// race 1 64: Only one of the two is atomic
PAIR(histogram_cleared_late) {
    __shared__ int bins[8];
    if (T < 8) bins[T] = 0;
    if (!BUG) __syncthreads();
    atomicAdd(&bins[a[T] / 8], 1);
    __syncthreads();
    b[T] = bins[T % 8];
}

// race 1 64: Only one of the two is atomic
PAIR(histogram_read_early) {
    __shared__ int bins[8];
    if (T < 8) bins[T] = 0;
    __syncthreads();
    atomicAdd(&bins[a[T] % 8], 1);
    if (!BUG) __syncthreads();
    if (T >= 56) b[T] = bins[T % 8];
}

// Neighbouring bytes are no race, but a word over them is.
// race 1 64: shared memory
PAIR(word_over_bytes) {
    __shared__ union { char bytes[64]; int words[16]; } s;
    s.bytes[T] = a[T];
    if (!BUG) __syncthreads();
    if (T == 63) b[0] = s.words[a[2]];
}

// race 1 64: shared memory
PAIR(bit_fields) {
    __shared__ unsigned flags[2];
    if (T < 2) flags[T] = 0;
    __syncthreads();
    if (BUG) flags[T / 32] |= (a[T] & 1) << T % 32;
    else atomicOr(&flags[T / 32], (a[T] & 1) << T % 32);
    __syncthreads();
    b[T] = flags[T % 2];
}

// race 1 64: global memory
PAIR(global_within_block) {
    b[T] = a[T];
    if (!BUG) __syncthreads();
    a[64 + T] = b[63 - T];
}

// race 1 64: Put __syncthreads()
PAIR(fence_is_no_barrier) {
    __shared__ int s[64];
    s[T] = a[T];
    BUG ? __threadfence_block() : __syncthreads();
    b[T] = s[T ^ 32];
}

// race 1 96: shared memory
PAIR(named_barrier_leaves_writer_out) {
    __shared__ int s[96];
    s[T] = a[T];
    if (!BUG) named_sync(1, 96);
    else if (T >= 32) named_sync(1, 64);
    if (T >= 64) b[T] = s[T - 64];
}

// race 1 64: shared memory
PAIR(arrival_before_write) {
    __shared__ int s[32];
    if (T < 32) {
        if (BUG) named_arrive(1, 64);
        s[T] = a[T];
        if (!BUG) named_arrive(1, 64);
    } else {
        named_sync(1, 64);
        b[T] = s[T - 32];
    }
}

// race 1 64: shared memory
PAIR(flag_in_shared_memory) {
    __shared__ int data;
    __shared__ volatile int ready;
    if (T == 0) ready = 0;
    __syncthreads();
    if (T == 32) {
        data = a[5];
        if (!BUG) __threadfence_block();
        ready = 1;
    } else if (T == 0) {
        while (!ready) {}
        __threadfence_block();
        b[0] = data;
    }
}

// race 1 64: shared memory
PAIR(matrix_load_before_barrier) {
    __shared__ __align__(16) int s[64];
    s[T] = a[T];
    if (!BUG) __syncthreads();
    int value;
    PTX("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(value) : "r"(at(s + T % 8 * 4)));
    b[T] = value;
}

// race 1 64: Use an atomic
PAIR(counting_without_an_atomic) {
    if (BUG) b[a[T] % 7]++;
    else atomicAdd(&b[a[T] % 7], 1);
}

// race 1 128: Put __syncthreads()
PAIR(scan_step_in_place) {
    __shared__ int s[128];
    s[T] = a[T];
    __syncthreads();
    int left = T ? s[T - 1] : 0;
    if (!BUG) __syncthreads();
    s[T] += left;
    __syncthreads();
    b[T] = s[127 - T];
}
