#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.cuh"

struct Moments {
  float mean, m2, count;
  __device__ void add(float x) {
    float delta = x - mean;
    count += 1, mean += delta / count, m2 += delta * (x - mean);
  }
  __device__ void merge(Moments other) {
    if (other.count == 0) return;
    float total = count + other.count, delta = other.mean - mean, share = other.count / total;
    mean += delta * share, m2 += other.m2 + delta * delta * count * share, count = total;
  }
};

KERNEL layernorm(const float4* __restrict__ x, const float4* __restrict__ gain, const float4* __restrict__ bias,
                 float4* __restrict__ y, float2* statistics, int quads, float epsilon) {
  __shared__ Moments part[32];
  x += blockIdx.x * quads, y += blockIdx.x * quads;
  Moments m = {0, 0, 0};
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    float4 v = x[i];
    m.add(v.x), m.add(v.y), m.add(v.z), m.add(v.w);
  }
  for (int d = 16; d; d /= 2)
    m.merge({__shfl_xor_sync(FULL, m.mean, d), __shfl_xor_sync(FULL, m.m2, d), __shfl_xor_sync(FULL, m.count, d)});
  if (LANE == 0) part[WARP] = m;
  __syncthreads();
  m = part[0];
  for (int w = 1; w < blockDim.x / 32; w++) m.merge(part[w]);
  float scale = rsqrtf(m.m2 / m.count + epsilon);
  if (threadIdx.x == 0) statistics[blockIdx.x] = {m.mean, scale};
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    float4 v = x[i], g = gain[i], b = bias[i];
    y[i] = {(v.x - m.mean) * scale * g.x + b.x, (v.y - m.mean) * scale * g.y + b.y,
            (v.z - m.mean) * scale * g.z + b.z, (v.w - m.mean) * scale * g.w + b.w};
  }
}

// A row to a warp. The input is first added into the residual stream.
KERNEL rmsnorm_bf16(const __nv_bfloat162* x, __nv_bfloat162* residual, const __nv_bfloat162* gain, __nv_bfloat162* y,
                    int rows, int pairs, float epsilon) {
  int row = blockIdx.x * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  float squares = 0;
  for (int i = row * pairs + threadIdx.x; i < (row + 1) * pairs; i += 32) {
    __nv_bfloat162 sum = __hadd2(x[i], residual[i]);
    residual[i] = sum;
    float2 v = __bfloat1622float2(sum);
    squares += v.x * v.x + v.y * v.y;
  }
  for (int d = 16; d; d /= 2) squares += __shfl_xor_sync(FULL, squares, d);
  float scale = rsqrtf(squares / (2 * pairs) + epsilon);
  for (int i = threadIdx.x; i < pairs; i += 32) {
    float2 v = __bfloat1622float2(residual[row * pairs + i]), g = __bfloat1622float2(__ldg(gain + i));
    y[row * pairs + i] = __floats2bfloat162_rn(v.x * scale * g.x, v.y * scale * g.y);
  }
}

// `positive` only ever holds small whole numbers, so the order of the atomics does not matter.
KERNEL hardswish_half2(const __half2* x, const __half2* scale, const __half2* bias, __half2* y, __half2* positive, int n,
                       int channels) {
  if (TID >= n) return;
  int c = TID % channels;
  __half2 v = __hfma2(x[TID], scale[c], bias[c]);
  __half2 gate = __hmin2(__hfma2_relu(v, __float2half2_rn(1.f / 6), __float2half2_rn(0.5f)), __float2half2_rn(1));
  y[TID] = __hmul2_rn(v, gate);
  atomicAdd(positive + c, __hgt2(v, __float2half2_rn(0)));
}

struct AdamOptions {
  float rate, beta1, beta2, epsilon, decay;
  int step;
};

KERNEL adam(float* weight, float* first, float* second, const __half* gradient, __half* copy, size_t n, AdamOptions o) {
  float fix1 = 1 - powf(o.beta1, o.step), fix2 = 1 - powf(o.beta2, o.step);
  for (size_t i = TID; i < n; i += gridDim.x * blockDim.x) {
    float g = __half2float(gradient[i]);
    if (!isfinite(g)) continue;
    float m = o.beta1 * first[i] + (1 - o.beta1) * g, v = o.beta2 * second[i] + (1 - o.beta2) * g * g;
    float w = weight[i] - o.rate * (m / fix1 / (sqrtf(v / fix2) + o.epsilon) + o.decay * weight[i]);
    first[i] = m, second[i] = v, weight[i] = w, copy[i] = __float2half(w);
  }
}

// A block of 8 by 8 threads makes a 16 by 16 tile.
KERNEL tiled_matmul(const float* __restrict__ a, const float* __restrict__ b, float* c, int m, int n, int k) {
  __shared__ float left[16][17];
  __shared__ __align__(8) float right[16][16];
  int tx = threadIdx.x, ty = threadIdx.y, top = blockIdx.y * 16, side = blockIdx.x * 16;
  float sum[2][2] = {};
  for (int start = 0; start < k; start += 16) {
    for (int i = ty * 8 + tx; i < 256; i += 64) {
      int r = i / 16, s = i % 16;
      left[r][s] = top + r < m && start + s < k ? a[(top + r) * k + start + s] : 0;
      right[r][s] = start + r < k && side + s < n ? b[(start + r) * n + side + s] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float2 pair = *(float2*)&right[i][2 * tx];
      for (int r = 0; r < 2; r++) {
        sum[r][0] = fmaf(left[2 * ty + r][i], pair.x, sum[r][0]);
        sum[r][1] = fmaf(left[2 * ty + r][i], pair.y, sum[r][1]);
      }
    }
    __syncthreads();
  }
  for (int r = 0; r < 2; r++)
    for (int s = 0; s < 2; s++) {
      int row = top + 2 * ty + r, column = side + 2 * tx + s;
      if (row < m && column < n) c[row * n + column] = sum[r][s];
    }
}
