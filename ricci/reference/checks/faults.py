"""Explains why a kernel was stopped: where, in which thread, and what it did."""

from __future__ import annotations

import collections

from ricci._base.wording import counted
from ricci.errors import CudaError
from ricci.ptx.text import quote_line
from ricci.reference.checks import places
from ricci.reference.decoder.ops import Op
from ricci.reference.engine.enums import Reason, Space
from ricci.reference.linker.link import MAX_STACK_BYTES, RECURSION_DEPTH
from ricci.reference.state.launch import LaunchState

ILLEGAL_ADDRESS = 700, "CUDA_ERROR_ILLEGAL_ADDRESS"
ASSERT = 710, "CUDA_ERROR_ASSERT"
STACK_ERROR = 714, "CUDA_ERROR_HARDWARE_STACK_ERROR"
ILLEGAL_INSTRUCTION = 715, "CUDA_ERROR_ILLEGAL_INSTRUCTION"
MISALIGNED_ADDRESS = 716, "CUDA_ERROR_MISALIGNED_ADDRESS"
INVALID_PC = 718, "CUDA_ERROR_INVALID_PC"
LAUNCH_FAILED = 719, "CUDA_ERROR_LAUNCH_FAILED"


def fault(state: LaunchState, code: tuple[int, str], what: str, thread: int | None = None) -> CudaError:
    """The error for what a thread of the stopped warp did."""
    op = state.linked.ops[state.worker.op_index]
    index = places.coordinates(state.worker.threads[0] if thread is None else thread, state.shape.block)
    where = f"{places.kernel_name(state.linked)}, {places.place(state.module.unit, op)}"
    return CudaError(
        f"{where}, block {state.worker.block_index}, thread {index}: {what}\n"
        + quote_line(state.module.unit.text, op.origin.line),
        *code,
    )


def explain(state: LaunchState, reason: Reason) -> CudaError:
    if reason == Reason.NO_MEMORY:
        return CudaError(
            f"{places.kernel_name(state.linked)}: the host has no memory for the threads and copies under way. "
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
    if reason in (Reason.MISUSE, Reason.BAD_SYNC, Reason.TOO_EARLY):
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
    access += f" in {places.SPACE_NAMES[space]} memory" if space in places.SPACE_NAMES else ""
    if space != Space.GLOBAL:
        address = (address + 2**31) % 2**32 - 2**31  # so that a negative index reads as one
    where = places.describe_address(state, space, address, nbytes)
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
    place = places.place(state.module.unit, op)
    if op.name == "cluster.wait":
        return f"the cluster's barrier on {place}"
    if op.name == "barrier" and op.origin.name.startswith("wgmma"):
        return f"wgmma on {place}, waiting for the rest of the warpgroup"
    first = state.worker.value(thread, op.slots[0]) % 2**32
    if op.name != "barrier":
        return f"{op.origin.name} on {place}, waiting for the lanes {first:#010x}"
    count = state.worker.value(thread, op.slots[1]) % 2**32
    return f"barrier {first} on {place}, waiting for {counted(count, 'thread') if count else 'all threads'}"
