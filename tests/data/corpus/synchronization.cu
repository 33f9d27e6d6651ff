#include <cooperative_groups.h>

#include <cuda/atomic>

#include "common.cuh"
namespace cg = cooperative_groups;

// Blocks of 64 threads. Tiles are handed out by ticket, so a block only waits for blocks that have started.
KERNEL lookback_scan(const unsigned* in, unsigned* out, u64* status, unsigned* tickets, int n) {
  using Status = cuda::atomic_ref<u64, cuda::thread_scope_device>;
  constexpr u64 PARTIAL = 1ull << 32, COMPLETE = 2ull << 32;
  __shared__ unsigned ticket, totals[2], offset;
  if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1);
  __syncthreads();
  int tile = ticket, i = tile * 64 + threadIdx.x;
  unsigned sum = warp_inclusive_sum(i < n ? in[i] : 0);
  if (LANE == 31) totals[WARP] = sum;
  __syncthreads();
  if (WARP == 0) {
    unsigned total = totals[0] + totals[1], before = 0;
    if (LANE == 0) Status(status[tile]).store(PARTIAL | total, cuda::memory_order_release);
    for (int end = tile; end > 0; end -= 32) {
      int look = end - 1 - LANE;
      u64 seen = COMPLETE;
      if (look >= 0)
        while ((seen = Status(status[look]).load(cuda::memory_order_acquire)) == 0) __nanosleep(20);
      unsigned complete = __ballot_sync(FULL, seen >= COMPLETE);
      before += __reduce_add_sync(FULL, complete == 0 || LANE < __ffs(complete) ? (unsigned)seen : 0u);
      if (complete) break;
    }
    if (LANE == 0) Status(status[tile]).store(COMPLETE | (before + total), cuda::memory_order_release), offset = before;
  }
  __syncthreads();
  if (i < n) out[i] = offset + (WARP ? totals[0] : 0) + sum;
}

// Needs a cooperative launch. The plate wraps around at its edges.
KERNEL grid_jacobi(float* now, float* next, int width, int height, int steps) {
  cg::grid_group grid = cg::this_grid();
  for (int step = 0; step < steps; step++) {
    for (int i = grid.thread_rank(); i < width * height; i += grid.size()) {
      int x = i % width, y = i / width;
      float across = now[y * width + (x + 1) % width] + now[y * width + (x + width - 1) % width];
      float down = now[(y + 1) % height * width + x] + now[(y + height - 1) % height * width + x];
      next[i] = __fmul_rn(across + down, 0.25f);
    }
    grid.sync();
    float* done = now;
    now = next, next = done;
  }
}

// Lanes of one warp contend for the same lock, which needs independent thread scheduling.
KERNEL spin_lock(const int* groups, const float* values, int* locks, volatile long long* tallies, float* largest,
                 float* sums, double* squares, int n) {
  if (TID >= n) return;
  int group = groups[TID];
  float value = values[TID];
  while (atomicCAS(locks + group, 0, 1) != 0) __nanosleep(30);
  __threadfence();
  tallies[2 * group] = tallies[2 * group] + 1;
  tallies[2 * group + 1] = tallies[2 * group + 1] + (long long)TID * TID;
  __threadfence();
  atomicExch(locks + group, 0);

  int* bits = (int*)(largest + group);
  for (int seen = *(volatile int*)bits, expected; __int_as_float(seen) < value;) {
    expected = seen, seen = atomicCAS(bits, expected, __float_as_int(value));
    if (seen == expected) break;
  }
  atomicAdd(sums + group, value);
  atomicAdd(squares + group, (double)value * value);
}

// Odd-even transposition sort of one row, with a thread and an int of shared memory for each value.
KERNEL barrier_votes(int* rows, int* facts) {
  extern __shared__ int row[];
  int t = threadIdx.x, n = blockDim.x, rounds = 0;
  int value = row[t] = rows[TID];
  int negative = __syncthreads_count(value < 0);
  int sorted = __syncthreads_and(t == 0 || row[t - 1] <= value);
  for (bool again = !sorted; again; rounds++) {
    again = false;
    for (int parity = 0; parity < 2; parity++) {
      bool swap = t % 2 == parity && t + 1 < n && row[t] > row[t + 1];
      if (swap) value = row[t], row[t] = row[t + 1], row[t + 1] = value;
      again |= __syncthreads_or(swap) != 0;
    }
  }
  rows[TID] = row[t];
  if (t == n - 1) facts += 3 * blockIdx.x, facts[0] = negative, facts[1] = sorted != 0, facts[2] = rounds;
}
