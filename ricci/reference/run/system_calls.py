"""What a kernel asks of the host: printf, assert, trap, malloc and free."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable

from ricci._base.wording import printable
from ricci.reference.checks import faults, places
from ricci.reference.engine.enums import Reason
from ricci.reference.run import printf
from ricci.reference.state import heap
from ricci.reference.state.launch import LaunchState


def serve(state: LaunchState) -> None:
    worker = state.worker
    op = state.linked.ops[worker.op_index]
    for thread in worker.threads:
        values = [worker.value(thread, slot) for slot in op.slots]
        if op.request in _FUNCTIONS:
            worker.set_value(thread, op.slots[0], _FUNCTIONS[op.request](state, thread, *values[1:]) % 2**64)
        elif op.request == "trap":
            hint = ""
            if "%envreg2" in state.linked.launch_constants and not state.shape.cooperative:
                hint = " A grid-wide barrier does this without configure(cooperative=True)."
            raise faults.fault(state, faults.LAUNCH_FAILED, f"the kernel ran {op.origin.name}.{hint}")
        else:
            value = values[0] % 2**32 if op.request == "branch index" else values[0]
            what = f"the {op.request} {value:#x} leads to none of the possible targets. Check where it comes from."
            raise faults.fault(state, faults.INVALID_PC, what)
    if op.request in ("malloc", "free"):
        state.note_allocations()


def _read(state: LaunchState, thread: int, address: int, nbytes: int) -> bytes:
    data = state.worker.read(thread, address % 2**64, nbytes)
    if data is None:
        raise faults.bad_access(state, Reason.OUT_OF_BOUNDS)
    return data


def _string(state: LaunchState, thread: int, address: int, limit: int | None = None) -> bytes:
    text = bytearray()
    while len(text) != limit and (byte := _read(state, thread, address + len(text), 1)) != b"\0":
        text += byte
    return bytes(text)


def _printf(state: LaunchState, thread: int, template: int, arguments: int) -> int:
    offset = count = 0

    def next_value(layout: str) -> int | float:
        nonlocal offset, count
        size = struct.calcsize(layout)
        offset, count = -(-offset // size) * size + size, count + 1
        value: int | float = struct.unpack(layout, _read(state, thread, arguments + offset - size, size))[0]
        return value

    def string_at(address: int, limit: int | None = None) -> str:
        return _string(state, thread, address, limit).decode("latin-1")  # C counts and prints bytes

    if not template:
        return -1
    state.output.write(printf.render(string_at(template), next_value, string_at).encode("latin-1"))
    return count


def _assert(state: LaunchState, thread: int, condition: int, file: int, line: int, function: int, _: int) -> int:
    text, path, name = (
        os.fsdecode(_string(state, thread, each)) if each else "?" for each in (condition, file, function)
    )
    what = f"assertion `{printable(text)}` failed, in {printable(name)} at {places.file_name(path)}:{line % 2**32}."
    raise faults.fault(state, faults.ASSERT, what, thread)


def _malloc(state: LaunchState, thread: int, nbytes: int) -> int:
    return heap.allocate(nbytes, state.taken_from_heap)


def _free(state: LaunchState, thread: int, address: int) -> int:
    if address and address not in heap.live:
        what = f"free of {address:#x}, which malloc did not return or which was freed before. Free each block once."
        raise faults.fault(state, faults.ILLEGAL_ADDRESS, what, thread)
    heap.release_all([address])
    state.taken_from_heap.discard(address)
    return 0


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "vprintf": _printf,
    "__assertfail": _assert,
    "malloc": _malloc,
    "free": _free,
}
