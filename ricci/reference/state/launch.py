"""A launch in progress: the engine's state, and the memory that the kernel may touch."""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ricci.reference.decoder import special_registers
from ricci.reference.decoder.layout import NamedRegion, table_of
from ricci.reference.engine import allocations
from ricci.reference.engine._engine import Program, Worker
from ricci.reference.engine.accesses import MemoryAccess
from ricci.reference.engine.enums import Space, TableKind
from ricci.reference.linker.kernel import Kernel
from ricci.reference.shape import Shape
from ricci.reference.state.output import Output

_GRID_BARRIER_BYTES = 8
_serials = itertools.count(1)


class LentArray(NamedTuple):
    """An array among the launch's arguments."""

    label: str
    start: int
    end: int
    readonly: bool
    written: bool = True  # whether the kernel may write it
    array: object = None


class _Setup(NamedTuple):
    """What depends only on the kernel and the shape. Working it out is a quarter of a small launch's time."""

    shape: Shape
    constants: array[int]
    shared: list[NamedRegion]
    shared_table: bytes
    resident_clusters: int


def _setup_for(kernel: Kernel, shape: Shape) -> _Setup:
    linked, model, start = kernel.linked, kernel.module.model, kernel.linked.dynamic_shared_start
    shared = [*linked.shared, NamedRegion("dynamic shared memory", Space.SHARED, start, shape.shared, host=start)]
    constants, values = (
        array("Q", linked.constants),
        special_registers.of_shape(model, shape, linked.static_shared_bytes),
    )
    for name in linked.launch_constants.keys() & values:
        constants[~linked.launch_constants[name]] = values[name]
    blocks = model.sm_count * kernel.blocks_per_sm(math.prod(shape.block), shape.shared)
    return _Setup(shape, constants, shared, table_of(shared), max(blocks // math.prod(shape.cluster or (1,)), 1))


class LaunchState:
    def __init__(
        self,
        kernel: Kernel,
        shape: Shape,
        arguments: list[bytes],
        arrays: list[LentArray],
        on_access: Callable[[MemoryAccess], None] | None,
    ) -> None:
        linked = self.linked = kernel.linked
        self.module, self.shape, self.arguments, self.arrays = kernel.module, shape, arguments, arrays
        self._workspace = allocations.MemoryRange(_GRID_BARRIER_BYTES) if shape.cooperative else None
        self.taken_from_heap: set[int] = set()
        self.output = Output()
        self._snapshots: list[allocations.Snapshot] = []
        self._argument_bytes = array("B", b"".join(arguments))
        setup = kernel.latest_setup
        if not (isinstance(setup, _Setup) and setup.shape == shape):
            setup = kernel.latest_setup = _setup_for(kernel, shape)
        self.shared, constants = setup.shared, array("Q", setup.constants)
        workspace = self._workspace.address if self._workspace else 0
        for name, value in special_registers.of_launch(next(_serials), workspace).items():
            if name in linked.launch_constants:
                constants[~linked.launch_constants[name]] = value
        program = Program(
            linked.code,
            linked.entry,
            constants,
            grid=shape.grid,
            block=shape.block,
            cluster=shape.cluster or (1, 1, 1),
            local_bytes=linked.stack_bytes,
            shared_bytes=self.shared[-1].end,
            cooperative=shape.cooperative,
            max_resident=setup.resident_clusters,
            tables=self._tables(setup.shared_table),
        )
        self.worker = Worker(program, on_access)
        self.note_allocations()

    def _tables(self, shared: bytes) -> dict[TableKind, bytes]:
        hosts = itertools.accumulate(map(len, self.arguments), initial=self._argument_bytes.buffer_info()[0])
        parameters = array("Q")
        for (_, _, start, nbytes, _), host in zip(self.linked.parameters, hosts, strict=False):
            parameters.extend((start, start + nbytes, host))
        return {
            TableKind.LENT: merged_table([each for each in self.arrays if not each.readonly]),
            TableKind.LENT_READ_ONLY: merged_table([each for each in self.arrays if each.readonly]),
            TableKind.SHARED: shared,
            TableKind.CONST: self.module.constant_table(),
            TableKind.PARAM: parameters.tobytes(),
            TableKind.LOCAL: self.linked.local_table,
        }

    @property
    def snapshot(self) -> allocations.Snapshot:
        return self._snapshots[-1]

    def note_allocations(self) -> None:
        if not self.linked.copies_asynchronously:  # A copy under way may point into memory that the kernel frees.
            self._snapshots.clear()
        self._snapshots.append(allocations.Snapshot())
        self.worker.set_allocated(self.snapshot.tree)

    def close(self) -> None:
        """Frees the launch's memory now, because a traceback may keep this object alive."""
        self.worker.close()
        self._snapshots, self._workspace = [], None
        self.output.finish()


def merged_spans(arrays: Iterable[LentArray], margin: int = 0) -> list[list[int]]:
    """The start and end of each, with overlapping arrays merged, because the engine needs disjoint regions.

    With a `margin`, arrays that come so near each other are merged too.
    """
    spans: list[list[int]] = []
    for start, end in sorted([(each.start, each.end + margin) for each in arrays]):
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return spans


def merged_table(arrays: list[LentArray], margin: int = 0) -> bytes:
    if not arrays:
        return b""
    return array("Q", [word for start, end in merged_spans(arrays, margin) for word in (start, end, start)]).tobytes()
