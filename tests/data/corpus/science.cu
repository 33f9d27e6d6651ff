#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include "common.cuh"
namespace cg = cooperative_groups;

// For the center, a face, an edge and a corner, then a source term. The host sets them.
__constant__ float coefficients[5];

// 27 points with clamped borders, in blocks of 8 by 4 by 3 threads.
KERNEL stencil_3d(const float* __restrict__ in, float* out, int nx, int ny, int nz) {
  __shared__ float tile[5][6][10];
  int x0 = blockIdx.x * 8, y0 = blockIdx.y * 4, z0 = blockIdx.z * 3;
  int tx = threadIdx.x, ty = threadIdx.y, tz = threadIdx.z;
  auto clamp = [](int v, int size) { return min(max(v, 0), size - 1); };
  for (int i = (tz * 4 + ty) * 8 + tx; i < 300; i += 96) {
    int x = i % 10, y = i / 10 % 6, z = i / 60;
    tile[z][y][x] = in[(clamp(z0 + z - 1, nz) * ny + clamp(y0 + y - 1, ny)) * nx + clamp(x0 + x - 1, nx)];
  }
  __syncthreads();
  if (x0 + tx >= nx || y0 + ty >= ny || z0 + tz >= nz) return;
  float sum = coefficients[4];
#pragma unroll 1
  for (int z = 0; z < 3; z++)
    for (int y = 0; y < 3; y++)
      for (int x = 0; x < 3; x++)
        sum = fmaf(coefficients[abs(x - 1) + abs(y - 1) + abs(z - 1)], tile[tz + z][ty + y][tx + x], sum);
  out[((z0 + tz) * ny + y0 + ty) * nx + x0 + tx] = sum;
}

struct __align__(16) Body {
  double x, y, z, mass;
};

// Takes one Body of shared memory for each thread.
KERNEL nbody(const Body* bodies, double3* velocities, Body* moved, int n, double dt, double softening) {
  extern __shared__ Body near[];
  Body me = bodies[min(TID, n - 1)];
  double3 pull = {0, 0, 0};
  for (int start = 0; start < n; start += blockDim.x) {
    int count = min((int)blockDim.x, n - start);
    if (threadIdx.x < count) near[threadIdx.x] = bodies[start + threadIdx.x];
    __syncthreads();
    for (int j = 0; j < count; j++) {
      double dx = near[j].x - me.x, dy = near[j].y - me.y, dz = near[j].z - me.z;
      double inverse = rsqrt(dx * dx + dy * dy + dz * dz + softening), f = near[j].mass * inverse * inverse * inverse;
      pull.x += f * dx, pull.y += f * dy, pull.z += f * dz;
    }
    __syncthreads();
  }
  if (TID >= n) return;
  double3 v = velocities[TID];
  v.x += dt * pull.x, v.y += dt * pull.y, v.z += dt * pull.z;
  velocities[TID] = v, moved[TID] = {me.x + dt * v.x, me.y + dt * v.y, me.z + dt * v.z, me.mass};
}

// Eight threads to a row. `reach` is each row's greatest distance from the diagonal.
KERNEL csr_matvec(const int* starts, const int* columns, const float* values, const float* __restrict__ x, float* y,
                  int* reach, int rows) {
  auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  int row = blockIdx.x * tile.meta_group_size() + tile.meta_group_rank();
  if (row >= rows) return;
  float sum = 0;
  int farthest = -1;
  for (int i = starts[row] + tile.thread_rank(); i < starts[row + 1]; i += tile.size())
    sum = fmaf(values[i], x[columns[i]], sum), farthest = max(farthest, abs(columns[i] - row));
  sum = cg::reduce(tile, sum, cg::plus<float>());
  farthest = cg::reduce(tile, farthest, cg::greater<int>());
  if (tile.thread_rank() == 0) y[row] = sum, reach[row] = farthest;
}

// Bounds from directed rounding, as interval arithmetic uses them.
KERNEL intervals(const float* left, const float* right, float* narrow, double* wide, long long* whole, int n) {
  if (TID >= n) return;
  float a = left[TID], b = right[TID];
  double p = __ddiv_rd(a, 3), q = __ddiv_ru(b, 7);
  float singles[] = {__fadd_rd(a, b), __fadd_ru(a, b), __fmul_rd(a, b),      __fmul_ru(a, b),
                     __fdiv_rz(a, b), __frcp_ru(b),    __fsqrt_rd(fabsf(a)), __fmaf_ru(a, b, a),
                     __double2float_rd(p), __double2float_ru(p), __ll2float_rz((long long)__float_as_int(a) * 1000003)};
  double doubles[] = {__dadd_rd(p, q), __dmul_ru(p, q), __fma_rz(p, q, p), __dsqrt_ru(fabs(q))};
  long long integers[] = {__float2int_rd(a), __float2uint_ru(b), __double2ll_rn(p)};
  for (int i = 0; i < 11; i++) narrow[i * n + TID] = singles[i];
  for (int i = 0; i < 4; i++) wide[i * n + TID] = doubles[i];
  for (int i = 0; i < 3; i++) whole[i * n + TID] = integers[i];
}
