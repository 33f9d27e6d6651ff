"""Runs one launch on the engine."""

from __future__ import annotations

import functools
import operator
import threading
import time
from collections.abc import Callable, Iterator

from ricci._base import settings
from ricci._base.locks import Lock
from ricci.errors import CudaError, PtxError
from ricci.ptx.text import quote_line
from ricci.reference.checks import faults, options, places
from ricci.reference.checks.launch import CheckedLaunch
from ricci.reference.checks.streams import Submission
from ricci.reference.engine import allocations
from ricci.reference.engine.accesses import MemoryAccess
from ricci.reference.engine.enums import Reason
from ricci.reference.linker.kernel import Kernel, LinkedKernel
from ricci.reference.run import observer, system_calls, team
from ricci.reference.run.counting import Tally
from ricci.reference.shape import Shape
from ricci.reference.state import heap
from ricci.reference.state.launch import LaunchState, LentArray


class _LentArrays(threading.local):
    turns: Iterator[list[LentArray]] = iter(())


lent = _LentArrays()
# If set, each launch that starts calls it with the kernel and every `MemoryAccess`.
watch: Callable[[LinkedKernel, MemoryAccess], None] | None = None
# One kernel runs at a time, which makes atomics atomic.
kernel_lock = Lock()
_IN_DEFAULT_STREAM = Submission()


def launch(kernel: Kernel, shape: Shape, arguments: list[bytes], submission: Submission = _IN_DEFAULT_STREAM) -> None:
    if kernel.linked.unsupported:
        _refuse_unsupported(kernel)
    workers = settings.workers()
    if kernel.grid_counts_clusters and shape.cluster:
        x, y, z = map(operator.mul, shape.grid, shape.cluster)
        shape = shape._replace(grid=(x, y, z))
    on_access = functools.partial(watch, kernel.linked) if watch else None
    state = LaunchState(kernel, shape, arguments, next(lent.turns, []), on_access)
    state.output.is_muted = submission.copies is not None  # the GPU does the printing
    try:
        with kernel_lock:
            chosen = options.current()
            checked = CheckedLaunch(state, chosen, submission) if chosen else None
            if not checked:
                allocations.stop_tracking_arguments(arguments, state.arrays)
            if (tallies := observer.tallies) is not None and submission.copies is None:
                if id(kernel.linked) not in tallies:
                    tallies[id(kernel.linked)] = Tally(kernel.module.unit, kernel.linked)
                tallies[id(kernel.linked)].attach(state)
            start, began = time.time_ns(), time.perf_counter_ns()
            reason, error = _run(state, workers)
            end = start + time.perf_counter_ns() - began
            if error := checked.finish(reason, error) if checked else error:
                try:
                    raise error
                finally:
                    del error  # or the traceback would keep itself, and so the arrays, alive
    except BaseException:
        heap.release_all(state.taken_from_heap)  # the kernel was stopped before it could free them
        raise
    finally:
        state.close()
    if (notify := observer.notify) and submission.copies is None:
        shared = kernel.linked.static_shared_bytes + shape.shared
        notify(kernel.linked.function.name.encode(), start, end, shape.grid, shape.block, shared)


def _run(state: LaunchState, workers: int | None) -> tuple[Reason, CudaError | None]:
    """Why the launch ended, and its fault if it had one."""
    try:
        while (reason := team.resume(state, workers)) == Reason.REQUESTED:
            system_calls.serve(state)
    except CudaError as fault:
        return Reason.REQUESTED, fault
    return reason, None if reason in (Reason.FINISHED, Reason.HAZARD) else faults.explain(state, reason)


def _refuse_unsupported(kernel: Kernel) -> None:
    found = sorted(kernel.linked.unsupported.items(), key=lambda item: item[1])
    (what, line), others = found[0], [f"{name[:100]} (line {line})" for name, line in found[1:6]]
    more = " and more" if len(found) > 6 else ""
    also = f" Nor does it implement {', '.join(others)}{more}." if others else ""
    raise PtxError(
        f"{places.kernel_name(kernel.linked)}, PTX line {line}: the reference device does not implement {what[:200]}, "
        f"so nothing was run.{also} If the PTX is valid, run this kernel on a GPU.\n"
        + quote_line(kernel.module.unit.text, line),
        801,
        "CUDA_ERROR_NOT_SUPPORTED",
    )
