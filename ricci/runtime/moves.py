"""Copies and fills as launches, which is how `ricci.capture()` records them.

A graph of kernels alone is the cheapest to launch, has one way to give a node another array, and runs on the reference
device as it is.
"""

from __future__ import annotations

import functools

from ricci._core.device.device import Device
from ricci._core.memory.transfer import Found, constant_array
from ricci.errors import ArgumentError
from ricci.ptx.builder import Address, Builder
from ricci.runtime import overlap
from ricci.runtime.kernel import Kernel
from ricci.runtime.module import load

_THREADS, _VECTOR_BYTES = 256, 16
_BLOCKS_PER_SM = 8
_BLOCKS_OVER_THE_BUS = 64  # 256 KiB in flight, which fills PCIe and leaves most SMs to other branches
_NO_PERIOD = 2**63


def copy(target: Found, source: Found) -> None:
    if not source.contiguous or overlap.overlap(target, source):
        raise ArgumentError(
            "copy_from: in a graph, the source must be contiguous and apart from the target. "
            "Copy it to a new array first, as with templates.strided_copy."
        )
    device = source.device if target.is_pinned and source.device else target.device
    assert device is not None
    _move(device, target, source.array, _NO_PERIOD, target.is_pinned or source.is_pinned or source.device is None)


def fill(target: Found, element: bytes) -> None:
    assert target.device is not None
    pattern = element * _VECTOR_BYTES
    _move(target.device, target, constant_array(target.device, pattern), len(pattern), target.is_pinned)


def _move(device: Device, target: Found, source: object, period: int, crosses_bus: bool) -> None:
    nbytes = target.span[1]
    limit = _BLOCKS_OVER_THE_BUS if crosses_bus else _BLOCKS_PER_SM * device.sm_count
    with device:
        _kernel()[min(-(-nbytes // (_THREADS * _VECTOR_BYTES)), limit), _THREADS](target.array, source, period, nbytes)


@functools.cache
def _kernel() -> Kernel:
    """Sets `target[i] = source[i % period]` for each byte, with the widest accesses that are aligned."""
    k = Builder("copy")
    names = ("target", "source", "period", "n")
    target, source, period, n = (k.compute("ld.param.u64", Address(k.parameter(x, "u64")), name=x) for x in names)
    threads = k.special("ntid.x")
    first = k.compute("mad.wide.u32", k.special("ctaid.x"), threads, k.compute("cvt.u64.u32", k.special("tid.x")))
    stride = k.compute("mul.wide.u32", k.special("nctaid.x"), threads)
    offsets = k.compute("or.b64", k.compute("or.b64", target, source), period)
    done = k.constant("u64", 0, "done")
    for width, type, count in ((_VECTOR_BYTES, "v4.b32", 4), (4, "b32", 1), (1, "u8", 1)):
        with k.if_(k.compute("setp.eq.b64", k.compute("and.b64", offsets, width - 1), 0)):
            end = k.compute("and.b64", n, 2**64 - width)
            start, step = k.compute("mad.lo.u64", first, width, done), k.compute("mul.lo.u64", stride, width)
            with k.for_("u64", start, end, step) as offset:
                within = k.compute("mov.u64", offset)
                with k.if_(k.compute("setp.ge.u64", offset, period)):
                    k.emit("rem.u64", within, offset, period)
                words = [k.register("b32") for _ in range(count)]
                k.emit(f"ld.{type}", words, Address(k.compute("add.u64", source, within)))
                k.emit(f"st.{type}", Address(k.compute("add.u64", target, offset)), words)
            k.emit("mov.u64", done, end)
    return load(k.text()).kernel("copy", "void* target, const void* source, u64 period, u64 n")
