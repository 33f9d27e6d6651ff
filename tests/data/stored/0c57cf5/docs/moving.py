import numpy as np, ricci

module = ricci.compile("""
extern "C" __global__ void scale(float* x, float by, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= by;
}""")
scale = module.kernel("scale", "f32* x, f32 by, i32 n")

x = ricci.array(np.ones(1000, "float32"))  # or the array that you have
scale.over(1000)(x, 2.5, 1000)
print(x.numpy()[0])  # 2.5
