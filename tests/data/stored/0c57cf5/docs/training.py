import torch, ricci

kernels = ricci.compile("""
template <typename T> __global__ void cube(const T* x, T* y, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * x[i] * x[i];
}""")
cubes = {torch.float32: kernels["cube<float>"], torch.float64: kernels["cube<double>"]}


@torch.library.custom_op("mine::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    y = x.new_empty(x.shape)
    cubes[x.dtype].over(x.numel())(x.contiguous(), y, x.numel())
    return y


cube.register_fake(lambda x: x.new_empty(x.shape))
cube.register_autograd(
    lambda ctx, dy: 3 * ctx.saved_tensors[0] ** 2 * dy,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

x = torch.tensor([1.0, 2.0], device="cpu" if ricci.device().is_reference else "cuda", requires_grad=True)
cube(x).sum().backward()
print(x.grad.tolist())  # [3.0, 12.0]

@torch.library.custom_op("mine::cube_", mutates_args=["x"])
def cube_(x: torch.Tensor) -> None:
    cubes[x.dtype].over(x.numel())(x, x, x.numel())
