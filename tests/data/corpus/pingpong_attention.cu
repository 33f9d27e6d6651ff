// Causal attention in the manner of FlashAttention-3. Two warpgroups take turns at the tensor cores, and each does one
// tile's softmax while its product for the tile before is in flight. All heads share the keys and values.
#include <cuda_fp16.h>

#include "hopper.cuh"

constexpr int TILE = 64, WIDTH = 64, STAGES = 2, BYTES = TILE * WIDTH * 2;
constexpr int TURN = 1, STORED = 3;  // named barriers, one for each warpgroup

struct Shared {
  __half q[2][TILE * WIDTH], k[STAGES][TILE * WIDTH], v[STAGES][TILE * WIDTH], out[2][TILE * WIDTH];
  Barrier q_full, k_full[STAGES], v_full[STAGES], k_empty[STAGES], v_empty[STAGES];
};

DEVICE void start_scores(float (&s)[32], const __half* q, const __half* k) {
  uint64_t a = descriptor(q, BYTES_128, 16, 1024), b = descriptor(k, BYTES_128, 16, 1024);
  pin(s), wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; i++) WGMMA_64("m64n64k16.f32.f16.f16", "1, 1, 0, 0", s, a + 2 * i, b + 2 * i, i);
  wgmma_commit();
}

DEVICE void start_values(float (&o)[32], uint32_t (&p)[16], const __half* v) {
  uint64_t b = descriptor(v, BYTES_128, 0, 1024);
#pragma unroll
  for (int i = 0; i < 16; i++) asm volatile("" : "+r"(p[i])::"memory");
  pin(o), wgmma_fence();
#pragma unroll
  for (int i = 0; i < 4; i++)
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " FIRST_32 ", {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                 : SUMS_32(o)
                 : "r"(p[4 * i]), "r"(p[4 * i + 1]), "r"(p[4 * i + 2]), "r"(p[4 * i + 3]), "l"(b + 128 * i));
  wgmma_commit();
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Softmax {
  float top[2] = {-INFINITY, -INFINITY}, total[2] = {}, decay[2];

  // `last` is the last key that the thread's upper row may see, counted from the thread's first column.
  DEVICE void update(float (&s)[32], int last, float scale) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float high = top[r];
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& x = s[i / 2 * 4 + 2 * r + i % 2];
        if (i / 2 * 8 + i % 2 > last + 8 * r) x = -INFINITY;
        high = fmaxf(high, x);
      }
      high = fmaxf(high, __shfl_xor_sync(FULL, high, 1)), high = fmaxf(high, __shfl_xor_sync(FULL, high, 2));
      decay[r] = fast_exp2((top[r] - high) * scale), top[r] = high, total[r] *= decay[r];
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& x = s[i / 2 * 4 + 2 * r + i % 2];
        total[r] += x = fast_exp2(x * scale - high * scale);
      }
    }
  }
};

DEVICE void pack(uint32_t (&p)[16], const float (&s)[32]) {
#pragma unroll
  for (int i = 0; i < 16; i++) reinterpret_cast<__half2&>(p[i]) = __floats2half2_rn(s[2 * i], s[2 * i + 1]);
}

// `scale` includes log2(e).
KERNEL __launch_bounds__(384, 1) pingpong_attention(MAP q, MAP k, MAP v, MAP out, float* log_sums, int n, float scale) {
  Shared& shared = aligned_shared<Shared>();
  int first = blockIdx.x * 2 * TILE, head = blockIdx.y, tiles = (min(n, first + 2 * TILE) + TILE - 1) / TILE;
  int group = __shfl_sync(FULL, threadIdx.x / 128, 0) - 1;
  if (WARP == 0 && elect_one()) {
    prefetch(q), prefetch(k), prefetch(v), prefetch(out);
    shared.q_full.init(1);
    for (int i = 0; i < STAGES; i++)
      shared.k_full[i].init(1), shared.v_full[i].init(1), shared.k_empty[i].init(256), shared.v_empty[i].init(256);
    fence_async();
  }
  __syncthreads();
  if (group < 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (WARP == 0 && elect_one()) {
      shared.q_full.expect(2 * BYTES);
      asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
                   "r"(address(shared.q)), "l"(&q), "r"(address(&shared.q_full)), "r"(0), "r"(first), "r"(head) : "memory");
#pragma unroll 1
      for (int j = 0; j < tiles; j++) {
        int at = j % STAGES, parity = j / STAGES % 2 ^ 1;
        shared.k_empty[at].wait(parity), shared.k_full[at].expect(BYTES);
        load_tile(shared.k[at], k, shared.k_full[at], 0, j * TILE);
        shared.v_empty[at].wait(parity), shared.v_full[at].expect(BYTES);
        load_tile(shared.v[at], v, shared.v_full[at], 0, j * TILE);
      }
    }
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
  int row = first + group * TILE + WARP % 4 * 16 + LANE / 4, last = row - LANE % 4 * 2;
  float s[32] = {}, o[32] = {};
  uint32_t p[16];
  Softmax softmax;
  // The second warpgroup gives the first turn, so it must not give one after the last.
  auto pass_turn = [&](int j) {
    if (group == 0 || j + 1 < tiles) named_arrive(TURN + (group ^ 1), 256);
  };
  if (group == 1) named_arrive(TURN, 256);
  shared.q_full.wait(0), shared.k_full[0].wait(0);
  named_sync(TURN + group, 256);
  start_scores(s, shared.q[group], shared.k[0]);
  pass_turn(0);
  wgmma_wait<0>(), pin(s), shared.k_empty[0].arrive();
  softmax.update(s, last, scale), pack(p, s);
#pragma unroll 1
  for (int j = 1; j < tiles; j++) {
    int now = j % STAGES, before = (j - 1) % STAGES;
    shared.k_full[now].wait(j / STAGES % 2);
    named_sync(TURN + group, 256);
    start_scores(s, shared.q[group], shared.k[now]);
    shared.v_full[before].wait((j - 1) / STAGES % 2);
    start_values(o, p, shared.v[before]);
    pass_turn(j);
    wgmma_wait<1>(), pin(s), shared.k_empty[now].arrive();
    softmax.update(s, last - j * TILE, scale);
    wgmma_wait<0>(), pin(o), shared.v_empty[before].arrive();
    pack(p, s);
#pragma unroll
    for (int i = 0; i < 32; i++) o[i] *= softmax.decay[i / 2 % 2];
  }
  shared.v_full[(tiles - 1) % STAGES].wait((tiles - 1) / STAGES % 2);
  start_values(o, p, shared.v[(tiles - 1) % STAGES]);
  float inverse[2];
#pragma unroll
  for (int r = 0; r < 2; r++) {
    float total = softmax.total[r];
    total += __shfl_xor_sync(FULL, total, 1), total += __shfl_xor_sync(FULL, total, 2);
    inverse[r] = __fdividef(1, total);
    if (LANE % 4 == 0 && row + 8 * r < n) log_sums[head * n + row + 8 * r] = softmax.top[r] * scale + __log2f(total);
  }
  __syncwarp();
  wgmma_wait<0>(), pin(o);
#pragma unroll
  for (int i = 0; i < 32; i++) o[i] *= inverse[i / 2 % 2];
  pack(p, o), store_swizzled(shared.out[group], p);
  fence_async(), named_sync(STORED + group, 128);
  if (threadIdx.x % 128 == 0 && row < n) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&out),
                 "r"(address(shared.out[group])), "r"(0), "r"(row), "r"(head) : "memory");
    asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
  }
}
