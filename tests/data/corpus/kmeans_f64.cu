// The assignment step of k-means on the float64 tensor cores, written with libcu++ and cooperative groups.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>

#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda/pipeline>

#include "common.cuh"

#pragma nv_diag_suppress static_var_with_dynamic_init
namespace cg = cooperative_groups;

constexpr int WIDTH = 32, CENTERS = 8, BATCH = 32, STAGES = 2;

struct Choice {
  double score;
  int center;
};

// A point's score for a center is its squared distance, less its own squared length, plus the center's penalty.
KERNEL __launch_bounds__(64) kmeans_f64(const double* points, const double* all_centers, const double* penalties,
                                        int* labels, double* scores, int* counts, int batches) {
  __shared__ alignas(16) double tiles[STAGES][BATCH][WIDTH], centers[CENTERS][WIDTH], offsets[CENTERS];
  __shared__ cuda::barrier<cuda::thread_scope_block> loaded;
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, STAGES> state;
  auto block = cg::this_thread_block();
  auto warp = cg::tiled_partition<32>(block);
  auto quad = cg::tiled_partition<4>(warp);
  cg::invoke_one(block, [&] {
    init(&loaded, block.size());
    cuda::ptx::fence_proxy_async();
  });
  block.sync();
  cuda::memcpy_async(block, centers[0], all_centers, cuda::aligned_size_t<16>(sizeof centers), loaded);
  cg::memcpy_async(block, offsets, penalties, sizeof offsets);
  cg::wait(block);
  loaded.arrive_and_wait();
#pragma unroll 1
  for (int i = warp.meta_group_rank(); i < CENTERS; i += warp.meta_group_size()) {
    double x = centers[i][warp.thread_rank()], length = cg::reduce(warp, __dmul_rn(x, x), cg::plus<double>());
    if (warp.thread_rank() == 0) offsets[i] += length;
  }
  block.sync();
  auto pipeline = cuda::make_pipeline(block, &state);
  int g = quad.meta_group_rank(), t = quad.thread_rank(), row = warp.meta_group_rank() * 16 + g;
#pragma unroll 1
  for (int batch = 0, fetched = 0; batch < batches; batch++) {
#pragma unroll 1
    for (; fetched < batches && fetched < batch + STAGES; fetched++) {
      pipeline.producer_acquire();
      cuda::memcpy_async(block, tiles[fetched % STAGES][0], points + (blockIdx.x * batches + fetched) * BATCH * WIDTH,
                         cuda::aligned_size_t<16>(sizeof tiles[0]), pipeline);
      pipeline.producer_commit();
    }
    pipeline.consumer_wait();
    warp.sync();
    auto& tile = tiles[batch % STAGES];
    double d[4] = {};
#pragma unroll
    for (int k = 0; k < WIDTH; k += 8)
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
                   : "d"(tile[row][k + t]), "d"(tile[row + 8][k + t]), "d"(tile[row][k + t + 4]),
                     "d"(tile[row + 8][k + t + 4]), "d"(centers[g][k + t]), "d"(centers[g][k + t + 4]));
    pipeline.consumer_release();
    auto better = [](Choice a, Choice b) { return a.score < b.score || (a.score == b.score && a.center < b.center) ? a : b; };
    auto choose = [&](double even, double odd) {
      Choice mine = better({fma(-2., even, offsets[2 * t]), 2 * t}, {fma(-2., odd, offsets[2 * t + 1]), 2 * t + 1});
      return cg::reduce(quad, mine, better);
    };
    Choice upper = choose(d[0], d[1]), lower = choose(d[2], d[3]), best = t ? lower : upper;
    if (t < 2) {
      int point = (blockIdx.x * batches + batch) * BATCH + row + 8 * t;
      labels[point] = best.center, scores[point] = best.score;
      auto peers = cg::labeled_partition(cg::coalesced_threads(), best.center);
      if (peers.thread_rank() == 0)
        cuda::atomic_ref<int, cuda::thread_scope_device>(counts[best.center]).fetch_add(peers.size(), cuda::memory_order_relaxed);
    }
  }
}
