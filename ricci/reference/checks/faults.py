"""Explains why a kernel was stopped: where, in which thread, and what it did."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ricci._base.wording import counted
from ricci.errors import CudaError
from ricci.ptx import demangling
from ricci.ptx.syntax import Location
from ricci.ptx.text import quote_line
from ricci.reference.decoder.layout import Extent
from ricci.reference.decoder.program import MOST_STACK_BYTES, RECURSION_DEPTH, Program
from ricci.reference.decoder.steps import Step
from ricci.reference.decoder.types import Space
from ricci.reference.engine._engine import Reason
from ricci.reference.run import heap

if TYPE_CHECKING:
    from ricci.reference.run.launch import Run

ILLEGAL_ADDRESS = 700, "CUDA_ERROR_ILLEGAL_ADDRESS"
ASSERT = 710, "CUDA_ERROR_ASSERT"
STACK_ERROR = 714, "CUDA_ERROR_HARDWARE_STACK_ERROR"
ILLEGAL_INSTRUCTION = 715, "CUDA_ERROR_ILLEGAL_INSTRUCTION"
MISALIGNED_ADDRESS = 716, "CUDA_ERROR_MISALIGNED_ADDRESS"
INVALID_PC = 718, "CUDA_ERROR_INVALID_PC"
LAUNCH_FAILED = 719, "CUDA_ERROR_LAUNCH_FAILED"

_SPACE_NAMES = {Space.SHARED: "shared", Space.LOCAL: "local", Space.CONST: "constant", Space.PARAM: "parameter"}
_NEAR = 1 << 20  # how close to something other than an argument an address must be for that to be named
_NULL_PAGE = 1 << 16


def kernel_name(program: Program) -> str:
    return demangling.readable(program.kernel.name)


def fault(run: Run, code: tuple[int, str], what: str, thread: int | None = None) -> CudaError:
    """The error for what a thread of the stopped warp did."""
    step = run.program.steps[run.machine.step]
    index = _thread_index(run, run.machine.threads[0] if thread is None else thread)
    return CudaError(
        f"{kernel_name(run.program)}, {_place(run, step)}, block {run.machine.block_index}, thread {index}: {what}\n"
        + quote_line(run.statics.unit.text, step.origin.line),
        *code,
    )


def explain(run: Run, reason: Reason) -> CudaError:
    if reason == Reason.NO_MEMORY:
        return CudaError(
            f"{kernel_name(run.program)}: the host has no memory for the threads and copies under way. "
            "Use a smaller grid or block, and wait for copies.",
            2,
            "CUDA_ERROR_OUT_OF_MEMORY",
        )
    machine = run.machine
    step, thread = run.program.steps[machine.step], machine.threads[0]
    if reason == Reason.DEADLOCK:
        return fault(run, LAUNCH_FAILED, _deadlock(run))
    if reason == Reason.BAD_BARRIER:
        number, count = (machine.value(thread, slot) % 2**32 for slot in step.slots[:2])
        what = f"barrier {number} for {count} threads. Use a barrier from 0 to 15, and a multiple of 32 threads."
        return fault(run, ILLEGAL_INSTRUCTION, what)
    if reason == Reason.NOT_A_MEMBER:
        members = machine.value(thread, step.slots[0]) % 2**32
        what = (
            f"lane {thread % 32} is not in the member mask {members:#010x}. Add it, or keep it from this instruction."
        )
        return fault(run, ILLEGAL_INSTRUCTION, what)
    if reason == Reason.PARTIAL_WARP:
        what = (
            f"this needs all 32 lanes of the warp, but has {len(machine.threads)}. Keep whole warps until it is done."
        )
        return fault(run, ILLEGAL_INSTRUCTION, what)
    if reason == Reason.LIVELOCK:
        what = (
            "deadlock: a grid-wide barrier can never complete. Every thread that is left waits, and nothing changes. "
            "Make every thread of the grid reach it."
        )
        return fault(run, LAUNCH_FAILED, what)
    if reason == Reason.MISUSE:
        return fault(run, ILLEGAL_INSTRUCTION, machine.complaint)
    if reason == Reason.STUCK_ON_MBARRIER:
        arrivals, nbytes = machine.missing
        copies = f"waits for {counted(nbytes, 'more byte')}" if nbytes >= 0 else f"got {-nbytes:,} bytes too many"
        what = (
            f"deadlock: an mbarrier can never complete. Its phase lacks {counted(arrivals, 'arrival')} and {copies}. "
            "Check its count, the bytes given to expect_tx, and the parity waited for."
        )
        return fault(run, LAUNCH_FAILED, what)
    if reason == Reason.BAD_JUMP:
        return fault(run, INVALID_PC, "the return address was overwritten. Check the indices into local arrays.")
    return bad_access(run, reason)


def bad_access(run: Run, reason: Reason) -> CudaError:
    number, address, nbytes, alignment, write = run.machine.access
    space = Space(number)
    depth = run.machine.value(run.machine.threads[0], run.program.frame) / max(run.program.stack_bytes, 1)
    if space == Space.LOCAL and run.program.is_recursive and depth > 0.9:
        is_full = run.program.stack_bytes == MOST_STACK_BYTES
        limit = f"{MOST_STACK_BYTES >> 20} MiB of" if is_full else f"{RECURSION_DEPTH} or more"
        return fault(run, STACK_ERROR, f"the stack overflowed, after {limit} nested calls. Bound the recursion.")
    access = f"{'write' if write else 'read'} of {counted(nbytes, 'byte')} at {address:#x}"
    access += f" in {_SPACE_NAMES[space]} memory" if space in _SPACE_NAMES else ""
    if space != Space.GLOBAL:
        address = (address + 2**31) % 2**32 - 2**31  # so that a negative index reads as one
    where = _surroundings(run, space, address, nbytes)
    if reason == Reason.MISALIGNED:
        what = f"misaligned {access}, {where}. The address must be a multiple of {alignment}: align it."
        return fault(run, MISALIGNED_ADDRESS, what)
    if reason == Reason.READ_ONLY:
        return fault(run, ILLEGAL_ADDRESS, f"{access}, {where}, which is read-only. Write to other memory.")
    remedy = "Check the index, and the sizes passed to the kernel."
    if "dynamic shared" in where:
        remedy = "Check the index, or ask for more with configure(shared=)."
    elif space == Space.GLOBAL and not any(word in where for word in ("argument", "malloc", "variable")):
        remedy = "Only live Ricci arrays and the launch's own arrays are memory here: pass arrays, not host addresses."
    return fault(run, ILLEGAL_ADDRESS, f"out-of-bounds {access}, {where}. {remedy}")


def _surroundings(run: Run, space: Space, address: int, nbytes: int) -> str:
    """Where an address lies, relative to the nearest thing that has a name."""
    if space != Space.GLOBAL:
        return _relative(address, nbytes, list(_variables(run, space))) or "of which the kernel has none"
    arguments = list(_arguments(run))
    others = [each for each in _others(run, address) if _distance(address, nbytes, each) < _NEAR]
    if arguments and min(_distance(address, nbytes, each) for each in arguments) < _NEAR:
        others = [each for each in others if not each.name.startswith("an array")]
    nearest = _relative(address, nbytes, arguments + others) or "near no array"
    return f"through a null pointer; it is {nearest}" if address < _NULL_PAGE else nearest


def _variables(run: Run, space: Space) -> Iterator[Extent]:
    extents = {Space.SHARED: run.shared, Space.CONST: run.statics.constants, Space.PARAM: run.program.parameters}
    for each in extents.get(space, run.program.local):
        if each.nbytes or each.start == run.program.dynamic_shared_start:
            yield each._replace(name=demangling.readable(each.name))


def _arguments(run: Run) -> Iterator[Extent]:
    for each in run.arrays:
        name = each.label.removeprefix(f"{kernel_name(run.program)}, ")
        yield Extent(name, Space.GLOBAL, each.start, each.end - each.start)
    for position, data in enumerate(run.arguments, 1):
        address = int.from_bytes(data, "little")
        found = run.allocations.holding(address) if len(data) == 8 else None
        if found and not any(each.start <= address < each.end for each in run.arrays):
            start, end = found
            yield Extent(f"the array that argument {position} points into", Space.GLOBAL, start, end - start)


def _others(run: Run, address: int) -> Iterator[Extent]:
    # Copies, since a signal handler or another thread may add to these.
    for each in list(run.statics.placed.values()):
        yield Extent(f"the variable {demangling.readable(each.name)}", Space.GLOBAL, each.host, each.nbytes)
    for block in list(heap.live.values()):
        yield Extent("a block from malloc", Space.GLOBAL, block.address, block.nbytes)
    for start, nbytes in list(heap.recently_freed):
        if start not in heap.live:
            yield Extent("a block from malloc that has been freed", Space.GLOBAL, start, nbytes)
    for start, end in run.allocations.around(address):
        yield Extent("an array that the launch was not given", Space.GLOBAL, start, end - start)


def _distance(address: int, nbytes: int, extent: Extent) -> int:
    return max(extent.start - address, address + nbytes - extent.end, 0)


def _relative(address: int, nbytes: int, extents: list[Extent]) -> str | None:
    # Running off an end is far more common than starting too early, so an end within its own length wins.
    def rank(each: Extent) -> tuple[bool, bool, int]:
        distance = _distance(address, nbytes, each)
        return distance > 0, not (address >= each.start and distance <= each.nbytes), distance

    if not extents:
        return None
    extent = min(extents, key=rank)
    named, offset = f"{extent.name}, which has {counted(extent.nbytes, 'byte')}", address - extent.start
    if offset < 0:
        return f"{counted(-offset, 'byte')} before the start of {named}"
    if offset + nbytes <= extent.nbytes:
        return f"{counted(offset, 'byte')} into {extent.name}"
    if offset < extent.nbytes:
        return f"reaching {counted(offset + nbytes - extent.nbytes, 'byte')} past the end of {named}"
    return f"{counted(offset - extent.nbytes, 'byte')} past the end of {named}"


def _deadlock(run: Run) -> str:
    waits = collections.Counter(_wait(run, thread, run.program.steps[at]) for thread, at in run.machine.waits().items())
    listed = "; ".join(f"{counted(count, 'thread')} at {what}" for what, count in waits.most_common(6))
    exited = run.shape.block[0] * run.shape.block[1] * run.shape.block[2] - sum(waits.values())
    gone = f"; and {exited:,} exited" if exited else ""
    return (
        f"deadlock: a barrier can never complete. The block has {listed}{gone}. "
        "Make every thread that is waited for reach the same barrier."
    )


def _wait(run: Run, thread: int, step: Step) -> str:
    if step.name == "cluster.wait":
        return f"the cluster's barrier on {_place(run, step)}"
    if step.name == "barrier" and step.origin.name.startswith("wgmma"):
        return f"wgmma on {_place(run, step)}, waiting for the rest of the warpgroup"
    first = run.machine.value(thread, step.slots[0]) % 2**32
    if step.name != "barrier":
        return f"{step.origin.name} on {_place(run, step)}, waiting for the lanes {first:#010x}"
    count = run.machine.value(thread, step.slots[1]) % 2**32
    return f"barrier {first} on {_place(run, step)}, waiting for {counted(count, 'thread') if count else 'all threads'}"


def _place(run: Run, step: Step) -> str:
    def source(location: Location) -> str:
        name = file_name(run.statics.unit.files().get(location.file, f"file {location.file}"))
        return f"{name}:{location.line}" if location.line else name  # line 0 is code that belongs to no one line

    location = step.origin.location
    if location is None:
        return f"PTX line {step.origin.line}"
    inlined = f", inlined at {source(location.inlined_at)}" if location.inlined_at else ""
    return f"PTX line {step.origin.line} ({source(location)}{inlined})"


def file_name(path: str) -> str:
    """The compiler puts its working directory before the name of a source or a header that was only in memory."""
    directory, name = os.path.split(path)
    if not os.path.exists(path) and (name.startswith("<") or os.path.isdir(directory)):
        path = name
    return path if path.isprintable() else repr(path)


def _thread_index(run: Run, thread: int) -> tuple[int, int, int]:
    width, height, _ = run.shape.block
    return thread % width, thread // width % height, thread // width // height
