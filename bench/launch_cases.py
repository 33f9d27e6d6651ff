"""One kernel with 0 to 64 arguments, launched from C, ctypes and Ricci."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from common import BURST, RawDriver, burst_of

import ricci

BLOCK = 128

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
        self.function = function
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

    def check(self, driver: RawDriver, overwrites: str) -> None:
        """Runs one more burst of each contender, and checks what it computed."""
        for key, burst in self.bursts.items():
            self._output(key, driver)
            ricci.synchronize()
            burst()
            ricci.synchronize()
            step = self.inputs[0] + self.inputs[-2] if self.count else BLOCK
            if not (self._output(key, driver) == (1 if key[0] == overwrites else BURST) * step).all():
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
