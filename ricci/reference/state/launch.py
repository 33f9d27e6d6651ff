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
        start = linked.dynamic_shared_start
        dynamic = NamedRegion("dynamic shared memory", Space.SHARED, start, shape.shared, host=start)
        self.shared = [*linked.shared, dynamic]

        constants = array("Q", linked.constants)
        if linked.launch_constants:
            workspace = self._workspace.address if self._workspace else 0
            values = special_registers.of_launch(
                self.module.model, shape, linked.static_shared_bytes, next(_serials), workspace
            )
            for name, slot in linked.launch_constants.items():
                constants[~slot] = values[name]
        cluster = shape.cluster or (1, 1, 1)
        blocks = self.module.model.sm_count * kernel.blocks_per_sm(math.prod(shape.block), shape.shared)
        resident = max(blocks // math.prod(cluster), 1)
        program = Program(
            linked.code,
            linked.entry,
            constants,
            grid=shape.grid,
            block=shape.block,
            cluster=cluster,
            local_bytes=linked.stack_bytes,
            shared_bytes=dynamic.end,
            cooperative=shape.cooperative,
            max_resident=resident,
            tables=self._tables(),
        )
        self.worker = Worker(program, on_access)
        self.note_allocations()

    def _tables(self) -> dict[TableKind, bytes]:
        hosts = itertools.accumulate(map(len, self.arguments), initial=self._argument_bytes.buffer_info()[0])
        parameters = array("Q")
        for (_, _, start, nbytes, _), host in zip(self.linked.parameters, hosts, strict=False):
            parameters.extend((start, start + nbytes, host))
        static_shared, local = self.linked.fixed_tables
        return {
            TableKind.LENT: merged_table([each for each in self.arrays if not each.readonly]),
            TableKind.LENT_READ_ONLY: merged_table([each for each in self.arrays if each.readonly]),
            TableKind.SHARED: static_shared + table_of(self.shared[-1:]),
            TableKind.CONST: self.module.constant_table(),
            TableKind.PARAM: parameters.tobytes(),
            TableKind.LOCAL: local,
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
