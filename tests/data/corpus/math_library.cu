#include "common.cuh"

// `huge` takes the slow path of the trigonometric range reduction. Each function fills one row of `out`.
template <class T>
__device__ void functions(const T* small, const T* positive, const T* huge, T* out, int n) {
  if (TID >= n) return;
  T x = small[TID], p = positive[TID], h = huge[TID];
  int row = 0, exponent;
  auto put = [&](T value) { out[row++ * n + TID] = value; };
  put(sin(h)), put(cos(h)), put(tan(x)), put(pow(p, x)), put(erf(x)), put(erfc(x)), put(lgamma(p));
  put(fmod(h, p)), put(atan2(x, p - 4)), put(exp(x)), put(expm1(x)), put(log(p)), put(log1p(p)), put(tanh(x));
  put(asin(x / 4)), put(cbrt(h)), put(hypot(x, p)), put(round(x)), put(frexp(h, &exponent)), put(exponent);
}

KERNEL math_f32(const float* small, const float* positive, const float* huge, float* out, int n) {
  functions(small, positive, huge, out, n);
}

KERNEL math_f64(const double* small, const double* positive, const double* huge, double* out, int n) {
  functions(small, positive, huge, out, n);
}
