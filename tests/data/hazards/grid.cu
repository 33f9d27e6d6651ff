// Races between blocks, between launches, and in clusters.
#include "pair.cuh"

// race 2 32: Blocks run in no order
PAIR(blocks_share_output) { b[(BUG ? 0 : 32 * B) + T] = a[32 * B + T]; }

// race 4 32: Blocks run in no order
PAIR(sum_without_atomic) {
    int sum = __reduce_add_sync(ALL, a[32 * B + T]);
    if (T == 0 && BUG) b[0] += sum;
    if (T == 0 && !BUG) atomicAdd(b, sum);
}

// race 4 1: Blocks run in no order
PAIR(stencil_in_place) { (BUG ? a : b)[B] = a[B] + a[B + 1]; }

// Block 0 clears the sum that all blocks add to.
// race 4 32: Only one of the two is atomic
PAIR(sum_cleared_by_first_block) {
    if (BUG && B == 0 && T == 0) b[0] = 0;
    __syncthreads();
    atomicAdd(b, a[T]);
}

// race 4 32: Only one of the two is atomic
PAIR(total_read_while_added_to) {
    if (T == 0) atomicAdd(b, 1);
    if (T == 0) b[1 + B] = BUG ? b[a[0]] : load_relaxed(b);
}

// race 2 32: The scope .cta does not include both threads
PAIR(atomic_of_block_scope) { BUG ? atomicAdd_block(b, a[T]) : atomicAdd(b, a[T]); }

// race 2 1: release it
PAIR(flag_not_released) {
    if (B == 1) {
        b[1] = a[9];
        BUG ? store_relaxed(b, 1) : store_release(b, 1);
    } else {
        while (!load_acquire(b)) {}
        b[2] = b[1];
    }
}

// race 2 1: without acquiring
PAIR(flag_not_acquired) {
    if (B == 0) {
        b[1] = a[9];
        store_release(b, 1);
    } else {
        while (!(BUG ? load_relaxed(b) : load_acquire(b))) {}
        b[2] = b[1];
    }
}

// race 2 1: Use .gpu
PAIR(fence_of_block_scope) {
    if (B == 0) {
        b[1] = a[9];
        BUG ? __threadfence_block() : __threadfence();
        atomicExch(b, 1);
    } else {
        while (!atomicAdd(b, 0)) {}
        __threadfence();
        b[2] = b[1];
    }
}

// race 2 1: global memory
PAIR(fence_after_flag) {
    if (B == 0) {
        b[1] = a[9];
        if (!BUG) __threadfence();
        store_relaxed(b, 1);
        if (BUG) __threadfence();
    } else {
        while (!load_acquire(b)) {}
        b[2] = b[1];
    }
}

// race 2 1: Only one of the two is atomic
PAIR(flag_set_by_plain_store) {
    if (B == 0 && BUG) b[0] = 1;
    if (B == 0 && !BUG) store_relaxed(b, 1);
    while (B == 1 && !load_relaxed(b)) {}
}

// Thread 0 raises the flag for the whole block, without waiting for it.
// race 2 64: global memory
PAIR(flag_before_block_is_done) {
    if (B == 0) {
        b[64 + T] = a[T];
        __threadfence();
        if (!BUG) __syncthreads();
        if (T == 0) store_relaxed(b, 1);
    } else {
        while (!load_acquire(b)) {}
        b[128 + T] = b[64 + T];
    }
}

// Thread 0 waits for the flag, and the rest of its block does not wait for thread 0.
// race 2 64: global memory
PAIR(only_leader_waits) {
    if (B == 0) {
        b[64 + T] = a[T];
        __syncthreads();
        if (T == 0) store_release(b, 1);
    } else {
        while (T == 0 && !load_acquire(b)) {}
        if (!BUG) __syncthreads();
        b[128 + T] = b[64 + T];
    }
}

// race 4 32: release it
PAIR(last_block_adds_up) {
    __shared__ bool is_last;
    if (T == 0) {
        b[8 + B] = a[B];
        if (!BUG) __threadfence();
        is_last = atomicInc((unsigned*)b, 99) == 3;
    }
    __syncthreads();
    if (is_last && T < 4) atomicAdd(b + 1, b[8 + T]);
    if (is_last && T == 0) b[0] = 0;
}

// The lock of a well-known textbook has neither fence.
// race 3 1: release it
PAIR(lock_not_released) {
    while (atomicCAS(b, 0, 1)) {}
    __threadfence();
    b[1] += a[B];
    if (!BUG) __threadfence();
    atomicExch(b, 0);
}

// race 3 1: without acquiring
PAIR(lock_not_acquired) {
    while (atomicCAS(b, 0, 1)) {}
    if (!BUG) __threadfence();
    b[1] += a[B];
    __threadfence();
    atomicExch(b, 0);
}

// race 2 1: global memory
PAIR(two_locks_for_one_sum) {
    int* lock = b + (BUG ? B : 0);
    while (atomicCAS(lock, 0, 1)) {}
    __threadfence();
    b[2] += a[B + 1];
    __threadfence();
    atomicExch(lock, 0);
}

// As in a split-K product whose lock is given up before the other warps have stored their sums.
// race 3 64: global memory
PAIR(lock_left_before_barrier) {
    while (T == 0 && atomicCAS(b, 0, 1)) {}
    __threadfence();
    __syncthreads();
    b[64 + T] += a[T] + 1;
    __threadfence();
    if (!BUG) __syncthreads();
    if (T == 0) store_release(b, 0);
}

// race 3 32: global memory
PAIR(grid_barrier_by_hand) {
    b[64 + 32 * B + T] = a[T];
    __syncthreads();
    if (T == 0) {
        if (!BUG) __threadfence();
        atomicAdd(b, 1);
        while (load_acquire(b) < 3) {}
    }
    __syncthreads();
    a[64 + 32 * B + T] = b[64 + 32 * ((B + 1) % 3) + T];
}

// race 2 1: ld.global.nc
PAIR(read_only_load_of_fresh_data) {
    if (B == 0) {
        b[64] = a[9];
        store_release(b, 1);
    } else {
        int* data = b + 63;
        while (!load_acquire(b)) {}
        data += load_acquire(b);
        b[2] = BUG ? __ldg(data) : *data;
    }
}

template <typename Type> __device__ Type* in_block(Type* own, int rank) {
    return (Type*)__cluster_map_shared_rank(own, rank);
}

// race 2 32 cluster: the cluster's barrier
PAIR(remote_read_too_early) {
    __shared__ int s[32];
    cluster_sync();
    s[T] = a[T];
    BUG ? __syncthreads() : cluster_sync();
    b[32 * B + T] = in_block(s, 1 - B)[T];
    cluster_sync();
}

// race 2 32 cluster: has exited
PAIR(owner_exits_first) {
    __shared__ int s[32];
    s[T] = a[T];
    cluster_sync();
    b[32 * B + T] = in_block(s, 1 - B)[T];
    if (!BUG) cluster_sync();
}

// Here the reader happens to run first.
// race 2 32 cluster: Synchronize the cluster last
PAIR(owner_may_exit_first) {
    __shared__ int s[32];
    s[T] = a[T];
    cluster_sync();
    if (B == 1) b[T] = in_block(s, 0)[T];
    if (!BUG) RUN("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
}

// race 2 32 cluster: shared memory of the cluster's block
PAIR(relaxed_cluster_arrival) {
    __shared__ int s[32];
    s[T] = a[T];
    if (BUG) RUN("barrier.cluster.arrive.relaxed; barrier.cluster.wait;");
    else cluster_sync();
    b[32 * B + T] = in_block(s, 1 - B)[T];
    cluster_sync();
}

// race 2 32 cluster: shared memory of the cluster's block
PAIR(remote_bins_cleared_late) {
    __shared__ int bins[32];
    cluster_sync();
    bins[T] = 0;
    BUG ? __syncthreads() : cluster_sync();
    atomicAdd(in_block(bins, 0) + T, a[T]);
    cluster_sync();
    b[32 * B + T] = bins[T];
}

// race 1 32 dependent: griddepcontrol.wait
PAIR(read_before_grid_wait) {
    int early = BUG ? a[T] : 0;
    RUN("griddepcontrol.wait;");
    b[T] = BUG ? early + 1 : a[T] + 1;
    RUN("griddepcontrol.launch_dependents;");
}

// race 1 64 dependent: griddepcontrol.wait
PAIR(one_warp_skips_grid_wait) {
    if (T < 32) RUN("griddepcontrol.wait;");
    if (!BUG) __syncthreads();
    b[T] = a[T] + 1;
}

// The second launch swaps the arrays, and with `streams` it gets raw addresses and another stream.
// stream 1 32 streams: Make the second stream wait
PAIR(stream_reads_result) { b[T] = a[BUG ? T : T + 32] + 1; }

// stream 1 32 streams: Make the second stream wait
PAIR(streams_share_counter) {
    int* counter = a < b ? a : b;
    if (T == 0 && BUG) *counter += 1;
    if (T == 0 && !BUG) atomicAdd(counter, 1);
}
