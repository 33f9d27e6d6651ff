import numpy as np, ricci

module = ricci.compile("""
template <typename T, int FACTOR>
__global__ void scale(T* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= FACTOR;
}
""")
x = ricci.array(np.arange(4, dtype="float32"))
module["scale<float, 3>"].over(4)(x, 4)
print(x.numpy())  # [0. 3. 6. 9.]

module = ricci.compile("""
namespace stats { __device__ int total; }
template <int STEP> __global__ void add() { atomicAdd(&stats::total, STEP); }
""")
module["add<1>"][1, 32]()
module["add<100>"][1, 2]()
print(module.symbol("stats::total", "int32").numpy())  # [232]
