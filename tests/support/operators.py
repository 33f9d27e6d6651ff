"""Kernels and operators that the tests of ricci.op and ricci.tune share."""

import functools

import numpy as np

import ricci
from support.compiling import require_nvrtc

SOURCE = """
#define INDEX long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; if (i >= n) return
template <typename T> __device__ void cube(const T* x, T* y, long long n) { INDEX; y[i] = x[i] * x[i] * x[i]; }
__global__ void cube_float32(const float* x, float* y, long long n) { cube(x, y, n); }
__global__ void cube_float64(const double* x, double* y, long long n) { cube(x, y, n); }
__global__ void scale(const float* x, float a, float* y, long long n) { INDEX; y[i] = a * x[i]; }
__global__ void shift(const int* x, short k, int* y, long long n) { INDEX; y[i] = x[i] + k; }
__global__ void add(const float* a, const float* b, float* c, long long n) { INDEX; c[i] = a[i] + b[i]; }
__global__ void bump(float* x, float a, long long n) { INDEX; x[i] += a; }
__global__ void total(const float* x, float* sum, long long n) { INDEX; atomicAdd(sum, x[i]); }
__global__ void count(int* counts, const int* x, long long n) { INDEX; atomicAdd(counts + x[i], 1); }
struct Job { const float* x; float* y; float a; int n; };
__global__ void job(Job job) { long long n = job.n; INDEX; job.y[i] = job.a * job.x[i]; }
// One thread for each row.
__global__ void norm(const float* x, const float* w, float eps, float* y, float* r, long long n, int width) {
    INDEX;
    float sum = 0;
    for (int j = 0; j < width; j++) sum += x[i * width + j] * x[i * width + j];
    r[i] = rsqrtf(sum / width + eps);
    for (int j = 0; j < width; j++) y[i * width + j] = x[i * width + j] * r[i] * w[j];
}
"""
NORM = """
fn norm<..B, D>(x: f32[..B, D], w: f32[D], eps: f32 = 1e-5) -> f32[..B, D] {
    x / sqrt(mean(x * x, axis = -1, keepdims = true) + eps) * w
}
struct Layer<A, B> { w: f32[A, B], b: f32[B] }
fn layer<N, A, B>(p: Layer<A, B>, x: f32[N, A]) -> (f32[N, B], i32[N]) {
    let y = tanh(x @ p.w + p.b);
    (y, argmax(y, axis = -1))
}
fn pick<V, N>(table: f32[V], ids: i32[N]) -> f32[N] { gather(table, ids) }
"""


@functools.cache
def kernels():
    require_nvrtc()
    return ricci.compile(SOURCE)


def over(name, n):
    return kernels()[name].over(n, 32)


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def launch_cube(x, y):
    over(f"cube_{x.dtype}", x.size)(x, y, x.size)


def launch_scale(x, a, y):
    over("scale", x.size)(x, a, y, x.size)


def counting(launch, runs):
    @functools.wraps(launch)
    def counted(*args, **options):
        runs.append(None)
        launch(*args, **options)

    return counted


def make_cube(**options):
    return ricci.op(launch_cube, lambda x: x, lambda grad, y, x: 3 * x * x * grad, **options)


def make_scale():
    scale = ricci.op(launch_scale, lambda x, a: x, lambda grad, y, x, a: (scale(grad, a), None))
    return scale


def make_norm():
    """RMSNorm, with an output that only the gradient sees."""

    def launch(x, w, y, r, *, eps=1e-5):
        over("norm", r.size)(x, w, eps, y, r, r.size, w.size)

    def backward(grad, y, r, x, w):
        unit, pulled = x * r, grad * w
        return r * (pulled - unit * (pulled * unit).mean(-1)[..., None]), (grad * unit).reshape(-1, len(w)).sum(0)

    return ricci.op(launch, lambda x, w: [x, ((*x.shape[:-1], 1), x.dtype)], backward, saved="r")


def expected_norm(x, w, eps=1e-5):
    return x / ((x * x).mean(-1)[..., None] + eps) ** 0.5 * w
