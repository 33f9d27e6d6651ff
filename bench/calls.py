"""Each way that a script calls Ricci, beside a loop in C, ctypes, and the library that its user came from.

All rows run interleaved in one process pinned to two cores, and each result is checked. Without a GPU, or with
--do-nothing, launches return at once, and a stand-in tensor takes PyTorch's place. That leaves Ricci's own overhead.
Adam is interleaved with its own peer afterwards, and Triton's rows are in triton_launch.py.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import calls_adam
import numpy as np
from common import BURST, ROOT, RawDriver, burst_of, compile_c, has_driver, interleave, pin_to_two_cores, report_target

import ricci
from ricci import templates

N = 256
SOURCE = """
struct Three { const float *a, *b; float* c; int n; };
extern "C" __global__ void add(const float* a, const float* b, float* c, int n) {
    if (threadIdx.x < n) c[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}
extern "C" __global__ void packed(Three t) {
    if (threadIdx.x < t.n) t.c[threadIdx.x] = t.a[threadIdx.x] + t.b[threadIdx.x];
}"""
MODEL = "fn model(x: f32[1, 256], w: f32[256, 256]) -> f32[1, 256] { tanh(tanh(x @ w) @ w) }"

C_LOOP, C_ORDERED, C_GRAPH = "C loop", "C loop on a side stream, with the same events", "C cuGraphLaunch of that graph"
SIDE, GRAPH = "stream= another PyTorch stream", "upload, model and download as one graph"
# Each row's statement, the name that has its result, and its limit: a ratio to C, or the peer that it must beat.
ROWS: dict[str, tuple[str, str, float | str | None]] = {
    "ctypes, packed at each call": (
        "values = [c_void_p(a.data_ptr()), c_void_p(b.data_ptr()), c_void_p(c.data_ptr()), c_int(256)]; "
        "launch(function, 1, 1, 1, 256, 1, 1, 0, None, pointers(*map(addressof, values)), None)",
        "c",
        None,
    ),
    "a kept launcher": ("go(a, b, c, 256)", "c", 1.12),
    "kernel.over(n)": ("add.over(256)(a, b, c, 256)", "c", None),
    "configure at each call": ("add.configure(1, 256, shared=1024)(a, b, c, 256)", "c", 1.15),
    "a NumPy scalar": ("go(a, b, c, n32)", "c", 1.15),
    "a ctypes scalar": ("go(a, b, c, nc)", "c", None),
    "ricci.strided": ("go(strided(a), b, c, 256)", "c", 1.15),
    "stream= PyTorch's current stream": ("on_current(a, b, c, 256)", "c", 1.2),
    SIDE: ("on_side(a, b, c, 256)", "c", None),
    "CuPy arrays": ("go(ca, cb, cc, 256)", "cc", "CuPy's RawKernel"),
    "CuPy's RawKernel": ("raw((1,), (256,), (ca, cb, cc, n32))", "cc", None),
    "two JAX inputs that are ready": ("go(ja, jb, jc, 256)", "jc", 2.0),
    "a struct from ricci.pack": ("packed(pack('const f32*, const f32*, f32*, i32', a, b, c, 256))", "c", 1.3),
    "ricci.empty and a launch": (
        "go(ra, rb, new := empty(256, 'float32'), 256)",
        "new",
        "torch.empty_like and a launch",
    ),
    "torch.empty_like and a launch": ("go(a, b, new := torch.empty_like(a), 256)", "new", None),
    "templates.vector_add": ("vector_add(a, b, c)", "c", "torch.add(out=)"),
    "torch.add(out=)": ("torch.add(a, b, out=c)", "c", None),
    "templates.sum": ("total(a, one)", "one", "torch.sum(out=)"),
    "torch.sum(out=)": ("torch.sum(a, 0, keepdim=True, out=one)", "one", None),
}
A, B = np.random.default_rng(0).integers(1, 100, (2, N)).astype("float32")


def standin_tensors() -> Callable[[Any], Any]:
    """Makes arrays that are read through DLPack's C table, as PyTorch's are."""
    sys.path.append(str(ROOT / "tests"))
    from support import foreign

    reader = ctypes.CDLL(compile_c(ROOT / "bench/tensor_view.c"))

    class Tensor(ctypes.Structure):
        _fields_ = (("described", foreign.DLTensor),)
        __dlpack_c_exchange_api__ = foreign.table_capsule(reader.view, reader.current_stream)

        def data_ptr(self) -> int:
            return self.described.data

    def tensor(values: Any) -> Tensor:
        array = foreign.ExchangeArray(ricci.array(values))
        made = Tensor(array.tensor)
        made.array = array
        return made

    return tensor


def make_names(on_gpu: bool, tensor: Callable[[Any], Any]) -> dict[str, Any]:
    module = ricci.compile(SOURCE)
    add = module["add"]
    names = {name: getattr(ctypes, name) for name in ("c_void_p", "c_int", "addressof")}
    names |= {name: getattr(ricci, name) for name in ("empty", "pack", "strided")}
    names |= {"a": tensor(A), "b": tensor(B), "c": tensor(0 * A), "one": tensor(A[:1])}
    names |= {"ra": ricci.array(A), "rb": ricci.array(B), "n32": np.int32(N), "nc": ctypes.c_int(N)}
    names |= {"module": module, "add": add, "go": add[1, N], "packed": module["packed"][1, N]}
    names |= {"vector_add": templates.vector_add(), "total": templates.sum(), "pointers": ctypes.c_void_p * 4}
    current, side = 0, ricci.Stream()
    if on_gpu:
        import cupy
        import jax.numpy as jnp
        import torch

        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        names |= {"torch": torch, "raw": cupy.RawKernel(SOURCE, "add"), "jc": ricci.zeros(N, "float32")}
        names |= {"ca": cupy.asarray(A), "cb": cupy.asarray(B), "cc": cupy.zeros(N, "float32")}
        names |= {"ja": jnp.asarray(A).block_until_ready(), "jb": jnp.asarray(B).block_until_ready()}
    return names | {"on_current": add.configure(1, N, stream=current), "on_side": add.configure(1, N, stream=side)}


def c_bursts(names: dict[str, Any], driver: RawDriver, loops: Any) -> dict[str, Callable[[], object]]:
    """Also adds the names that ctypes launches with."""
    library, entry, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    text = names["module"].ptx.encode()
    driver.call("cuLibraryLoadData", 12000, ctypes.byref(library), text, None, None, 0, None, None, 0)
    driver.call("cuLibraryGetKernel", 12000, ctypes.byref(entry), library, b"add")
    driver.call("cuKernelGetFunction", 12000, ctypes.byref(function), entry)
    values = [*(ctypes.c_uint64(names[name].data_ptr()) for name in "abc"), ctypes.c_int(N)]
    packed = (ctypes.c_void_p * 4)(*map(ctypes.addressof, values))
    streams, events = [ricci.Stream(), ricci.Stream()], [ctypes.c_void_p(), ctypes.c_void_p()]
    for event in events:
        driver.call("cuEventCreate", 2000, ctypes.byref(event), 2)  # without timing
    calls = map(driver.address, ("cuEventRecord", "cuStreamWaitEvent", "cuEventQuery"), (2000, 3020, 2000))
    ordering = (ctypes.c_void_p * 7)(*calls, *(each.handle for each in streams), *events)
    names |= {"launch": driver.library.cuLaunchKernel, "function": function, "kept": (text, values, streams)}
    launch = ctypes.c_void_p(driver.address("cuLaunchKernel", 4000))
    return {
        C_LOOP: lambda: loops.launch_loop(launch, function, N, packed, BURST) and sys.exit(f"{C_LOOP} failed."),
        C_ORDERED: lambda: (
            loops.ordered_loop(launch, function, N, packed, ordering, BURST) and sys.exit(f"{C_ORDERED} failed.")
        ),
    }


def graph_bursts(driver: RawDriver, loops: Any, checks: bool) -> dict[str, Callable[[], object]]:
    model, weights = ricci.lang.loads(MODEL).model, np.random.default_rng(1).normal(0, 0.05, (N, N)).astype("float32")
    given, taken, w = ricci.pinned((1, N), "float32"), ricci.pinned((1, N), "float32"), ricci.array(weights)
    with ricci.capture() as graph:
        taken.copy_from(model(ricci.empty((1, N), "float32").copy_from(given), w))
    given.copy_from(A[None] / 100)
    graph.launch()
    if checks:
        np.testing.assert_allclose(taken.numpy()[0], np.tanh(np.tanh(A / 100 @ weights) @ weights), atol=5e-3)
    launch, handle = ctypes.c_void_p(driver.address("cuGraphLaunch", 10000)), ctypes.c_void_p(graph._handle)
    return {
        GRAPH: burst_of("graph.launch()", [], graph=graph),
        C_GRAPH: lambda: loops.graph_loop(launch, handle, BURST),
    }


def check_rows(rows: dict[str, tuple[str, str, Any]], names: dict[str, Any]) -> None:
    for row, (statement, result, _) in rows.items():
        scope = dict(names)
        if result in scope:
            templates.fill()(0, scope[result])
        else:  # the memory that the new array will get
            templates.fill()(0, [ricci.empty(N, "float32") for _ in range(8)])
            templates.fill()(0, [names["torch"].empty_like(names["a"]) for _ in range(8)])
        ricci.synchronize()
        exec(statement, scope)
        ricci.synchronize()
        if not (ricci.array(scope[result]).numpy() == (A.sum() if result == "one" else A + B)).all():
            raise SystemExit(f"{row} gave a wrong result.")


def targets(host: dict[str, float]) -> Iterator[dict[str, Any]]:
    for row, (_, _, limit) in ROWS.items():
        if isinstance(limit, str):
            yield report_target(f"{row}, over {limit}", host[row] / host[limit], 1, "x")
        elif limit:
            yield report_target(row, host[row] / host[C_LOOP], limit, "x C")
    for row, peer in ((SIDE, C_ORDERED), (GRAPH, C_GRAPH)):
        yield report_target(f"{row}, beyond C", host[row] - host[peer], 500, " ns")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--do-nothing", action="store_true", help="use the do-nothing driver even with a GPU")
    parser.add_argument("--rounds", type=int, default=101)
    options = parser.parse_args()
    on_gpu, path = has_driver() and not options.do_nothing, "libcuda.so.1"
    os.environ |= {"RICCI_DEVICE": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if on_gpu:
        import torch

        print(f"{ricci.device().name}; every check is on.")
        tensor = lambda values: torch.tensor(values, device="cuda")  # noqa: E731
    else:
        print("No GPU is used. These are Ricci's own overheads, against a do-nothing driver, with stand-in tensors.")
        path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
        tensor = standin_tensors()
    driver, loops = RawDriver(path), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c"))
    names = make_names(on_gpu, tensor)
    bursts = c_bursts(names, driver, loops) | graph_bursts(driver, loops, on_gpu)
    rows = {row: each for row, each in ROWS.items() if on_gpu or not ("torch." in each[0] or each[1] in ("cc", "jc"))}
    bursts |= {row: burst_of(statement, [], **names) for row, (statement, _, _) in rows.items()}
    pin_to_two_cores()
    interleave(bursts, ricci.synchronize, rounds=3)
    host = {row: pair[0] / BURST * 1e9 for row, pair in interleave(bursts, ricci.synchronize, options.rounds).items()}
    for row, time in host.items():
        print(f"{row:<48}{time:>9,.0f} ns" + (f"{time / host[C_LOOP]:7.2f}x" if on_gpu else ""))
    if not on_gpu:
        calls_adam.print_overhead(tensor, options.rounds)
        return 0
    check_rows(rows, names)
    print("Every result was checked.")
    return 0 if all([each["met"] for each in (*targets(host), *calls_adam.targets(options.rounds))]) else 1


if __name__ == "__main__":
    sys.exit(main())
