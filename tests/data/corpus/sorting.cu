#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>

#include "common.cuh"

// A row to a block. `padded` is a power of two, and takes 6 bytes of shared memory each.
KERNEL bitonic_sort(const float* keys, float* sorted, unsigned short* order, int n, int padded) {
  extern __shared__ float key[];
  unsigned short* index = (unsigned short*)(key + padded);
  int row = blockIdx.x * n;
  for (int i = threadIdx.x; i < padded; i += blockDim.x) key[i] = i < n ? keys[row + i] : INFINITY, index[i] = i;
  __syncthreads();
  for (int size = 2; size <= padded; size *= 2)
    for (int stride = size / 2; stride; stride /= 2) {
      for (int t = threadIdx.x; t < padded / 2; t += blockDim.x) {
        int a = 2 * t - (t & (stride - 1)), b = a + stride;
        float ka = key[a], kb = key[b];
        unsigned short ia = index[a], ib = index[b];
        bool after = ka > kb || (ka == kb && ia > ib);
        if (after == ((a & size) == 0)) key[a] = kb, key[b] = ka, index[a] = ib, index[b] = ia;
      }
      __syncthreads();
    }
  for (int i = threadIdx.x; i < n; i += blockDim.x) sorted[row + i] = key[i], order[row + i] = index[i];
}

// Each block of 192 threads sorts its keys stably by one 4-bit digit.
KERNEL radix_pass(const unsigned* in, unsigned* out, unsigned* totals, int n, int shift) {
  __shared__ unsigned count[16 * 6];
  if (threadIdx.x < 96) count[threadIdx.x] = 0;
  __syncthreads();
  bool live = TID < n;
  unsigned members = __ballot_sync(FULL, live), key = 0, digit = 0, rank = 0;
  if (live) {
    key = in[TID], digit = key >> shift & 15;
    unsigned peers = __match_any_sync(members, digit);
    rank = __popc(peers & ((1u << LANE) - 1));
    if (LANE == __ffs(peers) - 1) {
      count[digit * 6 + WARP] = __popc(peers);
      atomicAdd(&totals[digit], __popc(peers));
    }
  }
  __syncthreads();
  if (WARP == 0) {
    unsigned* mine = count + 3 * LANE;
    unsigned a = mine[0], b = mine[1], c = mine[2], start = warp_inclusive_sum(a + b + c) - (a + b + c);
    mine[0] = start, mine[1] = start + a, mine[2] = start + a + b;
  }
  __syncthreads();
  if (live) out[blockIdx.x * 192 + count[digit * 6 + WARP] + rank] = key;
}

// Each block of 96 threads sorts 288 keys and sums them in that order.
KERNEL cub_sort_scan(const int* in, int* sorted, long long* sums, int n) {
  using Load = cub::BlockLoad<int, 96, 3, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Sort = cub::BlockRadixSort<int, 96, 3>;
  using Scan = cub::BlockScan<long long, 96>;
  __shared__ union {
    Load::TempStorage load;
    Sort::TempStorage sort;
    Scan::TempStorage scan;
  } storage;
  int start = blockIdx.x * 288, valid = min(288, n - start), keys[3];
  Load(storage.load).Load(in + start, keys, valid, INT_MAX);
  __syncthreads();
  Sort(storage.sort).Sort(keys);
  __syncthreads();
  long long wide[3] = {keys[0], keys[1], keys[2]};
  Scan(storage.scan).InclusiveSum(wide, wide);
  cub::StoreDirectBlocked(threadIdx.x, sorted + start, keys, valid);
  cub::StoreDirectBlocked(threadIdx.x, sums + start, wide, valid);
}
