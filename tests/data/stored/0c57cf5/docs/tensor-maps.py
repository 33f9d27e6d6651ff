import numpy as np, ricci

module = ricci.compile("""
#include <cuda.h>
#include <cuda/ptx>
extern "C" __global__ void stamp(const __grid_constant__ CUtensorMap map, int row, int column) {
    __shared__ alignas(128) float tile[2][4];
    tile[threadIdx.x / 4][threadIdx.x % 4] = 1 + threadIdx.x;
    cuda::ptx::fence_proxy_async();
    __syncthreads();
    if (threadIdx.x == 0) {
        cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &map, {column, row}, tile);
        cuda::ptx::cp_async_bulk_commit_group();
        cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>());
    }
}""")
x = ricci.zeros((3, 8), "float32")
module["stamp"][1, 8](ricci.TensorMap(x, box=(2, 4)), 1, 4)
print(x.numpy()[2])  # [0. 0. 0. 0. 5. 6. 7. 8.]
