"""Explains why a kernel was stopped: where, in which thread, and what it did."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator

from ricci._base.wording import counted
from ricci.errors import CudaError
from ricci.ptx import demangling
from ricci.ptx.syntax import Location
from ricci.ptx.text import quote_line
from ricci.reference.decoder.layout import NamedRegion
from ricci.reference.decoder.ops import Op
from ricci.reference.engine.enums import Reason, Space
from ricci.reference.linker.kernel import LinkedKernel
from ricci.reference.linker.link import MAX_STACK_BYTES, RECURSION_DEPTH
from ricci.reference.state import heap
from ricci.reference.state.launch import LaunchState

ILLEGAL_ADDRESS = 700, "CUDA_ERROR_ILLEGAL_ADDRESS"
ASSERT = 710, "CUDA_ERROR_ASSERT"
STACK_ERROR = 714, "CUDA_ERROR_HARDWARE_STACK_ERROR"
ILLEGAL_INSTRUCTION = 715, "CUDA_ERROR_ILLEGAL_INSTRUCTION"
MISALIGNED_ADDRESS = 716, "CUDA_ERROR_MISALIGNED_ADDRESS"
INVALID_PC = 718, "CUDA_ERROR_INVALID_PC"
LAUNCH_FAILED = 719, "CUDA_ERROR_LAUNCH_FAILED"

_SPACE_NAMES = {Space.SHARED: "shared", Space.LOCAL: "local", Space.CONST: "constant", Space.PARAM: "parameter"}
_NEAR = 1 << 20  # a report names memory other than an argument only within this distance of the address
_NULL_PAGE = 1 << 16


def kernel_name(linked: LinkedKernel) -> str:
    return demangling.readable(linked.function.name)


def fault(state: LaunchState, code: tuple[int, str], what: str, thread: int | None = None) -> CudaError:
    """The error for what a thread of the stopped warp did."""
    op = state.linked.ops[state.worker.op_index]
    index = _thread_index(state, state.worker.threads[0] if thread is None else thread)
    return CudaError(
        f"{kernel_name(state.linked)}, {_place(state, op)}, block {state.worker.block_index}, thread {index}: {what}\n"
        + quote_line(state.module.unit.text, op.origin.line),
        *code,
    )


def explain(state: LaunchState, reason: Reason) -> CudaError:
    if reason == Reason.NO_MEMORY:
        return CudaError(
            f"{kernel_name(state.linked)}: the host has no memory for the threads and copies under way. "
            "Use a smaller grid or block, and wait for copies.",
            2,
            "CUDA_ERROR_OUT_OF_MEMORY",
        )
    worker = state.worker
    op, thread = state.linked.ops[worker.op_index], worker.threads[0]
    if reason == Reason.DEADLOCK:
        return fault(state, LAUNCH_FAILED, _deadlock(state))
    if reason == Reason.BAD_BARRIER:
        number, count = (worker.value(thread, slot) % 2**32 for slot in op.slots[:2])
        what = f"barrier {number} for {count} threads. Use a barrier from 0 to 15, and a multiple of 32 threads."
        return fault(state, ILLEGAL_INSTRUCTION, what)
    if reason == Reason.NOT_A_MEMBER:
        members = worker.value(thread, op.slots[0]) % 2**32
        what = (
            f"lane {thread % 32} is not in the member mask {members:#010x}. Add it, or keep it from this instruction."
        )
        return fault(state, ILLEGAL_INSTRUCTION, what)
    if reason == Reason.PARTIAL_WARP:
        what = f"this needs all 32 lanes of the warp, but has {len(worker.threads)}. Keep whole warps until it is done."
        return fault(state, ILLEGAL_INSTRUCTION, what)
    if reason == Reason.LIVELOCK:
        what = (
            "deadlock: a grid-wide barrier can never complete. Every thread that is left waits, and nothing changes. "
            "Make every thread of the grid reach it."
        )
        return fault(state, LAUNCH_FAILED, what)
    if reason == Reason.MISUSE:
        return fault(state, ILLEGAL_INSTRUCTION, worker.message)
    if reason == Reason.STUCK_ON_MBARRIER:
        arrivals, nbytes = worker.missing
        copies = f"waits for {counted(nbytes, 'more byte')}" if nbytes >= 0 else f"got {-nbytes:,} bytes too many"
        what = (
            f"deadlock: an mbarrier can never complete. Its phase lacks {counted(arrivals, 'arrival')} and {copies}. "
            "Check its count, the bytes given to expect_tx, and the parity waited for."
        )
        return fault(state, LAUNCH_FAILED, what)
    if reason == Reason.BAD_JUMP:
        return fault(state, INVALID_PC, "the return address was overwritten. Check the indices into local arrays.")
    return bad_access(state, reason)


def bad_access(state: LaunchState, reason: Reason) -> CudaError:
    number, address, nbytes, alignment, write = state.worker.access
    space = Space(number)
    depth = state.worker.value(state.worker.threads[0], state.linked.frame) / max(state.linked.stack_bytes, 1)
    if space == Space.LOCAL and state.linked.is_recursive and depth > 0.9:
        is_full = state.linked.stack_bytes == MAX_STACK_BYTES
        limit = f"{MAX_STACK_BYTES >> 20} MiB of" if is_full else f"{RECURSION_DEPTH} or more"
        return fault(state, STACK_ERROR, f"the stack overflowed, after {limit} nested calls. Bound the recursion.")
    access = f"{'write' if write else 'read'} of {counted(nbytes, 'byte')} at {address:#x}"
    access += f" in {_SPACE_NAMES[space]} memory" if space in _SPACE_NAMES else ""
    if space != Space.GLOBAL:
        address = (address + 2**31) % 2**32 - 2**31  # so that a negative index reads as one
    where = _describe_address(state, space, address, nbytes)
    if reason == Reason.MISALIGNED:
        what = f"misaligned {access}, {where}. The address must be a multiple of {alignment}: align it."
        return fault(state, MISALIGNED_ADDRESS, what)
    if reason == Reason.READ_ONLY:
        return fault(state, ILLEGAL_ADDRESS, f"{access}, {where}, which is read-only. Write to other memory.")
    remedy = "Check the index, and the sizes passed to the kernel."
    if "dynamic shared" in where:
        remedy = "Check the index, or ask for more with configure(shared=)."
    elif space == Space.GLOBAL and not any(word in where for word in ("argument", "malloc", "variable")):
        remedy = "Only live Ricci arrays and the launch's own arrays are memory here: pass arrays, not host addresses."
    return fault(state, ILLEGAL_ADDRESS, f"out-of-bounds {access}, {where}. {remedy}")


def _describe_address(state: LaunchState, space: Space, address: int, nbytes: int) -> str:
    """Where an address lies, relative to the nearest thing that has a name."""
    if space != Space.GLOBAL:
        return _relative(address, nbytes, list(_variables(state, space))) or "of which the kernel has none"
    arguments = list(_arguments(state))
    others = [each for each in _others(state, address) if _distance(address, nbytes, each) < _NEAR]
    if arguments and min(_distance(address, nbytes, each) for each in arguments) < _NEAR:
        others = [each for each in others if not each.name.startswith("an array")]
    nearest = _relative(address, nbytes, arguments + others) or "near no array"
    return f"through a null pointer; it is {nearest}" if address < _NULL_PAGE else nearest


def _variables(state: LaunchState, space: Space) -> Iterator[NamedRegion]:
    regions = {Space.SHARED: state.shared, Space.CONST: state.module.constants, Space.PARAM: state.linked.parameters}
    for each in regions.get(space, state.linked.local):
        if each.nbytes or each.start == state.linked.dynamic_shared_start:
            yield each._replace(name=demangling.readable(each.name))


def _arguments(state: LaunchState) -> Iterator[NamedRegion]:
    for each in state.arrays:
        name = each.label.removeprefix(f"{kernel_name(state.linked)}, ")
        yield NamedRegion(name, Space.GLOBAL, each.start, each.end - each.start)
    for position, data in enumerate(state.arguments, 1):
        address = int.from_bytes(data, "little")
        found = state.snapshot.holding(address) if len(data) == 8 else None
        if found and not any(each.start <= address < each.end for each in state.arrays):
            start, end = found
            yield NamedRegion(f"the array that argument {position} points into", Space.GLOBAL, start, end - start)


def _others(state: LaunchState, address: int) -> Iterator[NamedRegion]:
    # Iterate over copies, because a signal handler or another thread may add entries.
    for each in list(state.module.placed.values()):
        yield NamedRegion(f"the variable {demangling.readable(each.name)}", Space.GLOBAL, each.host, each.nbytes)
    for allocation in list(heap.live.values()):
        yield NamedRegion("a block from malloc", Space.GLOBAL, allocation.address, allocation.nbytes)
    for start, nbytes in list(heap.recently_freed):
        if start not in heap.live:
            yield NamedRegion("a block from malloc that has been freed", Space.GLOBAL, start, nbytes)
    for start, end in state.snapshot.around(address):
        yield NamedRegion("an array that the launch was not given", Space.GLOBAL, start, end - start)


def _distance(address: int, nbytes: int, region: NamedRegion) -> int:
    return max(region.start - address, address + nbytes - region.end, 0)


def _relative(address: int, nbytes: int, regions: list[NamedRegion]) -> str | None:
    # Overruns are far more common than underruns, so prefer a region that the address passes by at most its size.
    def rank(each: NamedRegion) -> tuple[bool, bool, int]:
        distance = _distance(address, nbytes, each)
        return distance > 0, not (address >= each.start and distance <= each.nbytes), distance

    if not regions:
        return None
    region = min(regions, key=rank)
    named, offset = f"{region.name}, which has {counted(region.nbytes, 'byte')}", address - region.start
    if offset < 0:
        return f"{counted(-offset, 'byte')} before the start of {named}"
    if offset + nbytes <= region.nbytes:
        return f"{counted(offset, 'byte')} into {region.name}"
    if offset < region.nbytes:
        return f"reaching {counted(offset + nbytes - region.nbytes, 'byte')} past the end of {named}"
    return f"{counted(offset - region.nbytes, 'byte')} past the end of {named}"


def _deadlock(state: LaunchState) -> str:
    waits = collections.Counter(
        _wait(state, thread, state.linked.ops[at]) for thread, at in state.worker.waits().items()
    )
    listed = "; ".join(f"{counted(count, 'thread')} at {what}" for what, count in waits.most_common(6))
    exited = state.shape.block[0] * state.shape.block[1] * state.shape.block[2] - sum(waits.values())
    gone = f"; and {exited:,} exited" if exited else ""
    return (
        f"deadlock: a barrier can never complete. The block has {listed}{gone}. "
        "Make every thread that is waited for reach the same barrier."
    )


def _wait(state: LaunchState, thread: int, op: Op) -> str:
    if op.name == "cluster.wait":
        return f"the cluster's barrier on {_place(state, op)}"
    if op.name == "barrier" and op.origin.name.startswith("wgmma"):
        return f"wgmma on {_place(state, op)}, waiting for the rest of the warpgroup"
    first = state.worker.value(thread, op.slots[0]) % 2**32
    if op.name != "barrier":
        return f"{op.origin.name} on {_place(state, op)}, waiting for the lanes {first:#010x}"
    count = state.worker.value(thread, op.slots[1]) % 2**32
    return f"barrier {first} on {_place(state, op)}, waiting for {counted(count, 'thread') if count else 'all threads'}"


def _place(state: LaunchState, op: Op) -> str:
    def source(location: Location) -> str:
        name = file_name(state.module.unit.files().get(location.file, f"file {location.file}"))
        return f"{name}:{location.line}" if location.line else name  # line 0 is code that belongs to no one line

    location = op.origin.location
    if location is None:
        return f"PTX line {op.origin.line}"
    inlined = f", inlined at {source(location.inlined_at)}" if location.inlined_at else ""
    return f"PTX line {op.origin.line} ({source(location)}{inlined})"


def file_name(path: str) -> str:
    """The path to show. For a source that was only in memory, it drops the directory that the compiler made up."""
    directory, name = os.path.split(path)
    if not os.path.exists(path) and (name.startswith("<") or os.path.isdir(directory)):
        path = name
    return path if path.isprintable() else repr(path)


def _thread_index(state: LaunchState, thread: int) -> tuple[int, int, int]:
    width, height, _ = state.shape.block
    return thread % width, thread // width % height, thread // width // height
