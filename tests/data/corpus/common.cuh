#pragma once
#define KERNEL extern "C" __global__ void
#define TID (int)(blockIdx.x * blockDim.x + threadIdx.x)
#define LANE (int)(threadIdx.x % 32)
#define WARP (int)(threadIdx.x / 32)
#define FULL 0xffffffffu
typedef unsigned long long u64;

__device__ inline unsigned warp_inclusive_sum(unsigned v) {
  for (int d = 1; d < 32; d *= 2) {
    unsigned below = __shfl_up_sync(FULL, v, d);
    if (LANE >= d) v += below;
  }
  return v;
}
