// C = A B^T in float16, summed in float32. A block makes a 128 x 128 tile of C: one warpgroup fetches with TMA, and two
// multiply. The two blocks of a cluster need the same rows of B, so each fetches half of them for both.
#include <cuda.h>
#include <cuda_fp16.h>

#include <cuda/ptx>

namespace ptx = cuda::ptx;

constexpr int TILE = 128, HALF = 64, DEPTH = 64, STAGES = 3;

struct Stage {
    __half a[TILE][DEPTH], b[TILE][DEPTH];  // rows of 128 bytes, swizzled
};

struct Shared {
    Stage stages[STAGES];
    __half c[2][HALF][TILE];
    uint64_t full[STAGES], empty[STAGES];
};

__device__ void wait(uint64_t* barrier, int parity) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {}
}

// Tells wgmma where an operand starts, that groups of eight rows are 1024 bytes apart, and that the swizzle is 128.
__device__ uint64_t descriptor(const __half* start) {
    return (__cvta_generic_to_shared(start) & 0x3FFFF) >> 4 | 64ull << 32 | 1ull << 62;
}

#define EIGHT(d, i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ALL(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24), EIGHT(d, 32), EIGHT(d, 40), EIGHT(d, 48), EIGHT(d, 56)

__device__ void multiply(float (&sums)[64], const __half* a, const __half* b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, %64, %65, 1, 1, 1, 0, 0;"
        : ALL(sums)
        : "l"(descriptor(a)), "l"(descriptor(b)));
}

__device__ void fetch(Shared& shared, const CUtensorMap* a, const CUtensorMap* b, int steps) {
    int row = blockIdx.x * TILE, column = blockIdx.y * TILE, half = __clusterRelativeBlockRank() * HALF;
    for (int step = 0; step < steps; step++) {
        Stage& stage = shared.stages[step % STAGES];
        uint64_t* full = &shared.full[step % STAGES];
        wait(&shared.empty[step % STAGES], step / STAGES % 2 ^ 1);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full, sizeof(Stage));
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, stage.a, a, {step * DEPTH, row}, full);
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, stage.b[half], b,
                                  {step * DEPTH, column + half}, full, uint16_t(0b11));
    }
}

__device__ void compute(Shared& shared, const CUtensorMap* c, int steps, int group, int thread) {
    float sums[64] = {};
    for (int step = 0; step < steps; step++) {
        Stage& stage = shared.stages[step % STAGES];
        wait(&shared.full[step % STAGES], step / STAGES % 2);
        asm volatile("wgmma.fence.sync.aligned;" : ALL(sums)::"memory");
#pragma unroll
        for (int k = 0; k < DEPTH; k += 16) multiply(sums, &stage.a[group * HALF][k], &stage.b[0][k]);
        asm volatile("wgmma.commit_group.sync.aligned;");
        asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL(sums)::"memory");
        if (thread < 2) {  // both blocks write to this stage, so both must hear that it is free
            auto* empty = static_cast<uint64_t*>(__cluster_map_shared_rank(&shared.empty[step % STAGES], thread));
            ptx::mbarrier_arrive(ptx::sem_release, ptx::scope_cluster, ptx::space_cluster, empty);
        }
    }
#pragma unroll
    for (int i = 0; i < 64; i += 2) {
        int row = thread / 32 * 16 + thread % 32 / 4 + i % 4 * 4, column = i / 4 * 8 + thread % 4 * 2;
        reinterpret_cast<__half2&>(shared.c[group][row][column]) = __floats2half2_rn(sums[i], sums[i + 1]);
    }
    ptx::fence_proxy_async();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");
    if (thread == 0) {
        int row = blockIdx.x * TILE + group * HALF, column = blockIdx.y * TILE;
        ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, c, {column, row}, shared.c[group]);
        ptx::cp_async_bulk_commit_group();
        ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
    }
}

extern "C" __global__ void __launch_bounds__(384, 1)
    hopper_gemm(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
                const __grid_constant__ CUtensorMap c, int k) {
    extern __shared__ __align__(1024) Shared memory[];
    Shared& shared = *memory;
    int steps = (k + DEPTH - 1) / DEPTH, group = threadIdx.x / 128;
    if (threadIdx.x < STAGES) {
        ptx::mbarrier_init(&shared.full[threadIdx.x], 1);
        ptx::mbarrier_init(&shared.empty[threadIdx.x], 4);  // two warpgroups in each of two blocks
        ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __cluster_barrier_arrive(), __cluster_barrier_wait();
    if (group == 2) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x % 128 == 0) fetch(shared, &a, &b, steps);
        __cluster_barrier_arrive(), __cluster_barrier_wait();  // a block must outlive the other's writes to it
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        compute(shared, &c, steps, group, threadIdx.x % 128);
        __cluster_barrier_arrive(), __cluster_barrier_wait();
    }
}
