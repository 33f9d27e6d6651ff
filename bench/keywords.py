"""The time of a launch by keywords, and of one with a dict for a struct, against a C loop of the same kernel.

The method is that of launch.py. Without a GPU, the driver's launch returns at once, which leaves Ricci's overhead.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from common import BURST, ROOT, RawDriver, burst_of, compile_c, has_driver, interleave, pin_to_two_cores, report_target
from launch import cuda_torch
from launch_cases import BLOCK, C_LOOP

import ricci

SOURCE = """
extern "C" __global__ void add(const float* a, const float* b, float* out, int n = 128) {
    if (threadIdx.x < n) atomicAdd(out + threadIdx.x, a[threadIdx.x] + b[threadIdx.x]);
}
struct Add { const float *a, *b; float* out; int n; };
extern "C" __global__ void add_struct(Add p) {
    if (threadIdx.x < p.n) atomicAdd(p.out + threadIdx.x, p.a[threadIdx.x] + p.b[threadIdx.x]);
}
"""
# The kernel, the call, and the most that it may cost against the C loop.
CALLS = {
    "by position": ("add", "launcher(a0, a1, a2, 128)", None),
    "with a default": ("add", "launcher(a0, a1, a2)", 1.2),
    "one keyword": ("add", "launcher(a0, a1, a2, n=128)", 1.2),
    "four keywords, out of order": ("add", "launcher(n=128, out=a2, b=a1, a=a0)", 1.2),
    "a new dict of four fields": ("add_struct", "launcher({'a': a0, 'b': a1, 'out': a2, 'n': 128})", 1.4),
}


def c_loop(driver: RawDriver, loops: ctypes.CDLL, ptx: str, name: str, parameters: list[bytes]) -> Callable[[], object]:
    library, entry, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    code = ptx.encode()
    driver.call("cuLibraryLoadData", 12000, ctypes.byref(library), code, None, None, 0, None, None, 0)
    driver.call("cuLibraryGetKernel", 12000, ctypes.byref(entry), library, name.encode())
    driver.call("cuKernelGetFunction", 12000, ctypes.byref(function), entry)
    launch = ctypes.c_void_p(driver.address("cuLaunchKernel", 4000))
    packed = (ctypes.c_char_p * len(parameters))(*parameters)
    return lambda: loops.launch_loop(launch, function, BLOCK, packed, BURST)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=151)
    rounds, on_gpu, path = parser.parse_args().rounds, has_driver(), "libcuda.so.1"
    if not on_gpu:
        path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
        os.environ["STANDIN_GPUS"] = "1"
        print("No GPU is used. These are Ricci's own overheads, against a do-nothing driver.")
    os.environ["RICCI_DEVICE"] = "cuda"
    driver, loops = RawDriver(path), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c"))
    module, inputs = ricci.compile(SOURCE), np.random.default_rng(0).integers(1, 100, (3, BLOCK)).astype("float32")
    kinds: dict[str, list[Any]] = {"Ricci arrays": (arrays := [ricci.array(row) for row in inputs])}
    if torch := on_gpu and cuda_torch():
        kinds["torch tensors"] = [torch.from_dlpack(each) for each in arrays]
    ricci.synchronize()  # makes the context, which the C loops use too
    words = [struct.pack("<Q", each) for each in (*(array.ptr for array in arrays), BLOCK)]
    bursts = {
        (C_LOOP, name): c_loop(driver, loops, module.ptx or "", name, parameters)
        for name, parameters in (("add", words), ("add_struct", [b"".join(words)]))
    }
    for way, (name, call, _) in CALLS.items():
        bursts |= {(way, kind): burst_of(call, args, launcher=module[name][1, BLOCK]) for kind, args in kinds.items()}

    pin_to_two_cores()
    interleave(bursts, ricci.synchronize, rounds=3)
    host = {key: pair[0] / BURST * 1e9 for key, pair in interleave(bursts, ricci.synchronize, rounds).items()}
    for key, time in host.items():
        print(f"{', '.join(key):<48}{time:8,.0f} ns")
    if not on_gpu:
        return
    for key, burst in bursts.items():
        arrays[2].fill(0)
        ricci.synchronize()
        burst()
        ricci.synchronize()
        if not (arrays[2].numpy() == BURST * (inputs[0] + inputs[1])).all():
            raise SystemExit(f"{key} gave a wrong result.")
    for way, (name, _, limit) in CALLS.items():
        for kind in kinds if limit else ():
            report_target(f"{way}, {kind}", host[way, kind] / host[C_LOOP, name], limit, "x C")


if __name__ == "__main__":
    main()
