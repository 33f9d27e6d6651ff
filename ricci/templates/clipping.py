"""Clipping by the joint norm of many arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NoReturn

from ricci._core.launch.launcher import KernelBase
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Address, Builder, Register
from ricci.templates import lists, tuning
from ricci.templates._binding import ClipBinder
from ricci.templates.elements import FLOATS, compute_type, element_for
from ricci.templates.elementwise import Argument, Elementwise, scalar_dtype
from ricci.templates.grid_reduction import MAX_BLOCKS, GridReduction
from ricci.templates.grid_stride import GridPosition, Pointer
from ricci.templates.reductions import SumOfSquares, accumulate
from ricci.templates.template import load_kernel

_EPSILON = 1e-6  # added to the norm, as in torch.nn.utils.clip_grad_norm_


def clip_norm(dtype: object = "float32") -> ClipNorm:
    """Makes kernels that scale arrays in place, so that their joint L2 norm is at most `max_norm`. Nothing waits.

    Parameters
    ----------
    dtype : dtype or str
        A float type.

    Returns
    -------
    Template
        Call it with `(gradients, max_norm, out)`. `gradients` is a list of arrays, or one. `out` has one element, which
        gets the norm before scaling: float64 for float64, and otherwise float32.
    """
    return _clip_norm(element_for("clip_norm", dtype, FLOATS))


class ClipNorm(ClipBinder, Elementwise):
    """Its elementwise kernel is the one that scales."""

    def __init__(self, element: Element) -> None:
        scalar = scalar_dtype(element)
        type = compute_type(scalar)
        arguments = [
            Argument("gradients", element, reads=True, writes=True),
            Argument("max_norm", scalar),
            Argument("out", scalar, reads=True, is_single=True),
        ]
        super().__init__(
            "clip_norm",
            arguments,
            lambda k, gradients, factor: [k.compute(f"mul.rn.{type}", gradients, factor)],
            functools.partial(_factor, type),
        )

    def over(self, n: int) -> NoReturn:
        raise ArgumentError("clip_norm is more than one launch, and so has no `over`. Call it, or use `bind`.")

    def _norm_kernel(self) -> tuple[int, int, int, KernelBase]:
        code, signature = build_norm_kernel(self._parameters[0].element)
        kernel = load_kernel(code.text(), code.name, signature)
        return tuning.REDUCTION_THREADS, tuning.REDUCTION_RESIDENT_BLOCKS, MAX_BLOCKS, kernel


_clip_norm = functools.cache(ClipNorm)


def _factor(type: str, k: Builder, given: dict[str, Register]) -> dict[str, Register]:
    norm = k.compute(f"add.rn.{type}", given["out"], k.constant(type, _EPSILON))
    factor = k.compute(f"div.rn.{type}", given["max_norm"], norm)
    k.comment("Small gradients stay as they are, and cost no second pass. A NaN goes on, and spreads.")
    k.emit("ret", when=k.compute(f"setp.ge.{type}", factor, k.constant(type, 1)))
    return {"factor": factor}


def build_norm_kernel(element: Element) -> tuple[Builder, Sequence[str]]:
    """Adds one table's squares to `out`. The first launch of a call starts from 0, and the last takes the root."""
    threads, scalar = tuning.REDUCTION_THREADS, scalar_dtype(element)
    type = compute_type(scalar)
    k = Builder("joint_norm", threads=threads, resident_blocks=tuning.REDUCTION_RESIDENT_BLOCKS)
    table = lists.Table(k, [lists.Column("gradients", element, False)])
    shares = k.compute("ld.param.u32", Address(k.parameter("shares", "u32")), name="shares")
    out = Address(address := Pointer.parameter(k, "out", scalar).base)
    is_first, is_last = (
        k.compute("setp.ne.u32", k.compute("ld.param.u32", Address(k.parameter(name, "u32"))), 0)
        for name in ("is_first", "is_last")
    )
    arithmetic = SumOfSquares(k, element)
    grid = GridReduction(k, threads, address, type, 0, arithmetic.combine)
    running, thread = k.constant(type, 0, "running"), k.compute("cvt.u64.u32", grid.thread)
    with k.for_("u32", grid.block, shares, grid.blocks) as number:
        share = table.share_of(number)
        position = GridPosition(thread, threads, share.block, share.blocks)
        accumulate(k, arithmetic, running, position, share.pointers["gradients"], share.n)
    with grid.total(running) as total:
        with k.if_(~is_first):
            k.emit(f"add.rn.{type}", total, total, k.compute(f"ld.global.{type}", out))
        k.emit(f"sqrt.rn.{type}", total, total, when=is_last)
        k.emit(f"st.global.{type}", out, total)
    return k, [*table.signature, "u32 shares", f"{scalar.short}* out", "u32 is_first", "u32 is_last"]
