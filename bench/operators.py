"""The host time of an operator's call in PyTorch, in JAX and with Ricci's arrays, against what it replaces.

All contenders run interleaved in bursts of 200, and each figure is the median of the rounds. Without a GPU, the
driver's launch returns at once, which leaves Ricci's own overheads: with its arrays, in XLA's handler and in tuning.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from common import BURST, ROOT, RawDriver, burst_of, compile_c, has_driver, interleave, pin_to_two_cores, report_target
from launch_cases import C_LOOP, Case

import ricci

SIZE, CHAIN = 256, 50
SOURCE = """
#define EACH int i = threadIdx.x; if (i < n)
__global__ void add(const float* a, const float* b, float* c, int n) { EACH c[i] = a[i] + b[i]; }
__global__ void square(const float* x, float* y, int n) { EACH y[i] = x[i] * x[i]; }
__global__ void slope(const float* g, const float* x, float* d, int n) { EACH d[i] = 2 * x[i] * g[i]; }
"""
Bursts = dict[str, Callable[[], object]]


def require(is_right: Any, what: str) -> None:
    if not is_right:
        raise SystemExit(f"{what} gave a wrong result.")


def with_arrays(kernels: Any, add: Any, inputs: Any, on_gpu: bool) -> Bursts:
    a, b, c = map(ricci.array, inputs)
    kernel = kernels["add"]

    def launch(a: Any, b: Any, c: Any, *, block: int) -> None:
        kernel[1, block](a, b, c, SIZE)

    tuned = ricci.tune(block=[SIZE, 2 * SIZE], isolate=on_gpu)(launch)
    tuned(a, b, c)
    require(
        not on_gpu or ((add(a, b).numpy() == c.numpy()).all() and (c.numpy() == inputs[0] + inputs[1]).all()), "add"
    )
    by_hand = f"kernel[1, {SIZE}](a0, a1, empty({SIZE}, 'float32'), {SIZE})"
    return {
        "Ricci: empty and a launch": burst_of(by_hand, [a, b], kernel=kernel, empty=ricci.empty),
        "Ricci: the operator": burst_of("add(a0, a1)", [a, b], add=add),
        "a function": burst_of("launch(a0, a1, a2, block=block)", [a, b, c], launch=launch, **tuned.best(a, b, c)),
        "the same function, tuned": burst_of("tuned(a0, a1, a2)", [a, b, c], tuned=tuned),
    }


def with_torch(kernels: Any, add: Any, inputs: Any, where: str = "cuda") -> Bursts:
    import torch

    a, b, pull = (torch.tensor(each, device=where) for each in inputs)
    x, forward, backward = a.clone().requires_grad_(), kernels["square"], kernels["slope"]
    slope = ricci.op(lambda g, x, d: backward.over(x.size)(g, x, d, x.size), lambda g, x: x)
    square = ricci.op(lambda x, y: forward.over(x.size)(x, y, x.size), lambda x: x, lambda g, y, x: slope(g, x))

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Any) -> Any:
            context.save_for_backward(x)
            forward.over(x.numel())(x.contiguous(), y := torch.empty_like(x), x.numel())
            return y

        @staticmethod
        def backward(context: Any, g: Any) -> Any:
            (x,) = context.saved_tensors
            backward.over(x.numel())(g.contiguous(), x.contiguous(), d := torch.empty_like(x), x.numel())
            return d

    require(torch.equal(add(a, b), a + b), "PyTorch's add")
    for function in (square, Square.apply):
        require(torch.allclose(torch.autograd.grad(function(x), x, pull)[0], 2 * a * pull), "The gradient")
    both = "grad(function(a0), a0, a1)"
    return {
        "PyTorch: a + b": burst_of("a0 + a1", [a, b]),
        "PyTorch: the operator": burst_of("add(a0, a1)", [a, b], add=add),
        "PyTorch: the operator through the dispatcher": burst_of("add(a0, a1)", [a, b], add=add.torch_op(a, b)),
        "PyTorch: an autograd.Function, both ways": burst_of(
            both, [x, pull], function=Square.apply, grad=torch.autograd.grad
        ),
        "PyTorch: the operator, both ways": burst_of(both, [x, pull], function=square, grad=torch.autograd.grad),
    }


def with_jax(add: Any, inputs: Any) -> Bursts:
    import jax

    def chain(a: Any, b: Any) -> Any:
        for _ in range(CHAIN):
            a = add(a, b)
        return a

    def burst(program: Any) -> Callable[[], object]:
        require(np.allclose(program(a, b), inputs[0] + CHAIN * inputs[1]), "JAX's chain")
        # JAX may queue the work from another thread, so its time counts until the result is there.
        return lambda: jax.block_until_ready([program(a, b) for _ in range(BURST // CHAIN)])

    a, b = jax.device_put([inputs[0], inputs[1]])
    without_graphs = jax.jit(chain, compiler_options={"xla_gpu_enable_command_buffer": ""})
    return {
        f"JAX: each of {CHAIN} in one jit": burst(jax.jit(chain)),
        "JAX: the same without XLA's graphs": burst(without_graphs),
    }


def with_handler(add: Any, inputs: Any) -> Bursts:
    import jax

    sys.path.insert(0, str(ROOT / "tests"))
    from support import xla

    caller = ctypes.CDLL(compile_c(ROOT / "tests/support/xla.c", f"-I{jax.ffi.include_dir()}"))
    arrays = list(map(ricci.array, inputs))
    request = xla.request(*xla.traced(add, ricci.devices(), *inputs[:2]), 0, 0, arrays[:2], arrays[2:], BURST)
    require(not caller.xla_call(request), "The handler")
    return {"XLA's handler, called from C": lambda arrays=arrays: caller.xla_call(request)}


def targets(us: dict[str, float]) -> Iterator[dict[str, Any]]:
    for ours, theirs, limit in (
        ("PyTorch: the operator", "PyTorch: a + b", 1.1),
        ("PyTorch: the operator, both ways", "PyTorch: an autograd.Function, both ways", 1),
        (f"JAX: each of {CHAIN} in one jit", C_LOOP, 2),
    ):
        if ours in us:
            yield report_target(f"{ours}, over {theirs}", us[ours] / us[theirs], limit, "x")
    yield report_target("what a tuned call adds", us["the same function, tuned"] - us["a function"], 0.5, " us")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    rounds, on_gpu, path = parser.parse_args().rounds, has_driver(), "libcuda.so.1"
    os.environ |= {"RICCI_DEVICE": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not on_gpu:
        path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
        os.environ["STANDIN_GPUS"] = "1"
    print(ricci.device().name if on_gpu else "No GPU is used. These are overheads against a do-nothing driver.")
    pin_to_two_cores()
    ricci.synchronize()
    kernels, inputs = ricci.compile(SOURCE), np.random.default_rng(0).integers(1, 9, (3, SIZE)).astype("float32")
    add = ricci.op(lambda a, b, c: kernels["add"][1, SIZE](a, b, c, SIZE), lambda a, b: a)
    case = Case(4, RawDriver(path), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c")).launch_loop, None)
    bursts = {C_LOOP: case.bursts[C_LOOP, "integers"]} | with_arrays(kernels, add, inputs, on_gpu)
    if on_gpu and importlib.util.find_spec("torch"):
        bursts |= with_torch(kernels, add, inputs)
    if importlib.util.find_spec("jax"):
        bursts |= with_jax(add, inputs) if on_gpu else with_handler(add, inputs)
    us = {name: host / BURST * 1e6 for name, (host, _) in interleave(bursts, ricci.synchronize, rounds).items()}
    for name, time in us.items():
        print(f"{name:48}{time:8.2f} us")
    return 0 if all([each["met"] for each in targets(us)]) else 1


if __name__ == "__main__":
    sys.exit(main())
