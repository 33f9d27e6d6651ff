"""Host time of one launch: Ricci against ctypes and a C loop.

All contenders run interleaved in one process pinned to two cores, in bursts of 200 with a synchronize
between them. Each figure is the median of 151 rounds. Without a GPU, or with --do-nothing, the driver's
launch returns at once, which leaves each binding's own overhead.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from common import BURST, ROOT, RawDriver, burst_of, compile_c, has_driver, interleave, pin_to_two_cores, report_target

import ricci

BLOCK = 128
ARGUMENT_COUNTS = (0, 4, 16, 64)

C_LOOP = "C loop"
PREPACKED = "ctypes, packed beforehand"
PER_CALL = "ctypes, packed per call with cast(byref())"
PER_CALL_LEAN = "ctypes, packed per call with addressof()"
CONFIGURED = "Ricci launcher"
INDEXED = "Ricci kernel[grid, block]"


def kernel_ptx(count: int) -> str:
    """`out += a + b` where a is the first array and b the last input; with no arguments, `hits += 1`."""
    header = ".version 7.0\n.target sm_70\n.address_size 64\n.visible .global .f32 hits;\n"
    if not count:
        return f"{header}.visible .entry add() {{ red.global.add.f32 [hits], 1.0; ret; }}"
    pointers = ", ".join(f".param .u64 p{index}" for index in range(count - 1))
    return f"""{header}.visible .entry add({pointers}, .param .u32 n) {{
        .reg .pred %outside; .reg .u32 %i, %n; .reg .u64 %at; .reg .f32 %x, %y;
        mov.u32 %i, %tid.x; ld.param.u32 %n, [n]; setp.ge.u32 %outside, %i, %n; @%outside ret;
        ld.param.u64 %at, [p0]; mad.wide.u32 %at, %i, 4, %at; ld.global.f32 %x, [%at];
        ld.param.u64 %at, [p{count - 3}]; mad.wide.u32 %at, %i, 4, %at; ld.global.f32 %y, [%at];
        add.f32 %x, %x, %y;
        ld.param.u64 %at, [p{count - 2}]; mad.wide.u32 %at, %i, 4, %at; red.global.add.f32 [%at], %x;
        ret; }}"""


class Case:
    """The kernel with `count` arguments, its data, and every way of launching it."""

    def __init__(self, count: int, driver: RawDriver, c_loop: Any, torch: Any) -> None:
        self.count = count
        self.ptx = kernel_ptx(count).encode()
        signature = ["const f32*"] * (count - 2) + ["f32*", "i32"] if count else []
        self.module = ricci.load(self.ptx)
        kernel = self.module.kernel("add", ", ".join(signature))
        self.inputs = np.random.default_rng(count).integers(1, 100, (max(count - 1, 0), BLOCK)).astype("float32")
        self.arrays = [ricci.array(row) for row in self.inputs]
        tail = [BLOCK] if count else []
        self.kinds = {"integers": [array.ptr for array in self.arrays] + tail}
        if count:
            self.kinds["Ricci arrays"] = self.arrays + tail
            if torch:
                self.kinds["torch tensors"] = [torch.from_dlpack(array) for array in self.arrays] + tail
        self.bursts = self._peers(driver, c_loop)
        listed = ", ".join(f"a{index}" for index in range(count))
        for kind, args in self.kinds.items():
            self.bursts[CONFIGURED, kind] = burst_of(f"launcher({listed})", args, launcher=kernel[1, BLOCK])
            self.bursts[INDEXED, kind] = burst_of(
                f"kernel[grid, block]({listed})", args, kernel=kernel, grid=1, block=BLOCK
            )

    def _peers(self, driver: RawDriver, c_loop: Any) -> dict[tuple[str, str], Callable[[], object]]:
        library, entry, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
        driver.call("cuLibraryLoadData", 12000, ctypes.byref(library), self.ptx, None, None, 0, None, None, 0)
        driver.call("cuLibraryGetKernel", 12000, ctypes.byref(entry), library, b"add")
        driver.call("cuKernelGetFunction", 12000, ctypes.byref(function), entry)
        self.peer_hits = ctypes.c_uint64()
        size = ctypes.c_size_t()
        driver.call("cuLibraryGetGlobal", 12000, ctypes.byref(self.peer_hits), ctypes.byref(size), library, b"hits")
        address = driver.address("cuLaunchKernel", 4000)
        self.values = [ctypes.c_uint64(value) for value in self.kinds["integers"]]
        pointers = ctypes.c_void_p * max(self.count, 1)
        packed = pointers(*map(ctypes.addressof, self.values))
        names = {name: getattr(ctypes, name) for name in ("c_void_p", "c_int", "cast", "byref", "addressof")}
        # Without argtypes, which would double the cost of each call.
        names.update(
            launch=driver.library.cuLaunchKernel,
            function=function,
            pointers=pointers,
        )
        call = f"launch(function, 1, 1, 1, {BLOCK}, 1, 1, 0, None, packed, None)"
        bursts: dict[tuple[str, str], Callable[[], object]] = {
            (C_LOOP, "integers"): lambda: c_loop(ctypes.c_void_p(address), function, BLOCK, packed, BURST),
            (PREPACKED, "integers"): burst_of(call, [], packed=packed, **names),
        }
        for kind, args in self.kinds.items():
            if kind == "Ricci arrays":
                continue
            read = ".data_ptr()" if kind == "torch tensors" else ""
            made = [f"c_void_p(a{index}{read})" for index in range(self.count - 1)] + [f"c_int(a{self.count - 1})"]
            values = f"values = [{', '.join(made[: self.count])}]"
            for path, addresses in (
                (PER_CALL, "[cast(byref(value), c_void_p) for value in values]"),
                (PER_CALL_LEAN, "map(addressof, values)"),
            ):
                bursts[path, kind] = burst_of(f"{values}; packed = pointers(*{addresses}); {call}", args, **names)
        return bursts

    def check(self, driver: RawDriver) -> None:
        """Runs one more burst of each contender, and checks what it computed."""
        for key, burst in self.bursts.items():
            self._output(key, driver)
            burst()
            step = self.inputs[0] + self.inputs[-2] if self.count else BLOCK
            if not (self._output(key, driver) == BURST * step).all():
                raise SystemExit(f"{key} gave a wrong result with {self.count} arguments.")

    def _output(self, key: tuple[str, str], driver: RawDriver) -> np.ndarray:
        """Reads the output, and zeroes it so that sums stay exact."""
        if self.count:
            output = self.arrays[-1]
        elif key[0].startswith("Ricci"):
            output = self.module.symbol("hits", "float32")
        else:
            output = ricci.empty(1, "float32")
            driver.call("cuMemcpyAsync", 4000, ctypes.c_uint64(output.ptr), self.peer_hits, ctypes.c_size_t(4), None)
            driver.call("cuMemsetD32Async", 3020, self.peer_hits, 0, ctypes.c_size_t(1), None)
        values = output.numpy()
        output.fill(0)
        return values


def print_table(times: dict[tuple[int, str, str], float], with_ratios: bool) -> None:
    print(f"\n{'ns per launch':<60}" + "".join(f"{f'{count} arguments':>18}" for count in ARGUMENT_COUNTS))
    for path, kind in dict.fromkeys((path, kind) for count, path, kind in times if count == 4):
        cells = []
        for count in ARGUMENT_COUNTS:
            time = times.get((count, path, kind))
            ratio = f" {time / times[count, C_LOOP, 'integers']:5.2f}x" if time and with_ratios else ""
            cells.append(f"{time:,.0f}{ratio}" if time else "")
        print(f"{f'{path}, {kind}':<60}" + "".join(f"{cell:>18}" for cell in cells))
    print()


def print_gpu_targets(times: dict[tuple[int, str, str], float]) -> None:
    baseline = times[4, C_LOOP, "integers"]
    for path, kind, limit in (
        (CONFIGURED, "integers", 1.07),
        (CONFIGURED, "Ricci arrays", 1.07),
        (CONFIGURED, "torch tensors", 1.15),
        (INDEXED, "torch tensors", 1.20),
    ):
        if (4, path, kind) in times:
            report_target(f"{path}, {kind}", times[4, path, kind] / baseline, limit, "x C")
    if (4, CONFIGURED, "torch tensors") in times:
        for count in (16, 64):
            further, drivers_share = (
                (times[(count, *row)] - times[(4, *row)]) / (count - 4)
                for row in ((CONFIGURED, "torch tensors"), (C_LOOP, "integers"))
            )
            what = f"each further torch tensor up to {count}, with the driver's {drivers_share:.0f} ns"
            report_target(what, further, 90, " ns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--do-nothing", action="store_true", help="use the do-nothing driver even with a GPU")
    parser.add_argument("--rounds", type=int, default=151)
    options = parser.parse_args()
    on_gpu = has_driver() and not options.do_nothing
    path, torch = "libcuda.so.1", None
    if not on_gpu:
        path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
        os.environ["STANDIN_GPUS"] = "1"
        print("No GPU is used. These are each binding's own overheads, against a do-nothing driver.")
        print("Torch tensors are left out, since PyTorch needs a real driver.")
    else:
        if importlib.util.find_spec("torch"):
            import torch

            torch = torch if torch.cuda.is_available() else None
        print(f"{ricci.device().name}; every check is on." + ("" if torch else " PyTorch with CUDA is not installed."))
    pin_to_two_cores()
    driver, c_loop = RawDriver(path), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c")).launch_loop
    ricci.synchronize()  # makes the context, which the peers use too
    cases = [Case(count, driver, c_loop, torch) for count in ARGUMENT_COUNTS]
    bursts = {(case.count, *key): burst for case in cases for key, burst in case.bursts.items()}
    interleave(bursts, ricci.synchronize, rounds=3)
    times = {key: time / BURST * 1e9 for key, time in interleave(bursts, ricci.synchronize, options.rounds).items()}
    print_table(times, with_ratios=on_gpu)
    if on_gpu:
        for case in cases:
            case.check(driver)
        print("Every contender's result was checked.")
        print_gpu_targets(times)
    else:
        for peer in (PER_CALL, PER_CALL_LEAN):
            ratio = times[4, peer, "integers"] / times[4, CONFIGURED, "integers"]
            report_target(f"{peer}, over Ricci", ratio, 20, "x", at_least=True)


if __name__ == "__main__":
    main()
