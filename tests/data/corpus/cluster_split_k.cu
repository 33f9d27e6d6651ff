// C -= A B^T in tf32, for a narrow C. The blocks of a cluster split K, and add their parts in distributed shared memory.
#include <cooperative_groups.h>
#include <cuda_pipeline.h>

#include "hopper.cuh"

namespace cg = cooperative_groups;

constexpr int ROWS = 64, COLUMNS = 24, DEPTH = 64, SPLITS = 4;

// Without a swizzle, wgmma wants eight rows of 16 bytes next to each other.
template <int N>
DEVICE void fetch(float4 (&tile)[DEPTH / 4][N], const float* from, int rows, int start, int k) {
  for (int i = threadIdx.x; i < N * DEPTH / 4; i += blockDim.x) {
    int row = i / (DEPTH / 4), chunk = i % (DEPTH / 4);
    bool inside = row < rows && start + 4 * chunk < k;
    __pipeline_memcpy_async(&tile[chunk][row], inside ? from + row * k + start + 4 * chunk : from, 16, inside ? 0 : 16);
  }
  __pipeline_commit();
}

KERNEL __cluster_dims__(1, 1, SPLITS) cluster_split_k(const float* a, const float* b, float4* c, int m, int k) {
  __shared__ alignas(128) union {
    struct {
      float4 a[DEPTH / 4][ROWS], b[DEPTH / 4][COLUMNS];
    } in;
    float2 part[ROWS][COLUMNS / 2];
  } shared;
  cg::cluster_group cluster = cg::this_cluster();
  int first = blockIdx.x * ROWS, rank = cluster.block_rank();
  fetch(shared.in.a, a + first * k, m - first, rank * DEPTH, k);
  fetch(shared.in.b, b, COLUMNS, rank * DEPTH, k);
  __pipeline_wait_prior(0);
  fence_async();
  __syncthreads();
  float d[12] = {};
  pin(d), wgmma_fence();
#pragma unroll
  for (int chunk = 0; chunk < DEPTH / 4; chunk += 2)
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n24k8.f32.tf32.tf32"
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11}, %12, %13, 1, -1, 1;"
        : SUMS_4(d, 0), SUMS_4(d, 4), SUMS_4(d, 8)
        : "l"(descriptor(shared.in.a[chunk], NONE, ROWS * 16, 128)),
          "l"(descriptor(shared.in.b[chunk], NONE, COLUMNS * 16, 128)));
  wgmma_commit(), wgmma_wait<0>(), pin(d);
  __syncthreads();  // the parts overwrite the operands
#pragma unroll
  for (int i = 0; i < 6; i++) shared.part[WARP * 16 + LANE / 4 + i % 2 * 8][i / 2 * 4 + LANE % 4] = {d[2 * i], d[2 * i + 1]};
  cluster.sync();
  constexpr int SHARE = ROWS * COLUMNS / 4 / SPLITS;
  int at = rank * SHARE + threadIdx.x;
  if (threadIdx.x < SHARE && first + at / (COLUMNS / 4) < m) {
    float4 sum = c[first * (COLUMNS / 4) + at];
    for (int other = 0; other < cluster.num_blocks(); other++) {
      float4 part = cluster.map_shared_rank(reinterpret_cast<float4*>(shared.part), other)[at];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    __stcs(&c[first * (COLUMNS / 4) + at], sum);
  }
  cluster.sync();  // a block must outlive the others' reads of it
}
