"""The host time of an unchanged Triton call, through Triton's launcher and through Ricci's.

All contenders run interleaved in bursts of 200, and each figure is the median of 151 rounds. Without a GPU, or with
--do-nothing, the driver's launch returns at once and Triton's own launcher is an empty function. That leaves each
side's overhead, and flatters Triton.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
import triton_add
from common import BURST, ROOT, RawDriver, burst_of, compile_c, has_driver, interleave, pin_to_two_cores, report_target
from launch_cases import BLOCK, C_LOOP, Case
from triton.tools.tensor_descriptor import TensorDescriptor

import ricci

TILE = 16
PLAIN = f"f[1,](a0, a1, a2, {BLOCK}, BLOCK={BLOCK})"
TUNED = f"f[lambda meta: (({BLOCK} + meta['BLOCK'] - 1) // meta['BLOCK'],)](a0, a1, a2, {BLOCK})"
WITH_CDIV = f"f[lambda meta: (triton.cdiv({BLOCK}, meta['BLOCK']),)](a0, a1, a2, {BLOCK})"
TARGETS = {
    ("@jit", "patch_triton"): 1.35,
    ("@jit", "from_triton"): 1.35,
    ("@jit", "replayed"): 0.9,
    ("autotune and a grid function", "patch_triton"): 1.8,
    ("the same with triton.cdiv", "patch_triton"): 1.8,
    ("two descriptors", "compiled kernel"): 1.5,
}


def copy_tile(source, target):
    target.store([0, 0], source.load([0, 0]) + tl.full([], 1, tl.float32))


def keeping_its_launcher(kind: type) -> Any:
    """A subclass that `patch_triton` does not reach."""
    return type(kind.__name__, (kind,), {"run": kind.run, "__getitem__": kind.__getitem__})


def contenders(new_tensor: Callable[..., Any]) -> dict[tuple[str, str], tuple[Callable[[], object], Any]]:
    """The burst and the output of each, by the kind of call and who launches it."""
    own = keeping_its_launcher(triton.JITFunction), keeping_its_launcher(triton.runtime.Autotuner)
    usual = triton.JITFunction, triton.runtime.Autotuner
    ricci.patch_triton()
    ways = {
        "Triton": (own, lambda f: f),
        "patch_triton": (usual, lambda f: f),
        "from_triton": (usual, ricci.from_triton),
        "replayed": (usual, lambda f: ricci.from_triton(f, replay=True)),
    }
    configs = [triton.Config({"BLOCK": BLOCK}, num_warps=warps) for warps in (2, 4)]
    a, b, tile = new_tensor(BLOCK), new_tensor(BLOCK), new_tensor(TILE, TILE)
    found = {}
    for way, ((jit, tuner), wrap) in ways.items():
        add = jit(triton_add.add.fn)
        tuned = tuner(add, add.arg_names, configs, ["n"], None, None)
        calls = ("@jit", PLAIN, add), ("autotune and a grid function", TUNED, tuned)
        for call, statement, function in (*calls, ("the same with triton.cdiv", WITH_CDIV, tuned)):
            out = new_tensor(BLOCK)
            found[call, way] = burst_of(statement, [a, b, out], f=wrap(function), triton=triton), out
        out = new_tensor(TILE, TILE)
        descriptors = [TensorDescriptor(each, [TILE, TILE], [TILE, 1], [TILE, TILE]) for each in (tile, out)]
        found["two descriptors", way] = burst_of("f[1,](a0, a1)", descriptors, f=wrap(jit(copy_tile))), out
    copier = ricci.from_triton(triton.jit(copy_tile)[1,](*descriptors))
    found["two descriptors", "compiled kernel"] = burst_of("f[1](a0, a1)", descriptors, f=copier), out
    adder, out = ricci.from_triton(add[1,](a, b, new_tensor(BLOCK), BLOCK, BLOCK)), new_tensor(BLOCK)
    found["@jit", "compiled kernel"] = burst_of(f"f[1](a0, a1, a2, {BLOCK})", [a, b, out], f=adder), out
    return found


def use_do_nothing_driver() -> tuple[str, Callable[..., Any]]:
    """Its path, and a maker of its tensors."""
    path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
    os.environ["STANDIN_GPUS"] = "1"
    sys.path.append(str(ROOT / "tests"))
    from support import foreign, triton_standin

    driver, reader = triton_standin.Driver(), ctypes.CDLL(compile_c(ROOT / "bench/tensor_view.c"))
    driver.launcher_cls = lambda *kernel: lambda *args: None
    driver.utils.load_binary = lambda *code: (1, 1, 32, 0, 1024)
    driver.utils.unload_module = lambda module: None
    triton.runtime.driver.set_active(driver)

    class Tensor(ctypes.Structure):
        _fields_ = (("described", foreign.DLTensor),)
        __dlpack_c_exchange_api__ = foreign.table_capsule(reader.view, reader.current_stream)
        dtype = torch.float32

        def data_ptr(self) -> int:
            return self.described.data

    def new_tensor(*shape: int) -> Tensor:
        array = triton_standin.GpuTensor(shape)
        tensor = Tensor(array.tensor)
        tensor.array = array
        return tensor

    return path, new_tensor


def check(found: dict[tuple[str, str], tuple[Callable[[], object], Any]]) -> None:
    results = {}
    for key, (burst, out) in found.items():
        out.zero_()
        burst()
        results[key] = out.clone()
    for (call, way), result in results.items():
        if not (result.any() and torch.equal(result, results[call, "Triton"])):
            raise SystemExit(f"{call} through {way} differs from Triton's own result.")
    print("Every result is bit for bit Triton's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--do-nothing", action="store_true", help="use the do-nothing driver even with a GPU")
    parser.add_argument("--rounds", type=int, default=151)
    options = parser.parse_args()
    on_gpu = has_driver() and not options.do_nothing
    os.environ["RICCI_DEVICE"] = "cuda"
    if on_gpu:
        path, new_tensor = "libcuda.so.1", lambda *shape: torch.rand(shape, device="cuda")
    else:
        path, new_tensor = use_do_nothing_driver()
    print(f"{ricci.device().name if on_gpu else 'A do-nothing driver, and no GPU'}; Triton {triton.__version__}")
    ricci.synchronize()
    case = Case(4, RawDriver(path), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c")).launch_loop, None)
    found = contenders(new_tensor)
    bursts = {(C_LOOP, ""): case.bursts[C_LOOP, "integers"]} | {key: burst for key, (burst, _) in found.items()}
    pin_to_two_cores()
    interleave(bursts, ricci.synchronize, rounds=3)
    times = {
        key: host / BURST * 1e9 for key, (host, _) in interleave(bursts, ricci.synchronize, options.rounds).items()
    }
    ratios = {key: time / times[C_LOOP, ""] for key, time in times.items()}
    for key in sorted(times):
        print(f"{key[0]:<32}{key[1]:<18}{times[key]:>9,.0f} ns" + (f"{ratios[key]:7.2f}x" if on_gpu else ""))
    if on_gpu:
        check(found)
        for key, limit in TARGETS.items():
            report_target(", ".join(key), ratios[key], limit, "x C")


if __name__ == "__main__":
    main()
