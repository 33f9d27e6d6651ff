"""The calling convention. Each call has a frame in local memory: the way back, results, parameters, then variables.

Every function has registers of its own, so only one that can be re-entered saves them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ricci.ptx.syntax import Function, Malformed, Name, Operand, Variable
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import aligned
from ricci.reference.decoder.names import Placed
from ricci.reference.decoder.steps import Mark, Slot, Step
from ricci.reference.decoder.types import TYPES, Space

if TYPE_CHECKING:
    from ricci.reference.decoder.routine import Routine

_WAY_BACK_BYTES = 8
# Functions that the driver supplies: the bytes of each result, and of each parameter.
HOST_FUNCTIONS = {
    "vprintf": ((4,), (8, 8)),
    "malloc": ((8,), (8,)),
    "free": ((), (8,)),
    "__assertfail": ((), (8, 8, 4, 8, 8)),
}


def interface(function: Function) -> dict[Variable, int]:
    """The offset in the frame of each result and parameter."""
    offsets, end = {}, _WAY_BACK_BYTES
    for variable in function.results + function.parameters:
        offsets[variable] = aligned(end, variable.alignment)
        end = offsets[variable] + variable.nbytes
    return offsets


def sizes(function: Function) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(each.nbytes for each in function.results), tuple(each.nbytes for each in function.parameters)


def begin(code: Routine) -> None:
    """Gives a device function its parameters."""
    code.reserve(_WAY_BACK_BYTES, 8)
    for variable in code.function.results + code.function.parameters:
        if variable.space not in ("reg", "param"):
            raise Malformed(f"{variable.name} must be a .param or a .reg.")
        placed = code.in_frame(variable)
        if variable.space == "reg":
            code.declare(variable)
            _transfer(code, Name(variable.name), variable, placed.base, placed.offset, inward=False)
        else:
            code.names.declare(variable.name, placed)


def finish(code: Routine, reentrant: bool) -> None:
    """Adds the way out, once it is known whether the function can be re-entered."""
    code.body.append(code.ending)
    frame, offsets = code.pool.frame, interface(code.function)
    for variable in code.function.results:
        if variable.space == "reg":
            _transfer(code, Name(variable.name), variable, frame, offsets[variable], inward=True)
    if reentrant and code.names.owned:
        offset = code.reserve(8 * len(code.names.owned), 8)
        code.body.insert(0, Step("spill", (frame, *code.names.owned), (offset, True), code.instruction))
        code.emit("spill", frame, *code.names.owned, facts=(offset, False))
    way_back = code.temporary()
    code.emit("load.u64", frame, way_back, facts=_local(0))
    code.emit("jump_indirect", way_back)


def call(code: Routine, callee: Routine, results: Sequence[Operand], arguments: Sequence[Operand]) -> None:
    function, offsets = callee.function, interface(callee.function)
    frame, frame_size, back = code.pool.frame, code.pool.deferred(code), Mark()
    code.callees.append(callee)
    inner = code.compute("add", frame, frame_size)
    for argument, variable in zip(arguments, function.parameters, strict=True):
        _transfer(code, argument, variable, inner, offsets[variable], inward=True)
    code.emit("store.64", inner, code.pool.constant(back), facts=_local(0))
    code.emit("move", frame, inner)
    code.emit("jump", facts=[callee.entry]).returns_to = back
    code.emit("move", inner, frame)
    code.emit("sub", frame, frame, frame_size)
    for result, variable in zip(results, function.results, strict=True):
        _transfer(code, result, variable, inner, offsets[variable], inward=False)


def call_host(code: Routine, function: Function, results: Sequence[Operand], arguments: Sequence[Operand]) -> None:
    """The host reads the arguments from operand 1 on, and writes operand 0."""
    values = [code.temporary() for _ in range(1 + len(arguments))]
    for value, argument, variable in zip(values[1:], arguments, function.parameters, strict=True):
        if placed := _in_memory(code, argument, variable):
            code.emit(f"load.u{8 * variable.nbytes}", placed.base, value, facts=_local(placed.offset))
        else:
            code.emit("move", value, code.read(argument, TYPES[variable.type]))
    code.emit("stop", *values).request = function.name
    for result, variable in zip(results, function.results, strict=True):
        if placed := _in_memory(code, result, variable):
            code.emit(f"store.{8 * variable.nbytes}", placed.base, values[0], facts=_local(placed.offset))
        else:
            code.emit("move", code.write(result, TYPES[variable.type]), values[0])


def _local(offset: int, elements: int = 1) -> list[int]:
    return [Space.LOCAL, offset, 0xFFFFFFFF, elements]


def _in_memory(code: Routine, operand: Operand, variable: Variable) -> Placed | None:
    meaning = code.find(operand.name) if isinstance(operand, Name) else None
    if not isinstance(meaning, Placed):
        return None
    if variable.extents == (0,):
        raise Unsupported(f"the unsized parameter {variable.name}")
    if meaning.space != Space.LOCAL or meaning.variable.nbytes != variable.nbytes:
        raise Malformed(f"{meaning.variable.name} is not a .param of {variable.nbytes} bytes, as {variable.name} is.")
    return meaning


def _transfer(code: Routine, operand: Operand, variable: Variable, frame: Slot, offset: int, inward: bool) -> None:
    """Copies `operand` into the place of `variable` in a frame, or out of it."""
    if placed := _in_memory(code, operand, variable):
        ends = [(frame, offset), (placed.base, placed.offset)][:: 1 if inward else -1]
        if variable.nbytes:
            code.emit("copy_between_frames", ends[0][0], ends[1][0], facts=[ends[0][1], ends[1][1], variable.nbytes])
        return
    if variable.extents or variable.type not in TYPES:
        raise Malformed(f"{variable.name} is passed in a .param variable, not in a register.")
    slots = code.elements(operand, variable.width, TYPES[variable.type], written=not inward)
    bits = 8 * min(variable.element_bytes, 8)
    code.emit(f"store.{bits}" if inward else f"load.u{bits}", frame, *slots, facts=_local(offset, len(slots)))
