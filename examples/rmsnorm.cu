// RMSNorm and its gradient, with one warp for each row.

__device__ float warp_sum(float value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

__device__ long long own_row() { return (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32; }

// `scale` gets each row's factor, which the gradient needs again.
__global__ void rmsnorm(const float* x, const float* w, float* y, float* scale, long long rows, int width, float eps) {
    long long row = own_row();
    if (row >= rows) return;
    x += row * width, y += row * width;
    float squares = 0;
    for (int i = threadIdx.x % 32; i < width; i += 32) squares += x[i] * x[i];
    float factor = rsqrtf(warp_sum(squares) / width + eps);
    for (int i = threadIdx.x % 32; i < width; i += 32) y[i] = x[i] * factor * w[i];
    if (threadIdx.x % 32 == 0) scale[row] = factor;
}

// Each row adds its share to `dw`, which must start as zeros.
__global__ void rmsnorm_backward(const float* dy, const float* scale, const float* x, const float* w, float* dx,
                                 float* dw, long long rows, int width) {
    long long row = own_row();
    if (row >= rows) return;
    dy += row * width, x += row * width, dx += row * width;
    float factor = scale[row], along = 0;
    for (int i = threadIdx.x % 32; i < width; i += 32) along += dy[i] * w[i] * x[i];
    along = warp_sum(along) * factor * factor / width;
    for (int i = threadIdx.x % 32; i < width; i += 32) {
        dx[i] = factor * (dy[i] * w[i] - x[i] * along);
        atomicAdd(dw + i, dy[i] * x[i] * factor);
    }
}
