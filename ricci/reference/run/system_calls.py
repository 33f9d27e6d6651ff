"""What a kernel asks of the host: printf, assert, trap, malloc and free."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from ricci._base.wording import printable
from ricci.reference.checks import faults
from ricci.reference.engine._engine import Reason
from ricci.reference.run import heap, printf

if TYPE_CHECKING:
    from ricci.reference.run.launch import Run


def serve(run: Run) -> None:
    machine = run.machine
    op = run.program.ops[machine.op_index]
    for thread in machine.threads:
        values = [machine.value(thread, slot) for slot in op.slots]
        if op.request in _FUNCTIONS:
            machine.set_value(thread, op.slots[0], _FUNCTIONS[op.request](run, thread, *values[1:]) % 2**64)
        elif op.request == "trap":
            hint = ""
            if "%envreg2" in run.program.launch_constants and not run.shape.cooperative:
                hint = " A grid-wide barrier does this without configure(cooperative=True)."
            raise faults.fault(run, faults.LAUNCH_FAILED, f"the kernel ran {op.origin.name}.{hint}")
        else:
            value = values[0] % 2**32 if op.request == "branch index" else values[0]
            what = f"the {op.request} {value:#x} leads to none of the possible targets. Check where it comes from."
            raise faults.fault(run, faults.INVALID_PC, what)
    if op.request in ("malloc", "free"):
        run.note_allocations()


def _read(run: Run, thread: int, address: int, nbytes: int) -> bytes:
    data = run.machine.read(thread, address % 2**64, nbytes)
    if data is None:
        raise faults.bad_access(run, Reason.OUT_OF_BOUNDS)
    return data


def _string(run: Run, thread: int, address: int, limit: int | None = None) -> bytes:
    text = bytearray()
    while len(text) != limit and (byte := _read(run, thread, address + len(text), 1)) != b"\0":
        text += byte
    return bytes(text)


def _printf(run: Run, thread: int, template: int, arguments: int) -> int:
    offset = count = 0

    def next_value(layout: str) -> int | float:
        nonlocal offset, count
        size = struct.calcsize(layout)
        offset, count = -(-offset // size) * size + size, count + 1
        value: int | float = struct.unpack(layout, _read(run, thread, arguments + offset - size, size))[0]
        return value

    def string_at(address: int, limit: int | None = None) -> str:
        return _string(run, thread, address, limit).decode("latin-1")  # C counts and prints bytes

    if not template:
        return -1
    run.output.write(printf.render(string_at(template), next_value, string_at).encode("latin-1"))
    return count


def _assert(run: Run, thread: int, condition: int, file: int, line: int, function: int, _: int) -> int:
    text, path, name = (
        os.fsdecode(_string(run, thread, each)) if each else "?" for each in (condition, file, function)
    )
    what = f"assertion `{printable(text)}` failed, in {printable(name)} at {faults.file_name(path)}:{line % 2**32}."
    raise faults.fault(run, faults.ASSERT, what, thread)


def _malloc(run: Run, thread: int, nbytes: int) -> int:
    return heap.allocate(nbytes, run.taken_from_heap)


def _free(run: Run, thread: int, address: int) -> int:
    if address and address not in heap.live:
        what = f"free of {address:#x}, which malloc did not return or which was freed before. Free each block once."
        raise faults.fault(run, faults.ILLEGAL_ADDRESS, what, thread)
    heap.release_all([address])
    run.taken_from_heap.discard(address)
    return 0


_FUNCTIONS: dict[str, Callable[..., int]] = {
    "vprintf": _printf,
    "__assertfail": _assert,
    "malloc": _malloc,
    "free": _free,
}
