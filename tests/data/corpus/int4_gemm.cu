// Up to 16 rows of float16 times int4 weights, in the manner of Marlin. The weights are stored in the order of the
// fragments, with a scale for each 64 along K. Blocks split K, and add to C in the order that a lock gives.
#include <cuda_fp16.h>

#include "common.cuh"

constexpr int STAGES = 3, DEPTH = 64, COLUMNS = 64;

__device__ inline void copy_async(void* to, const void* from, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16; }" ::"r"(int(wanted)),
               "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}

// Puts a nibble into the mantissa of 1024, in both halves.
template <int MASK>
__device__ inline half2 splice(int q) {
  int bits;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(bits) : "r"(q), "n"(MASK), "n"(0x64006400), "n"((0xf0 & 0xcc) | 0xaa));
  return reinterpret_cast<half2&>(bits);
}

__device__ inline void multiply(float (&c)[4], const unsigned (&a)[4], int q, half scale) {
  half2 low = __hsub2(splice<0x000f000f>(q), __float2half2_rn(1032));
  half2 high = __hfma2(splice<0x00f000f0>(q), __float2half2_rn(0.0625), __float2half2_rn(-72));
  low = __hmul2(low, __half2half2(scale)), high = __hmul2(high, __half2half2(scale));
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(reinterpret_cast<unsigned&>(low)),
                 "r"(reinterpret_cast<unsigned&>(high)));
}

KERNEL __launch_bounds__(128)
    int4_gemm(const int4* a, const int4* weights, const int4* scales, half2* c, int* locks, int m, int n, int k) {
  extern __shared__ int4 memory[];
  int4 *a_tiles = memory, *weight_tiles = a_tiles + STAGES * 128, *scale_tiles = weight_tiles + STAGES * 128;
  int steps = k / DEPTH / gridDim.y, first = blockIdx.y * steps, row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  auto fetch = [&](int step) {
    if (step < steps) {
      int at = step % STAGES, group = first + step;
      // Rows past m stay as they are: they only reach sums that are never stored.
      copy_async(&a_tiles[at * 128 + row * 8 + (chunk ^ row % 8)], &a[row * (k / 8) + group * 8 + chunk], row < m);
      copy_async(&weight_tiles[at * 128 + threadIdx.x], &weights[(blockIdx.x * (k / DEPTH) + group) * 128 + threadIdx.x]);
      copy_async(&scale_tiles[at * 8 + chunk], &scales[group * (n / 8) + blockIdx.x * 8 + chunk], row == 0);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  for (int step = 0; step < STAGES - 1; step++) fetch(step);
  float sums[2][4] = {};
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
    __syncthreads();
    fetch(step + STAGES - 1);
    int at = step % STAGES;
    int4 packed = weight_tiles[at * 128 + threadIdx.x];
    const half* scale = reinterpret_cast<half*>(&scale_tiles[at * 8]) + WARP * 16 + LANE / 4;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      unsigned f[4], from = __cvta_generic_to_shared(&a_tiles[at * 128 + LANE % 16 * 8 + ((2 * i + LANE / 16) ^ LANE % 8)]);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(from) : "memory");
      int q = reinterpret_cast<int*>(&packed)[i];
      multiply(sums[0], f, q, scale[0]), multiply(sums[1], f, q >> 8, scale[8]);
    }
  }
  int* lock = &locks[blockIdx.x];
  if (threadIdx.x == 0) {
    int turn;
    do asm volatile("ld.global.acquire.gpu.b32 %0, [%1];" : "=r"(turn) : "l"(lock) : "memory");
    while (turn != blockIdx.y);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; i++) {
    int r = LANE / 4 + i % 2 * 8;
    if (r >= m) continue;
    half2* to = &c[(r * n + blockIdx.x * COLUMNS + WARP * 16 + i / 2 * 8) / 2 + LANE % 4];
    float2 before = blockIdx.y ? __half22float2(__ldcg(to)) : float2{};
    *to = __floats2half2_rn(before.x + sums[i / 2][i % 2 * 2], before.y + sums[i / 2][i % 2 * 2 + 1]);
  }
  __syncthreads();
  if (threadIdx.x == 0)
    asm volatile("fence.acq_rel.gpu;\nred.relaxed.gpu.global.add.s32 [%0], %1;" ::"l"(lock), "r"(1) : "memory");
}
