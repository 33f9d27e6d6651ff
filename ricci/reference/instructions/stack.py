"""`alloca`, `stacksave` and `stackrestore`. What they allocate lies in one area of each thread's local memory."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed, Variable
from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.ops import Op, Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.engine.enums import Space

# A GPU's whole stack has 1 KiB unless a program asks for more.
_AREA = Variable("the memory of alloca", "local", "b8", 1, 0, extents=(16 << 10,), alignment=16)


def _top(code: Routine) -> Slot:
    """The register with the first free address. A function that uses it puts it back when it returns."""
    builder, frame = code.builder, code.pool.frame
    if builder.stack_top is None:
        (builder.stack_top,) = code.pool.registers(1)
        start = code.constant(builder.routines[builder.kernel].in_frame(_AREA).offset)
        builder.variables.prologue.append(Op("move", (builder.stack_top, start), (), code.instruction))
    if not code.function.is_kernel and not code.on_entry:
        saved = Space.LOCAL, code.reserve(8, 8), 0xFFFFFFFF, 1
        code.on_entry.append(Op("store.64", (frame, builder.stack_top), saved, code.instruction))
        code.on_return.append(Op("load.u64", (frame, builder.stack_top), saved, code.instruction))
    return builder.stack_top


@rule("alloca")
def allocate(code: Routine, form: Form) -> None:
    type = form.type("u32 u64")
    result, size, alignment, *_ = *form.operands(2, 3), 8
    if not isinstance(alignment, int) or alignment & (alignment - 1) or not 0 <= alignment <= 1 << 23:
        raise Malformed("the alignment is a constant power of two, up to 2^23.")
    top, step = _top(code), max(alignment, 8)
    start = code.compute("and", code.plus(top, step - 1), code.constant(0x1_0000_0000 - step))
    code.emit("add", top, start, code.read(size, type))
    code.emit("move", code.write(result, type), start)


@rule("stacksave stackrestore")
def save_or_restore(code: Routine, form: Form) -> None:
    type = form.type("u32 u64")
    (saved,) = form.operands(1)
    if form.opcode == "stacksave":
        code.emit("move", code.write(saved, type), _top(code))
    else:
        code.emit("move", _top(code), code.read(saved, type))
