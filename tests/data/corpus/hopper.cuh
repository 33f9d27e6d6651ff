// Thin wrappers of Hopper's instructions, in the manner of CUTLASS.
#pragma once
#include <cuda.h>

#include <cstdint>

#include "common.cuh"
#define DEVICE __device__ __forceinline__
#define MAP const __grid_constant__ CUtensorMap

DEVICE uint32_t address(const void* p) { return __cvta_generic_to_shared(p); }

// Swizzles follow the address, so the launch gives 1024 spare bytes.
template <class T>
DEVICE T& aligned_shared() {
  extern __shared__ char dynamic[];
  return *reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(dynamic) + 1023) & ~uintptr_t(1023));
}

DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

struct Barrier {
  uint64_t state;
  DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(count) : "memory");
  }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory"); }
  DEVICE void arrive_at(int rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address(this)), "r"(rank) : "memory");
  }
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)), "r"(bytes) : "memory");
  }
  DEVICE void wait(int parity) {
    asm volatile(
        "{ .reg .pred P1;\nAGAIN: mbarrier.try_wait.parity.shared::cta.b64 P1, [%0], %1, 0x989680;\n"
        "@P1 bra DONE;\nbra AGAIN;\nDONE: }" ::"r"(address(this)), "r"(parity) : "memory");
  }
};

DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void prefetch(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

constexpr uint64_t EVICT_NORMAL = 0x1000000000000000;

DEVICE void load_tile(void* to, const CUtensorMap& map, Barrier& full, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(address(to)),
      "l"(&map), "r"(address(&full)), "r"(x), "r"(y), "l"(EVICT_NORMAL) : "memory");
}

// In the order of the descriptor's field.
enum Swizzle { NONE, BYTES_128, BYTES_64, BYTES_32 };

DEVICE uint64_t descriptor(const void* start, Swizzle swizzle, int leading, int stride) {
  union {
    uint64_t whole;
    struct {
      uint16_t start : 14, : 2, leading : 14, : 2, stride : 14, : 2;
      uint8_t : 8, : 6, swizzle : 2;
    } fields;
  } d = {0};
  d.fields.start = address(start) >> 4, d.fields.leading = leading >> 4, d.fields.stride = stride >> 4;
  d.fields.swizzle = swizzle;
  return d.whole;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <int N>
DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i])::"memory");
}

#define SUMS_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(d, i) SUMS_4(d, i), SUMS_4(d, i + 4), SUMS_4(d, i + 8), SUMS_4(d, i + 12)
#define SUMS_32(d) SUMS_16(d, 0), SUMS_16(d, 16)
#define FIRST_32                                                             \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define WGMMA_64(form, options, d, a, b, accumulate)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;\nwgmma.mma_async.sync.aligned." form " " FIRST_32 \
               ", %32, %33, p, " options "; }" : SUMS_32(d) : "l"(a), "l"(b), "r"(int(accumulate)))

// Writes a warpgroup's 64 x 64 results, as pairs of 16 bits, to a tile with the 128-byte swizzle.
DEVICE void store_swizzled(void* tile, const uint32_t (&pairs)[16]) {
  int row = WARP % 4 * 16 + LANE % 16;
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     address(tile) + row * 128 + ((2 * i + LANE / 16) ^ row % 8) * 16),
                 "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3]) : "memory");
}
