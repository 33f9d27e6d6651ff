"""An elementwise kernel that reads a large array across its rows.

Each thread takes a small square, which it loads along one axis and stores along the other. So both are vectors, a
warp moves whole sectors either way, and nothing passes through shared memory.
"""

from __future__ import annotations

import functools
import math

from ricci.lang.gpu import tma
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, View, lanes, through
from ricci.lang.gpu.kernels import members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.members import Chunk, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.kernels.sweeps import THREADS
from ricci.lang.gpu.operations import Op, Ref
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceil_div

_SMALLEST = 1 << 18  # elements; fewer are in L2, and take no longer than a launch
_WORTH_A_NOTE = 1 << 22
_SHORTEST = 16  # side of a matrix
_MAX_COST = 60  # since the code is repeated for each element of a square
_SIDE = 16  # of a block, in threads


def _plain_reads(group: Group) -> list[tuple[Op, tuple[View, ...]]]:
    """Each large source that is read through nothing but views, with those views. It may be padded on the way."""
    found: dict[tuple[Op, tuple[View, ...]], None] = {(op, ()): None for op in group.members if op.domain == group.size}
    unvisited = list(found)
    while unvisited:
        op, chain = unvisited.pop()
        if op.kind in ("map", "row") and op not in group.sources:
            further = [(ref.op, chain + ref.views) for ref in op.inputs if ref.op not in group.members]
            unvisited += [each for each in further if each not in found]
            found |= dict.fromkeys(further)
    large = [(op, chain) for op, chain in found if op.size >= group.size]
    return [(op, chain) for op, chain in large if op in group.sources or (op.kind == "pad" and _is_outside(op, group))]


def _is_outside(op: Op, group: Group) -> bool:
    """Whether it can be computed before any member is."""
    return op in group.sources or (op not in group.members and all(_is_outside(ref.op, group) for ref in op.inputs))


def _in_memory(op: Op, storage: Storage) -> tuple[View, ...]:
    return storage.places[op].views if op in storage.places else ()


def _matrix_across(op: Op, chain: tuple[View, ...], size: int, storage: Storage) -> tuple[int, int] | None:
    """The rows and columns of a matrix of `size` positions, if what they read is contiguous down those columns."""
    parts, _ = tma.factors(functools.partial(through, chain + _in_memory(op, storage)), [size]) or ([], 0)
    across = (part for part in parts if part.stride == 1 and min(part.step, part.extent) >= _SHORTEST)
    return next(((part.extent, part.step) for part in across), None)


def matrix_across(group: Group, storage: Storage) -> tuple[int, int] | None:
    """That of a large source, if the group suits this kernel."""
    if group.size < _SMALLEST or group.cost > _MAX_COST:
        return None
    return next(filter(None, (_matrix_across(*each, group.size, storage) for each in _plain_reads(group))), None)


def reads_across(group: Group, storage: Storage) -> bool:
    """Whether it reads a large transposed array, with neighbouring threads far apart."""
    reads = [(op, chain, group.size) for op, chain in _plain_reads(group)] if group.size >= _WORTH_A_NOTE else []
    for op in group.members:
        if op.kind == "serial" and (size := op.size * op.attributes.length) >= _WORTH_A_NOTE:
            reads.append((*op.inputs[0], size))
    return any(_matrix_across(*each, storage) for each in reads)


class Transposing(Emitter):
    threads = THREADS

    def __init__(self, group: Group, rows: int, columns: int) -> None:
        self.rows, self.columns = rows, columns
        self.height, self.width = math.gcd(rows, 4), members.vector_width(group, columns)
        self.down, self.across = ceil_div(rows, _SIDE * self.height), ceil_div(columns, _SIDE * self.width)
        self.blocks = group.size // (rows * columns) * self.down * self.across

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        height, width, pitch = self.height, self.width, self.columns
        # A warp has 8 squares down and 4 across.
        down = block // self.across % self.down * _SIDE + thread // 128 * 8 + thread // 4 % 8
        across = block % self.across * _SIDE + thread // 32 % 4 * 4 + thread % 4
        is_inside = scope.both(scope.is_below(down, self.rows // height), scope.is_below(across, pitch // width))
        row = block // (self.across * self.down) * self.rows + down.clamped(self.rows // height) * height
        corner = row * pitch + across.clamped(pitch // width) * width
        along_rows = [Chunk(corner + lanes(width) + n * pitch, is_inside) for n in range(height)]
        scope.is_inside = is_inside
        for op, chain in _plain_reads(scope.group):
            columns = [through(chain, corner + lanes(height) * pitch + n) for n in range(width)]
            if through(_in_memory(op, scope.storage), columns[0]).run == height > 1:
                loaded = [scope.read(Ref(op), column) for column in columns]
                for n, chunk in enumerate(along_rows):
                    scope.known[op, through(chain, chunk.index)] = [values[n] for values in loaded]
        members.run(scope, [Row(Chunk(ZERO, None), along_rows)], RowThreads(thread, 1))
