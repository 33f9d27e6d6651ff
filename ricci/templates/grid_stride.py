"""Grid-stride loops over arrays, with vector accesses where alignment allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ricci.dtypes import Element
from ricci.ptx.builder import Address, Builder, Register

_SINGLES_UNROLL = 4

# Emits the loop's body. It takes the first index of each unrolled access, and the number of elements in one.
Visit = Callable[[Sequence[Register], int], None]


class Pointer(NamedTuple):
    base: Register
    element: Element

    @classmethod
    def parameter(cls, k: Builder, name: str, element: Element) -> Pointer:
        generic = k.compute("ld.param.u64", Address(k.parameter(name, "u64")))
        return cls(k.compute("cvta.to.global.u64", generic, name=name), element)

    def at(self, k: Builder, index: Register) -> Address:
        return Address(k.compute("mad.lo.u64", index, self.element.size, self.base))


class GridPosition(NamedTuple):
    """A thread's position in its grid, in 64 bits."""

    thread: Register
    threads: Register | int
    block: Register
    blocks: Register

    @classmethod
    def read(cls, k: Builder) -> GridPosition:
        specials = ("tid.x", "ntid.x", "ctaid.x", "nctaid.x")
        pairs = zip(specials, cls._fields, strict=True)
        return cls(*(k.compute("cvt.u64.u32", k.special(which), name=name) for which, name in pairs))


def aligned_grid_stride_loop(
    k: Builder, position: GridPosition, pointers: Sequence[Pointer], n: Register, lanes: int, unroll: int, visit: Visit
) -> None:
    """Visits each index below `n` once: in runs of `lanes`, from the first index at which all arrays are aligned."""
    k.comment("Vectors start after a head, if that aligns every array.")
    widest = max(pointers, key=lambda pointer: pointer.element.size)
    to_boundary = k.compute("shr.u64", k.compute("neg.s64", widest.base), widest.element.size.bit_length() - 1)
    head = k.compute("min.u64", k.compute("and.b64", to_boundary, lanes - 1), n, name="head")
    for pointer in pointers:
        if pointer is not widest:
            excess = k.compute("and.b64", pointer.at(k, head).base, lanes * pointer.element.size - 1)
            k.emit("mov.u64", head, n, when=k.compute("setp.ne.b64", excess, 0))
    grid_stride_loop(k, position, head, n, lanes, unroll, visit)


def grid_stride_loop(
    k: Builder, position: GridPosition, head: Register, n: Register, lanes: int, unroll: int, visit: Visit
) -> None:
    """Visits runs of `lanes` from `head` on, and the indices before and after those singly."""
    vectors = k.compute("shr.u64", k.compute("sub.u64", n, head), lanes.bit_length() - 1, name="vectors")
    covered = k.compute("mul.lo.u64", vectors, lanes, name="covered")

    def visit_vectors(numbers: Sequence[Register]) -> None:
        visit([k.compute("mad.lo.u64", number, lanes, head) for number in numbers], lanes)

    def index_of_single(number: Register) -> Register:
        return k.compute("add.u64", number, k.compute("selp.u64", 0, covered, k.compute("setp.lt.u64", number, head)))

    k.comment(f"{lanes} elements at a time.")
    _loop_over_tiles(k, position, vectors, unroll, visit_vectors)
    k.comment("The others, one at a time.")
    singles = k.compute("sub.u64", n, covered, name="singles")
    with k.if_(k.compute("setp.ne.u64", singles, 0)):
        _loop_over_tiles(
            k, position, singles, _SINGLES_UNROLL, lambda numbers: visit([index_of_single(each) for each in numbers], 1)
        )


def _loop_over_tiles(
    k: Builder, position: GridPosition, count: Register, unroll: int, visit: Callable[[Sequence[Register]], None]
) -> None:
    """Visits each number below `count`, a tile per block. Adjacent threads get adjacent numbers, to coalesce."""
    tile = k.compute("mul.lo.u64", position.threads, unroll, name="tile")
    first = k.compute("mad.lo.u64", position.block, tile, position.thread, name="first")
    with k.loop("tiles") as end:
        numbers = [first, *(k.compute("mad.lo.u64", position.threads, step, first) for step in range(1, unroll))]
        k.emit("bra", end, when=k.compute("setp.ge.u64", numbers[-1], count))
        visit(numbers)
        k.emit("mad.lo.u64", first, position.blocks, tile, first)
    if unroll > 1:
        with k.for_("u64", first, count, position.threads) as number:
            visit([number])
