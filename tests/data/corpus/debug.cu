// Built with -G, which keeps every call and reaches memory through generic addresses.
#include "common.cuh"

struct Range {
  int low, high;
  __device__ void include(int value) { low = min(low, value), high = max(high, value); }
};

__device__ int lower_bound(const float* edges, int count, float value) {
  int first = 0;
  while (count > 0) {
    int half = count / 2;
    if (edges[first + half] < value) first += half + 1, count -= half + 1;
    else count = half;
  }
  return first;
}

__device__ Range warp_range(Range range) {
  for (int d = 16; d; d /= 2) {
    range.include(__shfl_xor_sync(FULL, range.low, d));
    range.include(__shfl_xor_sync(FULL, range.high, d));
  }
  return range;
}

// Eleven edges make twelve bins. `ranges` gets the lowest and highest bin of each warp.
KERNEL debug_bucketize(const float* x, const float* edges, int* counts, Range* ranges, int n) {
  __shared__ float near[11];
  if (threadIdx.x < 11) near[threadIdx.x] = edges[threadIdx.x];
  __syncthreads();
  int bin = lower_bound(WARP % 2 ? near : edges, 11, x[min(TID, n - 1)]);
  if (TID < n) atomicAdd(counts + bin, 1);
  Range range = warp_range({bin, bin});
  if (LANE == 0) ranges[TID / 32] = range;
}
