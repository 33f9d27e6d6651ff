import numpy as np, ricci

with ricci.device("cpu"):
    saxpy = ricci.load("examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")
    x, y = np.ones(1000, "float32"), np.zeros(1000, "float32")
    saxpy[4, 256](2.0, x, y, 1000)
    try:
        saxpy[4, 256](2.0, x, y, 1024)
    except ricci.CudaError as error:
        problem = error
print(y[999], problem.name)  # 2.0 CUDA_ERROR_ILLEGAL_ADDRESS
