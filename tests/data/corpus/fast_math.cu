// Built with --use_fast_math, which gives approximate instructions and flushes subnormals.
#include "common.cuh"

// Box-Muller draws, a geometric Brownian step and two activations. `flushed` scales the subnormals in `tiny`.
KERNEL fast_paths(const float2* uniform, const float* tiny, float4* out, float* activation, float* flushed, int n,
                  float volatility, float years) {
  if (TID >= n) return;
  float2 u = uniform[TID];
  float radius = sqrtf(-2 * logf(u.x)), angle = 6.2831853f * (u.y - 0.5f);
  float a = radius * cosf(angle), b = radius * sinf(angle);
  float price = expf(volatility * sqrtf(years) * a - volatility * volatility * years / 2);
  out[TID] = {a, price, b / (1 + expf(-b)), powf(u.x, u.y) * rsqrtf(1 + u.y)};
  activation[TID] = 0.5f * a * (1 + tanhf(0.79788456f * (a + 0.044715f * a * a * a)));
  flushed[TID] = tiny[TID] * years;
}
