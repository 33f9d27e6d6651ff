// A fused perceptron, built with -G: fragments live in local memory, and every wmma operation is behind a call.
#include <mma.h>

#include <cassert>

#include "common.cuh"

using namespace nvcuda::wmma;

constexpr int WIDTH = 32, PITCH = WIDTH + 8, ROWS = 32;
using Sums = fragment<accumulator, 32, 8, 16, float>;

// The input is in global memory for the first layer, and in shared memory after that.
__device__ __noinline__ Sums layer(const half* input, int pitch, const half* weights) {
  Sums sums;
  fill_fragment(sums, 0.f);
  for (int k = 0; k < WIDTH; k += 16) {
    fragment<matrix_a, 32, 8, 16, half, row_major> a;
    fragment<matrix_b, 32, 8, 16, half, col_major> b;
    load_matrix_sync(a, input + k, pitch);
    load_matrix_sync(b, weights + k, WIDTH);
    mma_sync(sums, a, b, sums);
  }
  return sums;
}

__device__ __noinline__ void leaky_relu(Sums& sums) {
  for (int i = 0; i < sums.num_elements; i++) sums.x[i] = fmaxf(sums.x[i], 0.125f * sums.x[i]);
}

// The output is transposed.
KERNEL debug_mlp(const half* x, const half* weights, float* y, int layers) {
  __shared__ alignas(32) half hidden[ROWS][PITCH];
  __shared__ alignas(32) float staged[WIDTH / 8][ROWS][8];
  assert(blockDim.x == 32 * WIDTH / 8);
  const half* input = x + blockIdx.x * ROWS * WIDTH;
  for (int i = 0; i < layers; i++) {
    Sums sums = layer(input, i ? PITCH : WIDTH, weights + (i * WIDTH + WARP * 8) * WIDTH);
    if (i == layers - 1) {
      store_matrix_sync(y + (WARP * 8 * gridDim.x + blockIdx.x) * ROWS, sums, gridDim.x * ROWS, mem_col_major);
      break;
    }
    leaky_relu(sums);
    store_matrix_sync(staged[WARP][0], sums, 8, mem_row_major);
    __syncthreads();
    for (int j = 0; j < 8; j++) hidden[LANE][WARP * 8 + j] = __float2half(staged[WARP][LANE][j]);
    __syncthreads();
    input = hidden[0];
  }
}
