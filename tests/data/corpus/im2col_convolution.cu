// A 3 x 3 convolution with stride 2, bias and ReLU, as an implicit GEMM. TMA gathers the pixels of each filter tap.
#include <cuda_bf16.h>

#include "hopper.cuh"

constexpr int PIXELS = 64, CHANNELS = 32, FILTERS = 64, TAPS = 9, STRIDE = 2, PADDING = 1, STAGES = 4;

KERNEL __launch_bounds__(128) im2col_convolution(MAP image, MAP filters, const float2* __restrict__ bias,
                                                 __nv_bfloat162* out, int3 extent /* width, height, images */) {
  struct Stage {
    __nv_bfloat16 pixels[PIXELS][CHANNELS], filters[FILTERS][CHANNELS];
  };
  __shared__ alignas(1024) Stage stages[STAGES];
  __shared__ Barrier full[STAGES];
  int first = blockIdx.x * PIXELS, n = first / (extent.x * extent.y);
  int w = first % extent.x * STRIDE - PADDING, h = first / extent.x % extent.y * STRIDE - PADDING;
  auto fetch = [&](int tap) {
    int at = tap % STAGES;
    full[at].expect(sizeof(Stage));
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(address(stages[at].pixels)),
        "l"(&image), "r"(address(&full[at])), "r"(0), "r"(w), "r"(h), "r"(n), "h"(uint16_t(tap % 3)),
        "h"(uint16_t(tap / 3)) : "memory");
    load_tile(stages[at].filters, filters, full[at], tap * CHANNELS, 0);
  };
  if (threadIdx.x == 0) {
    for (Barrier& each : full) each.init(1);
    fence_async();
    for (int tap = 0; tap < STAGES; tap++) fetch(tap);
  }
  __syncthreads();
  float sums[32];
#pragma unroll
  for (int i = 0; i < 16; i++) {
    float2 pair = bias[i / 2 * 4 + LANE % 4];
    sums[2 * i] = pair.x, sums[2 * i + 1] = pair.y;
  }
  pin(sums);
#pragma unroll 1
  for (int tap = 0; tap < TAPS; tap++) {
    Stage& stage = stages[tap % STAGES];
    full[tap % STAGES].wait(tap / STAGES % 2);
    __syncwarp();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < CHANNELS; k += 16)
      WGMMA_64("m64n64k16.f32.bf16.bf16", "1, 1, 0, 0", sums, descriptor(&stage.pixels[0][k], BYTES_64, 16, 512),
               descriptor(&stage.filters[0][k], BYTES_64, 16, 512), true);
    wgmma_commit();
    // One product stays in flight, so it is the stage before that is free.
    wgmma_wait<1>();
    __syncthreads();
    if (threadIdx.x == 0 && tap > 0 && tap - 1 + STAGES < TAPS) fetch(tap - 1 + STAGES);
  }
  __syncwarp();
  wgmma_wait<0>(), pin(sums);
#pragma unroll
  for (int i = 0; i < 16; i++) {
    int pixel = first + WARP * 16 + LANE / 4 + i % 2 * 8;
    uint32_t pair;
    asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
    if (pixel < extent.x * extent.y * extent.z)
      out[pixel * (FILTERS / 2) + i / 2 * 4 + LANE % 4] = reinterpret_cast<__nv_bfloat162&>(pair);
  }
}
