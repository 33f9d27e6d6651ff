"""Runs one launch on the engine."""

from __future__ import annotations

import itertools
import math
import operator
import threading
import time
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ricci._base.locks import Lock
from ricci.errors import PtxError
from ricci.ptx.image import Dims
from ricci.ptx.text import quote_line
from ricci.reference import hardware
from ricci.reference.checks import faults
from ricci.reference.decoder import special_registers
from ricci.reference.decoder.layout import NamedRegion, table_of
from ricci.reference.decoder.types import Space
from ricci.reference.driver import memory
from ricci.reference.driver.library import Kernel
from ricci.reference.engine._engine import Machine, Reason
from ricci.reference.run import heap, observer, system_calls
from ricci.reference.run.output import Output

# The engine's tables.
_LENT, _LENT_READ_ONLY, _SHARED, _CONSTANT, _PARAMETERS, _LOCAL = range(6)
_GRID_BARRIER_BYTES = 8


class Shape(NamedTuple):
    grid: Dims
    block: Dims
    shared: int
    cluster: Dims | None
    cooperative: bool


class LentArray(NamedTuple):
    """An array among the launch's arguments."""

    label: str
    start: int
    end: int
    readonly: bool


class _LentArrays(threading.local):
    turns: Iterator[list[LentArray]] = iter(())


lent = _LentArrays()
_serials = itertools.count(1)
# One kernel runs at a time, which makes atomics atomic.
_turn = Lock()


def launch(kernel: Kernel, shape: Shape, arguments: list[bytes]) -> None:
    _refuse_unsupported(kernel)
    if kernel.grid_counts_clusters and shape.cluster:
        x, y, z = map(operator.mul, shape.grid, shape.cluster)
        shape = shape._replace(grid=(x, y, z))
    run = Run(kernel, shape, arguments, next(lent.turns, []))
    try:
        with _turn:
            start, began = time.time_ns(), time.perf_counter_ns()
            while (reason := run.machine.resume()) == Reason.REQUESTED:
                system_calls.serve(run)
            end = start + time.perf_counter_ns() - began
            if reason != Reason.FINISHED:
                raise faults.explain(run, reason)
    except BaseException:
        heap.release_all(run.taken_from_heap)  # the kernel was stopped before it could free them
        raise
    finally:
        run.close()
    if notify := observer.notify:
        shared = kernel.program.static_shared_bytes + shape.shared
        notify(kernel.program.kernel.name.encode(), start, end, shape.grid, shape.block, shared)


class Run:
    """A launch under way, with all the memory that it may touch."""

    def __init__(self, kernel: Kernel, shape: Shape, arguments: list[bytes], arrays: list[LentArray]) -> None:
        program = self.program = kernel.program
        self.module, self.shape, self.arguments, self.arrays = kernel.module, shape, arguments, arrays
        self._workspace = memory.MemoryRange(_GRID_BARRIER_BYTES) if shape.cooperative else None
        self.taken_from_heap: set[int] = set()
        self.output = Output()
        self._snapshots: list[memory.Snapshot] = []
        self._argument_bytes = array("B", b"".join(arguments))
        dynamic = NamedRegion("dynamic shared memory", Space.SHARED, program.dynamic_shared_start, shape.shared)
        self.shared = [*program.shared, dynamic._replace(host=dynamic.start)]

        constants = array("Q", program.constants)
        if program.launch_constants:
            workspace = self._workspace.address if self._workspace else 0
            values = special_registers.of_launch(shape, program.static_shared_bytes, next(_serials), workspace)
            for name, slot in program.launch_constants.items():
                constants[~slot] = values[name]
        cluster = shape.cluster or (1, 1, 1)
        blocks = hardware.SM_COUNT * kernel.blocks_per_sm(math.prod(shape.block), shape.shared)
        resident = max(blocks // math.prod(cluster), 1)
        self.machine = Machine(
            program.code,
            program.entry,
            constants,
            grid=shape.grid,
            block=shape.block,
            cluster=cluster,
            local_bytes=program.stack_bytes,
            shared_bytes=dynamic.end,
            cooperative=shape.cooperative,
            max_resident=resident,
        )
        hosts = itertools.accumulate(map(len, arguments), initial=self._argument_bytes.buffer_info()[0])
        parameters = [each._replace(host=host) for each, host in zip(program.parameters, hosts, strict=False)]
        for which, regions in ((_SHARED, self.shared), (_PARAMETERS, parameters), (_LOCAL, program.local)):
            self.machine.set_table(which, table_of(regions))
        self.machine.set_table(_CONSTANT, self.module.constant_table())
        self.machine.set_table(_LENT, _merged(each for each in arrays if not each.readonly))
        self.machine.set_table(_LENT_READ_ONLY, _merged(each for each in arrays if each.readonly))
        self.note_allocations()

    @property
    def allocations(self) -> memory.Snapshot:
        return self._snapshots[-1]

    def note_allocations(self) -> None:
        if not self.program.copies_asynchronously:  # A copy under way may point into memory that the kernel frees.
            self._snapshots.clear()
        self._snapshots.append(memory.Snapshot())
        self.machine.set_allocated(self.allocations.tree)

    def close(self) -> None:
        """Frees the launch's memory now, because a traceback may keep this object alive."""
        self.machine.close()
        self._snapshots, self._workspace = [], None
        self.output.finish()


def _merged(arrays: Iterable[LentArray]) -> bytes:
    """A table with overlapping arrays merged, because the engine needs disjoint regions."""
    spans: list[list[int]] = []
    for start, end in sorted((each.start, each.end) for each in arrays):
        if spans and start < spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end)
        else:
            spans.append([start, end])
    return table_of(NamedRegion("", Space.GLOBAL, start, end - start, start) for start, end in spans)


def _refuse_unsupported(kernel: Kernel) -> None:
    found = sorted(kernel.program.unsupported.items(), key=lambda item: item[1])
    if not found:
        return
    (what, line), others = found[0], [f"{name[:100]} (line {line})" for name, line in found[1:6]]
    more = " and more" if len(found) > 6 else ""
    also = f" Nor does it implement {', '.join(others)}{more}." if others else ""
    raise PtxError(
        f"{faults.kernel_name(kernel.program)}, PTX line {line}: the reference device does not implement {what[:200]}, "
        f"so nothing was run.{also} If the PTX is valid, run this kernel on a GPU.\n"
        + quote_line(kernel.module.unit.text, line),
        801,
        "CUDA_ERROR_NOT_SUPPORTED",
    )
