"""Other ways to launch a kernel of three arrays and a length from Python, each as its documentation has it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any

from common import burst_of
from launch_cases import BLOCK, Case

Row = tuple[tuple[str, str], Callable[[], object]]
TENSORS = "torch tensors"
OVERWRITES = "torch.add(a, b, out=c)"  # every other contender adds to the output

SOURCE = """extern "C" __global__ void add(const float* a, const float* b, float* out, int n) {
    if (threadIdx.x < n) atomicAdd(out + threadIdx.x, a[threadIdx.x] + b[threadIdx.x]);
}"""


def cuda_bindings(case: Case) -> Iterator[Row]:
    import ctypes

    from cuda.bindings import driver

    names = {"launch": driver.cuLaunchKernel, "function": driver.CUfunction(case.function.value)}
    names["types"] = (ctypes.c_void_p,) * 3 + (ctypes.c_int,)
    statement = f"launch(function, 1, 1, 1, {BLOCK}, 1, 1, 0, 0, ((a0, a1, a2, a3), types), 0)"
    yield ("cuda.bindings", "integers"), burst_of(statement, case.kinds["integers"], **names)


def cuda_core(case: Case) -> Iterator[Row]:
    import numpy as np
    from cuda import core

    device = core.Device()
    device.set_current()
    names = {"launch": core.launch, "stream": device.default_stream, "config": core.LaunchConfig(grid=1, block=BLOCK)}
    names |= {"kernel": core.ObjectCode.from_ptx(case.ptx).get_kernel("add"), "n": np.int32(BLOCK)}
    statement = "launch(stream, config, kernel, a0.data_ptr(), a1.data_ptr(), a2.data_ptr(), n)"
    yield ("cuda.core", TENSORS), burst_of(statement, case.kinds[TENSORS], **names)


def cupy(case: Case) -> Iterator[Row]:
    import cupy

    args = [*map(cupy.from_dlpack, case.arrays), cupy.int32(BLOCK)]
    statement = f"kernel((1,), ({BLOCK},), (a0, a1, a2, a3))"
    yield ("CuPy RawKernel", "CuPy arrays"), burst_of(statement, args, kernel=cupy.RawKernel(SOURCE, "add"))


def torch(case: Case) -> Iterator[Row]:
    import torch

    args = case.kinds[TENSORS]
    yield (OVERWRITES, TENSORS), burst_of("add(a0, a1, out=a2)", args, add=torch.add)
    names = {"launch": torch._C._StaticCudaLauncher._launch_kernel, "function": case.function.value}
    statement = f"launch(function, 1, 1, 1, {BLOCK // 32}, 0, 'OOOi', (a0, a1, a2, a3), 0)"
    yield ("torch StaticCudaLauncher", TENSORS), burst_of(statement, args, **names)
    statement = f"kernel((1, 1, 1), ({BLOCK}, 1, 1), [a0, a1, a2, a3])"
    kernel = torch.cuda._compile_kernel(SOURCE, "add")
    yield ("torch.cuda._compile_kernel", TENSORS), burst_of(statement, args, kernel=kernel)


def triton(case: Case) -> Iterator[Row]:
    add, args = importlib.import_module("triton_add").add, case.kinds[TENSORS]
    compiled = add[1,](*args, BLOCK)
    yield ("Triton @jit", TENSORS), burst_of(f"add[1,](a0, a1, a2, a3, {BLOCK})", args, add=add)
    yield ("Triton compiled kernel", TENSORS), burst_of(f"go(a0, a1, a2, a3, {BLOCK})", args, go=compiled[1, 1, 1])


def tvm_ffi(case: Case) -> Iterator[Row]:
    from tvm_ffi import cpp

    stub = f"""{SOURCE}
    void go(tvm::ffi::TensorView a, tvm::ffi::TensorView b, tvm::ffi::TensorView out, int n) {{
        auto stream = (cudaStream_t)TVMFFIEnvGetStream(a.device().device_type, a.device().device_id);
        add<<<1, {BLOCK}, 0, stream>>>((float*)a.data_ptr(), (float*)b.data_ptr(), (float*)out.data_ptr(), n);
    }}"""
    module = cpp.load_inline("ricci_bench", cuda_sources=stub, functions=["go"])
    yield ("tvm-ffi", TENSORS), burst_of("go(a0, a1, a2, a3)", case.kinds[TENSORS], go=module.go)


def bursts(case: Case) -> tuple[dict[tuple[str, str], Callable[[], object]], dict[str, str]]:
    """The peers that run here, and why each of the others does not."""
    found, absent = {}, {}
    peers: tuple[Any, ...] = (cuda_bindings, cuda_core, cupy, torch, triton, tvm_ffi)
    for peer in peers:
        try:
            for key, burst in peer(case):
                burst()
                found[key] = burst
        except Exception as error:  # several of these interfaces are private, and change between releases
            absent[peer.__name__] = f"{type(error).__name__}: {error}".splitlines()[0]
    return found, absent
