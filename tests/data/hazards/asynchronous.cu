// Races with copies and products that run beside the threads.
#include "pair.cuh"

// race 1 32: cp.async.wait_group
PAIR(copy_not_waited_for) {
    __shared__ int s[32];
    copy_async(s + T, a + T);
    RUN("cp.async.commit_group;");
    if (!BUG) RUN("cp.async.wait_group 0;");
    __syncthreads();
    b[T] = s[T];
}

// race 1 32: cp.async.wait_group
PAIR(copy_not_committed) {
    __shared__ int s[32];
    copy_async(s + T, a + T);
    if (!BUG) RUN("cp.async.commit_group;");
    RUN("cp.async.wait_group 0;");
    b[T] = s[T];
}

// race 1 32: cp.async.wait_group
PAIR(one_group_too_few) {
    __shared__ int s[3][32];
    for (int stage = 0; stage < 3; stage++) {
        copy_async(s[stage] + T, a + 32 * stage + T);
        RUN("cp.async.commit_group;");
    }
    if (BUG) RUN("cp.async.wait_group 2;");
    else RUN("cp.async.wait_group 1;");
    b[T] = s[1][T];
    RUN("cp.async.wait_group 0;");
}

// race 1 64: Threads that do not wait need a barrier
PAIR(barrier_before_wait) {
    __shared__ int s[64];
    copy_async(s + T, a + T);
    if (BUG) __syncthreads();
    RUN("cp.async.wait_all;");
    if (!BUG) __syncthreads();
    b[T] = s[T % 32];
}

// race 1 64: Issue the copy only after a barrier
PAIR(prefetch_over_tile_in_use) {
    __shared__ int s[64];
    int sum = 0;
    for (int k = 0; k < 2; k++) {
        copy_async(s + T, a + 64 * k + T);
        RUN("cp.async.wait_all;");
        __syncthreads();
        sum += s[63 - T];
        if (!BUG) __syncthreads();
    }
    b[T] = sum;
}

// The epilogue reuses the stages while the last prefetch is still under way.
// race 1 32: cp.async.wait_group
PAIR(epilogue_over_prefetch) {
    __shared__ int s[32];
    copy_async(s + T, a + T);
    if (!BUG) RUN("cp.async.wait_all;");
    __syncthreads();
    s[31 - T] = T;
    __syncthreads();
    b[T] = s[T];
}

#define STAGE_AND_MBARRIER(count)           \
    __shared__ __align__(128) int s[64];    \
    __shared__ Mbarrier full;               \
    if (T == 0) init(&full, count);         \
    proxy_fence();                          \
    __syncthreads()

// race 1 64: copy's mbarrier
PAIR(only_issuer_waits) {
    STAGE_AND_MBARRIER(1);
    if (T == 0) expect(&full, 256), bulk_load(s, a, 256, &full);
    if (T == 0 || !BUG) wait(&full, 0);
    b[T] = s[T];
}

// race 1 64: right parity
PAIR(wrong_parity) {
    STAGE_AND_MBARRIER(1);
    for (int k = 0; k < 2; k++) {
        if (T == 0) expect(&full, 256), bulk_load(s, a + 64 * k, 256, &full);
        wait(&full, BUG ? 0 : k);
        b[64 * k + T] = s[T];
        __syncthreads();
    }
}

// race 1 64: all its bytes expected
PAIR(too_few_bytes_expected) {
    STAGE_AND_MBARRIER(1);
    if (T == 0) expect(&full, BUG ? 128 : 256), bulk_load(s, a, 128, &full), bulk_load(s + 32, a + 32, 128, &full);
    wait(&full, 0);
    b[T] = s[T];
}

// race 1 64: shared memory
PAIR(mbarrier_used_before_barrier) {
    __shared__ Mbarrier done;
    if (T == 0) init(&done, 64);
    __syncwarp();
    if (!BUG) __syncthreads();
    arrive(&done);
    wait(&done, 0);
}

// race 1 64: Issue the copy only after a barrier
PAIR(stage_freed_before_read) {
    __shared__ Mbarrier empty;
    if (T == 0) init(&empty, 32);
    STAGE_AND_MBARRIER(1);
    for (int k = 0; k < 2 && T == 32; k++) {
        if (k) wait(&empty, 0);
        expect(&full, 128), bulk_load(s, a + 32 * k, 128, &full);
    }
    for (int k = 0; k < 2 && T < 32; k++) {
        wait(&full, k);
        if (BUG) arrive(&empty);
        b[32 * k + T] = s[T];
        if (!BUG) arrive(&empty);
    }
}

// race 1 64: shared memory
PAIR(one_lane_arrives_for_its_warp) {
    STAGE_AND_MBARRIER(1);
    if (T < 32) s[T] = a[T];
    if (!BUG) __syncwarp();
    if (T == 0) arrive(&full);
    if (T >= 32) wait(&full, 0), b[T] = s[T - 32];
}

// race 1 64: shared memory
PAIR(relaxed_arrival) {
    STAGE_AND_MBARRIER(32);
    if (T < 32) s[T] = a[T];
    if (T < 32 && BUG) PTX("mbarrier.arrive.relaxed.cta.shared.b64 _, [%0];" :: "r"(at(&full)));
    if (T < 32 && !BUG) arrive(&full);
    if (T >= 32) wait(&full, 0), b[T] = s[T - 32];
}

// race 1 64: cp.async.wait_group
PAIR(arrival_does_not_cover_copies) {
    STAGE_AND_MBARRIER(64);
    copy_async(s + T, a + T);
    if (!BUG) PTX("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(at(&full)));
    arrive(&full);
    wait(&full, 0);
    b[T] = s[63 - T];
}

// race 1 64: shared memory
PAIR(arrival_of_copies_does_not_cover_stores) {
    STAGE_AND_MBARRIER(64);
    if (T < 60) copy_async(s + T, a + T);
    else s[T] = 0;
    if (T < 60 || BUG) PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(at(&full)));
    else arrive(&full);
    wait(&full, 0);
    b[T] = s[63 - T];
}

// race 1 64: fence.proxy.async
PAIR(store_without_proxy_fence) {
    __shared__ __align__(128) int s[64];
    s[T] = a[T];
    if (!BUG) proxy_fence();
    __syncthreads();
    if (T == 0) { bulk_store(b, s, 256); RUN("cp.async.bulk.wait_group 0;"); }
}

// race 1 64: fence.proxy.async
PAIR(proxy_fence_in_one_thread) {
    __shared__ __align__(128) int s[64];
    s[T] = a[T];
    if (T == 0 || !BUG) proxy_fence();
    __syncthreads();
    if (T == 0) { bulk_store(b, s, 256); RUN("cp.async.bulk.wait_group 0;"); }
}

// race 1 64: fence.proxy.async
PAIR(proxy_fence_for_wrong_space) {
    STAGE_AND_MBARRIER(1);
    b[T] = a[T];
    if (BUG) RUN("fence.proxy.async.shared::cta;");
    else RUN("fence.proxy.async.global;");
    __syncthreads();
    if (T == 0) expect(&full, 256), bulk_load(s, b, 256, &full);
    wait(&full, 0);
    b[64 + T] = s[T];
}

// race 1 64: wait_group.read
PAIR(store_source_rewritten) {
    __shared__ __align__(128) int s[64];
    for (int k = 0; k < 2; k++) {
        s[T] = a[64 * k + T];
        proxy_fence();
        __syncthreads();
        if (T == 0) bulk_store(b + 64 * k, s, 256);
        if (T == 0 && (k || !BUG)) RUN("cp.async.bulk.wait_group.read 0;");
        __syncthreads();
    }
}

// race 1 4: when its block has exited
PAIR(exit_before_store_has_read) {
    __shared__ __align__(128) int s[4];
    s[T] = a[T];
    proxy_fence();
    __syncthreads();
    if (T == 0) bulk_store(b, s, 16);
    if (!BUG) RUN("cp.async.bulk.wait_group.read 0;");
}

// race 2 1: without .read
PAIR(flag_before_store_lands) {
    __shared__ __align__(128) int s[4];
    if (B == 0) {
        for (int i = 0; i < 4; i++) s[i] = a[i];
        proxy_fence();
        bulk_store(b + 4, s, 16);
        if (BUG) RUN("cp.async.bulk.wait_group.read 0;");
        else RUN("cp.async.bulk.wait_group 0;");
        store_release(b, 1);
    } else {
        while (!load_acquire(b)) {}
        b[1] = b[5];
    }
}

// race 1 128: fence.proxy.async
PAIR(product_without_proxy_fence) {
    __shared__ __align__(128) int s[64];
    float d[4] = {};
    if (T < 64) s[T] = a[T];
    if (!BUG) proxy_fence();
    __syncthreads();
    start_product(d, s), finish_product(d);
    b[T] = d[0];
}

// race 1 160: wgmma.wait_group
PAIR(stage_freed_before_product_ends) {
    STAGE_AND_MBARRIER(1);
    float d[4] = {};
    if (T == 128) expect(&full, 256), bulk_load(s, a, 256, &full);
    wait(&full, 0);
    if (T < 128) {
        start_product(d, s);
        if (BUG) named_arrive(1, 160);
        finish_product(d);
        if (!BUG) named_arrive(1, 160);
        b[T] = d[0];
    } else {
        named_sync(1, 160);
        if (T == 128) expect(&full, 256), bulk_load(s, a + 64, 256, &full), wait(&full, 1);
    }
}

// One warpgroup's epilogue reuses a tile that the other still multiplies.
// race 1 256: shared memory
PAIR(epilogue_over_other_warpgroup) {
    __shared__ __align__(128) int s[64];
    float d[4] = {};
    if (T < 64) s[T] = a[T];
    proxy_fence();
    __syncthreads();
    start_product(d, s), finish_product(d);
    if (!BUG) __syncthreads();
    if (T >= 192) s[T - 192] = d[0];
    __syncthreads();
    b[T] = s[T % 64];
}

// race 2 64 cluster: shared memory of the cluster's block 1
PAIR(multicast_over_neighbours_stage) {
    STAGE_AND_MBARRIER(1);
    for (int k = 0; k < 2; k++) {
        if (T == 0) expect(&full, 256);
        if (k == 0 || !BUG) cluster_sync();
        if (T == 0 && B == 0)
            PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                "[%0], [%1], 256, [%2], 3;" :: "r"(at(s)), "l"(a + 64 * k), "r"(at(&full)));
        wait(&full, k);
        b[128 * B + 64 * k + T] = s[T];
        __syncthreads();
    }
    cluster_sync();
}
