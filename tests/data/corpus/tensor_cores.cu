// Products of one warp: wmma through its C++ interface, and mma.sync fed by cp.async and ldmatrix.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include "common.cuh"
using namespace nvcuda::wmma;

// d = relu(a b + c), a tile for each warp. `a` is row-major, and `b` column-major.
template <int M, int N, int K, typename Element, typename In, typename Out>
__device__ void tiles(const In* a, const In* b, const Out* c, Out* d, int n, int k) {
  int row = blockIdx.x * M, column = WARP * N;
  fragment<matrix_a, M, N, K, Element, row_major> left;
  fragment<matrix_b, M, N, K, Element, col_major> right;
  fragment<accumulator, M, N, K, Out> sums;
  load_matrix_sync(sums, c + row * n + column, n, mem_row_major);
  for (int at = 0; at < k; at += K) {
    load_matrix_sync(left, a + row * k + at, k);
    load_matrix_sync(right, b + column * k + at, k);
    if constexpr (K == 8)
      for (auto& each : left.x) each = __float_to_tf32(each);
    mma_sync(sums, left, right, sums);
  }
  for (auto& each : sums.x) each = each > Out(0) ? each : Out(0);
  store_matrix_sync(d + row * n + column, sums, n, mem_row_major);
}

KERNEL wmma_f16(const half* a, const half* b, const half* c, half* d, int n, int k) { tiles<16, 16, 16, half>(a, b, c, d, n, k); }
KERNEL wmma_bf16(const nv_bfloat16* a, const nv_bfloat16* b, const float* c, float* d, int n, int k) {
  tiles<8, 32, 16, nv_bfloat16>(a, b, c, d, n, k);
}
KERNEL wmma_tf32(const float* a, const float* b, const float* c, float* d, int n, int k) {
  tiles<16, 16, 8, precision::tf32>(a, b, c, d, n, k);
}
KERNEL wmma_int8(const signed char* a, const signed char* b, const int* c, int* d, int n, int k) {
  tiles<32, 8, 16, signed char>(a, b, c, d, n, k);
}

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// c[32, 32] = a[32, k] b[k, 32], through three stages. The last step is partial, and filled with zeros.
KERNEL mma_pipeline(const half* a, const half* b, half* c, int k) {
  __shared__ alignas(16) half left[3][32][24], right[3][16][40], out[32][40];
  int t = threadIdx.x, steps = (k + 15) / 16, row = WARP / 2 * 16, column = WARP % 2 * 16;
  auto fetch = [&](int step) {
    int along = step * 16 + (t < 64 ? t % 2 * 8 : (t - 64) / 4);
    const half* from = along >= k ? a : t < 64 ? a + t / 2 * k + along : b + along * 32 + t % 4 * 8;
    half* to = t < 64 ? &left[step % 3][t / 2][t % 2 * 8] : &right[step % 3][(t - 64) / 4][t % 4 * 8];
    if (step < steps)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(along < k ? 16 : 0));
    asm volatile("cp.async.commit_group;");
  };
  float sums[2][4] = {};
  fetch(0), fetch(1);
  for (int step = 0; step < steps; step++) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    fetch(step + 2);
    unsigned x[4], y[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(&left[step % 3][row + LANE % 16][LANE / 16 * 8])));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(y[0]), "=r"(y[1]), "=r"(y[2]), "=r"(y[3])
                 : "r"(shared_address(&right[step % 3][LANE % 16][column + LANE / 16 * 8])));
    for (int j = 0; j < 2; j++)
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                   : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
                   : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[2 * j]), "r"(y[2 * j + 1]));
  }
  half2 pairs[4];
  for (int i = 0; i < 4; i++) pairs[i] = __floats2half2_rn(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
  auto words = reinterpret_cast<unsigned*>(pairs);
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(&out[row + LANE % 16][column + LANE / 16 * 8])),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
  __syncthreads();
  reinterpret_cast<uint4*>(c)[t] = *reinterpret_cast<uint4*>(&out[t / 4][t % 4 * 8]);
}
