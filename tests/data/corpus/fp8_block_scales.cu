// A persistent fp8 GEMM in the manner of DeepGEMM. A has a scale for each 1 x 128 and B for each 128 x 128, so every
// step's product is scaled and added outside the tensor cores. The two blocks of a cluster share their tile of A.
#include <cuda_bf16.h>

#include "hopper.cuh"

constexpr int TILE = 64, DEPTH = 128, STAGES = 3;

struct Shared {
  uint8_t a[STAGES][TILE * DEPTH], b[STAGES][TILE * DEPTH];
  __nv_bfloat16 c[TILE * TILE];
  float a_scales[STAGES][TILE];
  Barrier full[STAGES], empty[STAGES];
};

struct Ring {
  int at = 0, phase = 0;
  DEVICE void operator++() {
    if (++at == STAGES) at = 0, phase ^= 1;
  }
};

DEVICE void cluster_sync() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

KERNEL __cluster_dims__(2) __launch_bounds__(160)
    fp8_block_scales(MAP a, MAP b, MAP a_scales, const float* b_scales, MAP c, int m, int n, int k) {
  Shared& shared = aligned_shared<Shared>();
  int across = n / TILE, tiles = (m + TILE - 1) / TILE * across, steps = k / DEPTH;
  if (threadIdx.x == 128) {
    for (int i = 0; i < STAGES; i++) shared.full[i].init(1), shared.empty[i].init(2 * 4);
    fence_async();
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  cluster_sync();
  Ring ring;
  if (WARP == 4) {
    if (elect_one())
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
#pragma unroll 1
        for (int step = 0; step < steps; step++, ++ring) {
          int row = tile / across * TILE;
          Barrier& full = shared.full[ring.at];
          shared.empty[ring.at].wait(ring.phase ^ 1);
          if (__clusterRelativeBlockRank() == 0)
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                ".L2::cache_hint [%0], [%1, {%4, %5}], [%2], %3, %6;" ::"r"(address(shared.a[ring.at])),
                "l"(&a), "r"(address(&full)), "h"(uint16_t(3)), "r"(step * DEPTH), "r"(row), "l"(EVICT_NORMAL) : "memory");
          load_tile(shared.a_scales[ring.at], a_scales, full, row, step);
          load_tile(shared.b[ring.at], b, full, step * DEPTH, tile % across * TILE);
          full.expect(2 * TILE * DEPTH + sizeof shared.a_scales[0]);
        }
  } else {
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      int column = tile % across * TILE;
      float sums[32] = {}, part[32];
#pragma unroll 1
      for (int step = 0; step < steps; step++, ++ring) {
        float b_scale = __ldg(b_scales + column / 128 * steps + step);
        shared.full[ring.at].wait(ring.phase);
        const float* mine = &shared.a_scales[ring.at][WARP * 16 + LANE / 4];
        float scales[2] = {mine[0] * b_scale, mine[8] * b_scale};
        __syncwarp();
        pin(part), wgmma_fence();
#pragma unroll
        for (int i = 0; i < DEPTH; i += 32)
          WGMMA_64("m64n64k32.f32.e4m3.e4m3", "1, 1", part, descriptor(shared.a[ring.at] + i, BYTES_128, 0, 1024),
                   descriptor(shared.b[ring.at] + i, BYTES_128, 0, 1024), i);
        wgmma_commit(), pin(part), wgmma_wait<0>(), pin(part);
        if (LANE < 2) shared.empty[ring.at].arrive_at(LANE);
#pragma unroll
        for (int i = 0; i < 32; i++) sums[i] = fmaf(scales[i / 2 % 2], part[i], sums[i]);
      }
      uint32_t pairs[16];
#pragma unroll
      for (int i = 0; i < 16; i++)
        reinterpret_cast<__nv_bfloat162&>(pairs[i]) = __float22bfloat162_rn({sums[2 * i], sums[2 * i + 1]});
      // The store of the tile before may still be reading.
      if (threadIdx.x == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      __syncwarp(), named_sync(1, 128);
      store_swizzled(shared.c, pairs);
      fence_async(), named_sync(1, 128);
      if (threadIdx.x == 0)
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];\ncp.async.bulk.commit_group;" ::
                     "l"(&c), "r"(address(shared.c)), "r"(column), "r"(tile / across * TILE) : "memory");
    }
    if (threadIdx.x == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
  cluster_sync();  // a block must outlive the other's arrivals
}
