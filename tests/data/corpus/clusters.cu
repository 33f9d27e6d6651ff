// Blocks that share their shared memory.
#include <cooperative_groups.h>
#include <cuda.h>

#include <cuda/ptx>

#include "common.cuh"
namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

__device__ inline void wait(uint64_t* barrier, int parity) {
  while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, barrier, parity)) {}
}

// Each block of a cluster holds 16 of the bins.
KERNEL cluster_histogram(const int* x, int* counts, unsigned* places, int n) {
  __shared__ int bins[16];
  auto cluster = cg::this_cluster();
  int block = blockIdx.y * gridDim.x + blockIdx.x;
  if (threadIdx.x < 16) bins[threadIdx.x] = 0;
  cluster.sync();
  for (int i = block * blockDim.x + threadIdx.x; i < n; i += gridDim.x * gridDim.y * blockDim.x)
    atomicAdd(cluster.map_shared_rank(bins, x[i] / 16) + x[i] % 16, 1);
  cluster.sync();
  if (threadIdx.x < 16) atomicAdd(counts + cluster.block_rank() * 16 + threadIdx.x, bins[threadIdx.x]);
  if (threadIdx.x < 4) {
    int* other = cluster.map_shared_rank(bins, threadIdx.x);
    places[block * 4 + threadIdx.x] = cluster.query_shared_rank(other) + 10 * cluster.block_rank() +
                                      100 * cluster.block_index().y + 1000 * cg::this_grid().cluster_rank() +
                                      10000 * __isClusterShared(other) + 100000 * __isCtaShared(other);
  }
}

// Values go round a ring of four blocks, by each of the asynchronous ways in turn.
KERNEL __cluster_dims__(4) cluster_ring(const int* x, int* y, int* total) {
  __shared__ alignas(16) int inbox[4][64];
  __shared__ uint64_t barriers[4];
  auto cluster = cg::this_cluster();
  int t = threadIdx.x, next = (cluster.block_rank() + 1) % 4;
  auto far = [&](auto* pointer) { return cluster.map_shared_rank(pointer, next); };
  inbox[1][t] = 1000, inbox[3][t] = t;
  if (t < 4) {
    ptx::mbarrier_init(&barriers[t], 1);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barriers[t], 256);
  }
  ptx::fence_proxy_async();
  cluster.sync();
  ptx::st_async(far(&inbox[0][t]), x[TID], far(&barriers[0]));
  wait(&barriers[0], 0);
  ptx::red_async(ptx::op_add, far(&inbox[1][63 - t]), inbox[0][t], far(&barriers[1]));
  wait(&barriers[1], 0);
  ptx::fence_proxy_async();
  if (t == 0) ptx::cp_async_bulk(ptx::space_cluster, ptx::space_shared, far(inbox[2]), inbox[1], 256, far(&barriers[2]));
  wait(&barriers[2], 0);
  if (t == 0)
    ptx::cp_reduce_async_bulk(ptx::space_cluster, ptx::space_shared, ptx::op_max, far(inbox[3]), inbox[2], 256, far(&barriers[3]));
  wait(&barriers[3], 0);
  y[TID] = inbox[3][t];
  if (t == 0) {
    ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, total, inbox[3], 256);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
  }
  cluster.sync();
}

// Block 0 sends a row to three of four blocks, and block 3 a tile to all. Each adds its multiple of both to one tile.
KERNEL cluster_multicast(const float* row, const __grid_constant__ CUtensorMap in, const __grid_constant__ CUtensorMap out) {
  __shared__ alignas(1024) float tile[8][16], bias[16];
  __shared__ uint64_t barrier;
  auto cluster = cg::this_cluster();
  int t = threadIdx.x, rank = cluster.block_rank(), top = blockIdx.x / 4 * 8;
  if (t < 16) bias[t] = 0;
  if (t == 0) {
    ptx::mbarrier_init(&barrier, 1);
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &barrier, 512 + 64 * (rank != 0));
  }
  ptx::fence_proxy_async();
  cluster.sync();
  if (t == 0 && rank == 0) ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, bias, row, 64, &barrier, uint16_t(0b1110));
  if (t == 0 && rank == 3) ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &in, {0, top}, &barrier, uint16_t(15));
  wait(&barrier, 0);
  tile[t / 16][t % 16] = (tile[t / 16][t % 16] + bias[t % 16]) * (rank + 1);
  ptx::fence_proxy_async();
  __syncthreads();
  if (t == 0) {
    ptx::cp_reduce_async_bulk_tensor(ptx::space_global, ptx::space_shared, ptx::op_add, &out, {0, top}, tile);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group(ptx::n32_t<0>());
  }
  cluster.sync();
}
