#include "common.cuh"

__device__ inline u64 mix64(u64 h) {
  h = (h ^ h >> 33) * 0xff51afd7ed558ccdull;
  h = (h ^ h >> 33) * 0xc4ceb9fe1a85ec53ull;
  return h ^ h >> 33;
}

// Counts nonzero keys. Where a key lands depends on order, so the last block to finish looks each one up again.
KERNEL hash_table(const u64* keys, u64* slots, unsigned* counts, unsigned* finished, unsigned* distinct,
                  unsigned* copies, int n, unsigned capacity) {
  __shared__ bool last;
  if (TID < n) {
    u64 key = keys[TID];
    unsigned at = mix64(key) % capacity;
    for (unsigned tries = 0; tries < capacity; tries++, at = (at + 1) % capacity) {
      u64 found = atomicCAS(slots + at, 0ull, key);
      if (found == 0) atomicAdd(distinct, 1);
      if (found == 0 || found == key) {
        atomicAdd(counts + at, 1);
        break;
      }
    }
  }
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    last = atomicInc(finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    unsigned at = mix64(keys[i]) % capacity;
    for (unsigned tries = 0; tries < capacity && __ldcg(slots + at) != keys[i]; tries++) at = (at + 1) % capacity;
    copies[i] = __ldcg(counts + at);
  }
}

// MurmurHash3 of each string, which is then the counter of a Philox4x32-10 draw.
KERNEL murmur_philox(const unsigned char* text, const int* starts, unsigned* hashes, uint4* draws, int n, u64 seed) {
  if (TID >= n) return;
  const unsigned char* bytes = text + starts[TID];
  int length = starts[TID + 1] - starts[TID], at = 0;
  auto scramble = [](unsigned k) { return k *= 0xcc9e2d51, __funnelshift_l(k, k, 15) * 0x1b873593; };
  unsigned h = seed, tail = 0;
  for (; at + 4 <= length; at += 4) {
    unsigned k;
    memcpy(&k, bytes + at, 4);
    h ^= scramble(k);
    h = (h << 13 | h >> 19) * 5 + 0xe6546b64;
  }
  for (int i = length - 1; i >= at; i--) tail = tail << 8 | bytes[i];
  h ^= scramble(tail) ^ length;
  h = (h ^ h >> 16) * 0x85ebca6b;
  h = (h ^ h >> 13) * 0xc2b2ae35;
  hashes[TID] = h ^= h >> 16;
  uint4 c = {h, __brev(h), (unsigned)__clz(h), (unsigned)TID};
  unsigned k0 = seed, k1 = seed >> 32;
  for (int round = 0; round < 10; round++, k0 += 0x9e3779b9, k1 += 0xbb67ae85)
    c = {__umulhi(0xcd9e8d57, c.z) ^ c.y ^ k0, 0xcd9e8d57 * c.z, __umulhi(0xd2511f53, c.x) ^ c.w ^ k1, 0xd2511f53 * c.x};
  draws[TID] = c;
}

// For 128-bit a and b: the 256-bit product, a - b with its borrow, a power modulo a 64-bit number, and signed parts.
KERNEL wide_integers(const uint4* left, const uint4* right, unsigned* product, u64* rest, int n, u64 modulus) {
  if (TID >= n) return;
  uint4 a = left[TID], b = right[TID];
  unsigned limbs[4] = {b.x, b.y, b.z, b.w}, r[8] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm("mad.lo.cc.u32 %0, %5, %9, %0;\n\tmadc.lo.cc.u32 %1, %6, %9, %1;\n\tmadc.lo.cc.u32 %2, %7, %9, %2;\n\t"
        "madc.lo.cc.u32 %3, %8, %9, %3;\n\taddc.u32 %4, 0, 0;\n\t"
        "mad.hi.cc.u32 %1, %5, %9, %1;\n\tmadc.hi.cc.u32 %2, %6, %9, %2;\n\tmadc.hi.cc.u32 %3, %7, %9, %3;\n\t"
        "madc.hi.u32 %4, %8, %9, %4;"
        : "+r"(r[i]), "+r"(r[i + 1]), "+r"(r[i + 2]), "+r"(r[i + 3]), "+r"(r[i + 4])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(limbs[i]));
  for (int i = 0; i < 8; i++) product[TID * 8 + i] = r[i];

  u64 a0 = (u64)a.y << 32 | a.x, a1 = (u64)a.w << 32 | a.z, b0 = (u64)b.y << 32 | b.x, b1 = (u64)b.w << 32 | b.z;
  u64 low = a0, high = a1, borrow = 0, power = 1, base = a0;
  asm("sub.cc.u64 %0, %0, %3;\n\tsubc.cc.u64 %1, %1, %4;\n\tsubc.u64 %2, %2, 0;"
      : "+l"(low), "+l"(high), "+l"(borrow)
      : "l"(b0), "l"(b1));
  for (unsigned exponent = b.x % 8; exponent; exponent /= 2) {
    if (exponent & 1) power = (unsigned __int128)power * base % modulus;
    base = (unsigned __int128)base * base % modulus;
  }
  rest += TID * 6;
  rest[0] = low, rest[1] = high, rest[2] = borrow, rest[3] = power;
  rest[4] = __mul64hi(a1, b1), rest[5] = (long long)a0 / -(long long)(b.y | 2);
}
