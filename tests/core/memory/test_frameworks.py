"""Ricci inside PyTorch, CuPy and JAX, and across processes."""

import functools
import multiprocessing
import os
import threading

import numpy as np
import pytest
from support.compiling import require_nvrtc
from support.kernels import from_cuda, from_ptx
from support.standin import run_python, run_script

import ricci


@pytest.fixture
def where(device):
    return "cpu" if device.is_reference else f"cuda:{device.index}"


@functools.cache
def _recipe():
    """Operators that are registered by hand, with bare launches."""
    import torch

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

    @torch.library.custom_op("mine::cube_", mutates_args=["x"])
    def cube_(x: torch.Tensor) -> None:
        cubes[x.dtype].over(x.numel())(x, x, x.numel())

    return {"cube": cube, "cube_": cube_}


@pytest.fixture
def recipe(torch, device):
    require_nvrtc()
    return _recipe()


def test_a_custom_op_passes_opcheck_and_gradcheck(torch, where, recipe):
    x = torch.randn(5, 3, dtype=torch.float64, device=where, requires_grad=True)
    for operator, argument in ((recipe["cube"], x.T), (recipe["cube_"], x.detach().clone())):
        assert set(torch.library.opcheck(operator, (argument,)).values()) == {"SUCCESS"}
    assert torch.autograd.gradcheck(recipe["cube"], (x,))


def test_a_custom_op_compiles_as_one_graph(torch, where, recipe):
    def loss(x):
        factor = torch.full_like(x, 2)
        recipe["cube_"](factor)
        return (recipe["cube"](x) * factor).sum()

    x = torch.arange(4.0, device=where, requires_grad=True)
    # On a CPU, the default backend would spend half a minute in a C++ compiler.
    torch.compile(loss, fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor")(x).backward()
    assert x.grad.tolist() == [0, 24, 96, 216]


def test_a_mutating_custom_op_tells_autograd_of_its_write(torch, where, recipe):
    weight, saved = torch.ones(1, device=where, requires_grad=True), torch.full((1,), 2.0, device=where)
    product = weight * saved
    recipe["cube_"](saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize(
    ("dtype", "element"),
    [("bfloat16", "__nv_bfloat16"), ("float8_e4m3fn", "__nv_fp8_e4m3"), ("float8_e5m2", "__nv_fp8_e5m2")],
)
def test_narrow_parameters_that_require_grad(torch, where, dtype, element):
    kernel = from_cuda(f"""#include <cuda_bf16.h>\n#include <cuda_fp8.h>
      __global__ void k({element}* x) {{ x[threadIdx.x] = {element}(2 * (float)x[threadIdx.x]); }}""")
    parameter = torch.nn.Parameter(torch.arange(4.0, device=where).to(getattr(torch, dtype)))
    for _ in range(2):
        kernel[1, 4](parameter)
    assert parameter.float().tolist() == [0, 4, 8, 12]
    with pytest.raises(ricci.ArgumentError, match=f"expected {dtype}, got a float16"):
        kernel[1, 4](parameter.half())


@pytest.mark.gpu
def test_a_launch_on_the_autograd_thread_follows_the_forward_passs_side_stream(torch):
    scale, threads = from_cuda("KERNEL k(const float* x, float* y) { *y = 3 * *x; }")[1, 1], set()

    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            threads.add(threading.get_ident())
            torch.cuda._sleep(20_000_000)  # a launch on another stream would overtake this
            y, late = torch.empty_like(x), x + 1
            scale(late, y)
            return y

        backward = forward

    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1, device="cuda", requires_grad=True)
        y = Triple.apply(x)
        y.backward(torch.full_like(y, 4))
        assert (y.item(), x.grad.item(), len(threads)) == (6, 15, 2)


@pytest.mark.gpu
def test_a_tensor_on_a_gpu_that_is_not_current(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(4, device="cuda:1")
    ricci.templates.axpy()(2, x, x)
    assert (x.tolist(), torch.cuda.current_device()) == ([3] * 4, 0)


@pytest.mark.gpu
def test_cupy_takes_an_array_without_a_copy():
    cupy, array = pytest.importorskip("cupy"), ricci.zeros(4, "float32").fill(2)
    for view in (cupy.asarray(array), cupy.from_dlpack(array)):
        assert (view.data.ptr, view.tolist()) == (array.ptr, [2] * 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_arrays_are_inputs_and_an_array_goes_to_jax_without_a_copy(device, dtype):
    jax = pytest.importorskip("jax")
    home = jax.devices("cpu")[0] if device.is_reference else jax.devices()[device.index]
    x, out = jax.device_put(np.arange(8).astype(jax.numpy.dtype(dtype)), home) * 2, ricci.empty(8, dtype)
    ricci.templates.vector_add(dtype)(x, x, out)
    shared = jax.numpy.from_dlpack(out)
    assert (shared.unsafe_buffer_pointer(), shared.tolist()) == (out.ptr, list(range(0, 32, 4)))
    with pytest.raises(ricci.ArgumentError, match="read-only"):
        ricci.templates.vector_add(dtype)(out, out, x)


def test_each_rank_makes_a_context_only_on_its_own_gpu(tmp_path, torch):
    (tmp_path / "rank.py").write_text("""import ctypes, os, ricci
driver, rank, context = ctypes.CDLL(os.environ["RICCI_LIBCUDA"]), int(os.environ["LOCAL_RANK"]), ctypes.c_void_p()
add = ricci.templates.vector_add().over(4)
driver.cuCtxSetCurrent(ctypes.c_size_t(rank + 1))  # what torch.cuda.set_device does
x = ricci.zeros(4, "float32")
with ricci.Stream(), ricci.Batch() as batch:
    batch.add(add, x, x, ricci.pinned(4, "float32"), 4)
ricci.synchronize()
os.write(1, f"{rank} {x.device.index} {ctypes.c_int.in_dll(driver, 'standin_contexts').value}\\n".encode())""")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = run_python(*torchrun, tmp_path / "rank.py")
    assert sorted(result.stdout.splitlines()) == ["0 0 1", "1 1 2"], result.stderr  # the last is a bit for each GPU


def _in_worker(kernel, device):
    with device:
        out = ricci.zeros(1, "int32")
        kernel[1, 1](out)
        return os.getpid(), out.numpy().item()


def test_a_kernel_pickles_to_a_spawned_worker(device):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        worker, answer = pool.apply(_in_worker, (from_ptx("st.u32 [%d0], 7;"), device))
    assert (worker != os.getpid(), answer) == (True, 7)


FORKS = """import gc, os, torch, ricci
x, stream, batch = ricci.zeros(4, "float32").fill(1), ricci.Stream(), ricci.Batch()
add = ricci.templates.vector_add().over(4)
batch.add(add, x, x, x, 4)
things = [ricci.zeros(1 << 25, "float32"), ricci.pinned(4, "int8"), ricci.Event().record(), batch.graph()]

def drop_everything(worker):
    things.clear()
    gc.collect()

loader = torch.utils.data.DataLoader(range(6), 3, num_workers=2, worker_init_fn=drop_everything,
                                     multiprocessing_context="fork")
print([each.tolist() for each in loader], flush=True)
if not os.fork():
    try:
        add(x, x, x, 4)
    except ricci.CudaError as error:
        print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
things[3].launch()
print(x.numpy())"""


@pytest.mark.parametrize("library", ["standin", pytest.param(None, marks=pytest.mark.gpu)])
def test_forked_workers_are_unharmed_and_a_forked_launch_is_told_to_spawn(torch, library):
    assert run_script(FORKS, library=library) == "[[0, 1, 2], [3, 4, 5]]\nTrue\n[2. 2. 2. 2.]\n"
