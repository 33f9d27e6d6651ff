#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common.cuh"

// A row to a warp: quantizes it to int8 and takes its product with int8 weights.
KERNEL int8_dp4a(const float4* x, const int* weights, char4* quantized, float* y, int rows, int quads) {
  int row = TID / 32;
  if (row >= rows) return;
  x += row * quads, quantized += row * quads;
  float top = 1e-6f;
  for (int i = LANE; i < quads; i += 32)
    top = fmaxf(fmaxf(top, fmaxf(fabsf(x[i].x), fabsf(x[i].y))), fmaxf(fabsf(x[i].z), fabsf(x[i].w)));
  // Positive floats are ordered as their bits are.
  top = __uint_as_float(__reduce_max_sync(FULL, __float_as_uint(top)));
  float scale = __fdiv_rn(127, top);
  auto narrow = [=](float v) { return (signed char)max(-127, min(127, __float2int_rn(__fmul_rn(v, scale)))); };
  int sum = 0;
  for (int i = LANE; i < quads; i += 32) {
    float4 v = x[i];
    char4 q = make_char4(narrow(v.x), narrow(v.y), narrow(v.z), narrow(v.w));
    int packed;
    memcpy(&packed, &q, 4);
    quantized[i] = q, sum = __dp4a(packed, weights[i], sum);
  }
  sum = __reduce_add_sync(FULL, sum);
  if (LANE == 0) y[row] = __fdiv_rn(sum, scale);
}

KERNEL packed_pixels(const unsigned* left, const unsigned* right, unsigned* out, int n) {
  if (TID >= n) return;
  unsigned a = left[TID], b = right[TID];
  unsigned results[] = {
      __vsubss4(a, b),  __vsadu4(a, b),    __vaddus4(a, b), __vabsdiffu4(a, b), __vavgu4(a, b),
      __vmaxs4(a, b),   __vcmpgtu4(a, b),  __vaddss2(a, b), __vminu2(a, b),     __vabsss4(a),
      __vsub2(a, b),    __vseteq4(a, b),   __dp4a(a, b, 7u), __usad(a, b, 3),    __vimax3_s16x2(a, b, a ^ b),
      (unsigned)__dp2a_lo((int)a, (int)b, -5), __viaddmax_s16x2_relu(a & 0xbfffbfff, b & 0xfff0fff, b),
  };
#pragma unroll
  for (int i = 0; i < 17; i++) out[i * n + TID] = results[i];
}

// Word bits 4j and 16 + 4j hold the values 2j and 2j + 1. `mapped` sends each nibble, in order, through a table.
KERNEL int4_dequantize(const unsigned* packed, const __half* scales, const unsigned char* zeros, uint4* out,
                       uint2* mapped, int words, int group) {
  if (TID >= words) return;
  unsigned word = __ldcs(packed + TID), result[4];
  __half2 scale = __half2half2(scales[TID / group]), zero = __half2half2(__int2half_rn(1024 + zeros[TID / group]));
#pragma unroll
  for (int j = 0; j < 4; j++) {
    // A nibble placed in the mantissa of 1024 is 1024 + nibble, with no conversion.
    unsigned bits;
    asm("lop3.b32 %0, %1, 0x000f000f, 0x64006400, 0xea;" : "=r"(bits) : "r"(word >> 4 * j));
    __half2 value;
    memcpy((void*)&value, &bits, 4);
    value = __hmul2_rn(__hsub2_rn(value, zero), scale);
    memcpy(result + j, &value, 4);
  }
  out[TID] = {result[0], result[1], result[2], result[3]};
  auto look_up = [](unsigned nibbles) {
    unsigned low = __byte_perm(0xbfad9881, 0xf6eaddcf, nibbles & 0x7777);
    unsigned high = __byte_perm(0x26190d01, 0x71594535, nibbles & 0x7777);
    unsigned chosen;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(chosen) : "r"(low), "r"(high), "r"(0x3210 | (nibbles & 0x8888) >> 1));
    return chosen;
  };
  mapped[TID] = {look_up(word), look_up(word >> 16)};
}

KERNEL fp8_convert(const float2* x, __nv_fp8x2_e4m3* e4m3, __nv_fp8x2_e5m2* e5m2, __nv_fp8x2_e4m3* through_half,
                   float4* back, int pairs) {
  if (TID >= pairs) return;
  float2 v = x[TID];
  __nv_fp8x2_e4m3 fine(v);
  __nv_fp8x2_e5m2 coarse(v);
  e4m3[TID] = fine, e5m2[TID] = coarse, through_half[TID] = __nv_fp8x2_e4m3(__float22half2_rn(v));
  float2 a = (float2)fine, b = (float2)coarse;
  back[TID] = {a.x, a.y, b.x, b.y};
}
