"""The calling convention. A call's frame in local memory holds the return address, results, parameters and variables.

Every function has registers of its own, so only a recursive one needs to save them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ricci.ptx.syntax import Function, Malformed, Name, Operand, Variable
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import aligned
from ricci.reference.decoder.ops import JumpTarget, Op, Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.symbols import MemoryVariable
from ricci.reference.decoder.types import TYPES
from ricci.reference.engine.enums import Space

_RETURN_ADDRESS_BYTES = 8
# PTX's system calls: the size in bytes of each result, and of each parameter.
SYSTEM_CALLS = {
    "vprintf": ((4,), (8, 8)),
    "malloc": ((8,), (8,)),
    "free": ((), (8,)),
    "__assertfail": ((), (8, 8, 4, 8, 8)),
}


def interface(function: Function) -> dict[Variable, int]:
    """The offset in the frame of each result and parameter."""
    offsets, end = {}, _RETURN_ADDRESS_BYTES
    for variable in function.results + function.parameters:
        offsets[variable] = aligned(end, variable.alignment)
        end = offsets[variable] + variable.nbytes
    return offsets


def sizes(function: Function) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(each.nbytes for each in function.results), tuple(each.nbytes for each in function.parameters)


def begin(code: Routine) -> None:
    """Gives a device function its parameters."""
    code.reserve(_RETURN_ADDRESS_BYTES, 8)
    for variable in code.function.results + code.function.parameters:
        if variable.space not in ("reg", "param"):
            raise Malformed(f"{variable.name} must be a .param or a .reg.")
        placed = code.in_frame(variable)
        if variable.space == "reg":
            code.declare(variable)
            _transfer(code, Name(variable.name), variable, placed.base, placed.offset, into_frame=False)
        else:
            code.symbols.declare(variable.name, placed)


def finish(code: Routine, reentrant: bool) -> None:
    """Adds the epilogue. A function that can be re-entered also saves and restores its registers."""
    code.body[:] = *code.on_entry, *code.body, code.epilogue, *code.on_return
    frame, offsets = code.pool.frame, interface(code.function)
    for variable in code.function.results:
        if variable.space == "reg":
            _transfer(code, Name(variable.name), variable, frame, offsets[variable], into_frame=True)
    if reentrant and code.symbols.owned:
        offset = code.reserve(8 * len(code.symbols.owned), 8)
        code.body.insert(0, Op("spill", (frame, *code.symbols.owned), (offset, True), code.instruction))
        code.emit("spill", frame, *code.symbols.owned, immediates=(offset, False))
    return_address = code.temporary()
    code.emit("load.u64", frame, return_address, immediates=_local(0))
    code.emit("jump_indirect", return_address)


def call(code: Routine, callee: Routine, results: Sequence[Operand], arguments: Sequence[Operand]) -> None:
    function, offsets = callee.function, interface(callee.function)
    frame, frame_size, back = code.pool.frame, code.pool.deferred(code), JumpTarget()
    code.callees.append(callee)
    inner = code.compute("add", frame, frame_size)
    for argument, variable in zip(arguments, function.parameters, strict=True):
        _transfer(code, argument, variable, inner, offsets[variable], into_frame=True)
    code.emit("store.64", inner, code.pool.constant(back), immediates=_local(0))
    code.emit("move", frame, inner)
    code.emit("jump", immediates=[callee.entry]).returns_to = back
    code.emit("move", inner, frame)
    code.emit("sub", frame, frame, frame_size)
    for result, variable in zip(results, function.results, strict=True):
        _transfer(code, result, variable, inner, offsets[variable], into_frame=False)


def call_system(code: Routine, function: Function, results: Sequence[Operand], arguments: Sequence[Operand]) -> None:
    """Emits a `stop`, at which Python reads the arguments from operand 1 on and writes the result to operand 0."""
    values = [code.temporary() for _ in range(1 + len(arguments))]
    for value, argument, variable in zip(values[1:], arguments, function.parameters, strict=True):
        if placed := _in_memory(code, argument, variable):
            code.emit(f"load.u{8 * variable.nbytes}", placed.base, value, immediates=_local(placed.offset))
        else:
            code.emit("move", value, code.read(argument, TYPES[variable.type]))
    code.emit("stop", *values).request = function.name
    for result, variable in zip(results, function.results, strict=True):
        if placed := _in_memory(code, result, variable):
            code.emit(f"store.{8 * variable.nbytes}", placed.base, values[0], immediates=_local(placed.offset))
        else:
            code.emit("move", code.write(result, TYPES[variable.type]), values[0])


def _local(offset: int, elements: int = 1) -> list[int]:
    return [Space.LOCAL, offset, 0xFFFFFFFF, elements]


def _in_memory(code: Routine, operand: Operand, variable: Variable) -> MemoryVariable | None:
    symbol = code.find(operand.name) if isinstance(operand, Name) else None
    if not isinstance(symbol, MemoryVariable):
        return None
    if variable.extents == (0,):
        raise Unsupported(f"the unsized parameter {variable.name}")
    if symbol.space != Space.LOCAL or symbol.variable.nbytes != variable.nbytes:
        raise Malformed(f"{symbol.variable.name} is not a .param of {variable.nbytes} bytes, as {variable.name} is.")
    return symbol


def _transfer(code: Routine, operand: Operand, variable: Variable, frame: Slot, offset: int, into_frame: bool) -> None:
    """Copies `operand` into the place of `variable` in a frame, or out of it."""
    if placed := _in_memory(code, operand, variable):
        callee, caller = (frame, offset), (placed.base, placed.offset)
        (target, target_offset), (source, source_offset) = (callee, caller) if into_frame else (caller, callee)
        if variable.nbytes:
            code.emit("copy_between_frames", target, source, immediates=[target_offset, source_offset, variable.nbytes])
        return
    if variable.extents or variable.type not in TYPES:
        raise Malformed(f"{variable.name} is passed in a .param variable, not in a register.")
    slots = code.elements(operand, variable.width, TYPES[variable.type], written=not into_frame)
    bits = 8 * min(variable.element_bytes, 8)
    code.emit(f"store.{bits}" if into_frame else f"load.u{bits}", frame, *slots, immediates=_local(offset, len(slots)))
