"""Branches, calls and the ways a thread ends."""

from __future__ import annotations

from collections.abc import Sequence

from ricci.ptx.syntax import Function, Group, Label, Malformed, Name, Operand
from ricci.reference.decoder import calls
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.module import PROTOTYPE_SHIFT
from ricci.reference.decoder.ops import JumpTarget, Slot
from ricci.reference.decoder.routine import KernelBuilder, Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.symbols import MemoryVariable, Register
from ricci.reference.decoder.types import U32, U64, Type
from ricci.reference.instructions.comparisons import COMPARISONS


@rule("bra")
def branch(code: Routine, form: Form) -> None:
    form.take("uni")
    code.emit("jump", immediates=[code.label(form.operands(1)[0])])


@rule("brx")
def branch_by_index(code: Routine, form: Form) -> None:
    form.need("idx")
    form.take("uni")
    index, table = form.operands(2)
    listed = code.find(table.name) if isinstance(table, Name) else None
    if not isinstance(listed, Label) or not listed.targets:
        raise Malformed("brx.idx needs the label of a .branchtargets list.")
    cases = {number: code.label(Name(target)) for number, target in enumerate(listed.targets)}
    value = code.read(index, U32)
    _jump_by(code, value, U32, cases)
    _fault(code, value, "branch index")


def _jump_by(code: Routine, value: Slot, type: Type, cases: dict[int, JumpTarget]) -> None:
    matches = code.temporary()
    for key, target in cases.items():
        code.emit("compare", matches, value, code.constant(key), immediates=(*type.integer, COMPARISONS["eq"]))
        code.emit("jump", immediates=[target], guard=matches)


def _fault(code: Routine, value: Slot, message: str) -> None:
    code.emit("stop", value).request = message
    code.emit("exit")


@rule("ret exit")
def return_or_exit(code: Routine, form: Form) -> None:
    form.take("uni")
    form.operands(0)
    if form.opcode == "exit" or code.function.is_kernel:
        code.emit("exit")
    else:
        code.emit("jump", immediates=[code.epilogue])


@rule("trap brkpt")
def trap(code: Routine, form: Form) -> None:
    form.operands(0)
    code.emit("stop").request = "trap"


@rule("call")
def call(code: Routine, form: Form) -> None:
    form.take("uni")
    operands = list(form.operands(1, 2, 3, 4))
    results = _take_group(operands)
    callee = operands.pop(0) if operands else None
    arguments = _take_group(operands)
    if not isinstance(callee, Name):
        raise Malformed("expected call (results), function, (arguments).")
    if isinstance(code.find(callee.name), Register):
        return _call_indirectly(code, code.read(callee, U64), results, arguments)
    function = code.builder.unit.functions.get(callee.name)
    if function is None or function.is_kernel:
        raise Malformed(f"{callee.name[:200]} is not a declared .func.")
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        raise Malformed(f"this call does not match the results and parameters of {function.name}.")
    if function.body:
        calls.call(code, code.builder.routine(function), results, arguments)
    elif calls.SYSTEM_CALLS.get(function.name) == calls.sizes(function):
        calls.call_system(code, function, results, arguments)
    else:
        raise Unsupported(f"the external function {function.name}")


def _take_group(operands: list[Operand]) -> Sequence[Operand]:
    first = operands[0] if operands else None
    if not isinstance(first, Group):
        return ()
    del operands[0]
    return first.items


def _call_indirectly(code: Routine, address: Slot, results: Sequence[Operand], arguments: Sequence[Operand]) -> None:
    """Branches on the prototype in the address, builds that prototype's frame, and calls its dispatcher."""
    builder, bad_address, after = code.builder, JumpTarget(), JumpTarget()
    fitting = {
        prototype: functions
        for prototype, functions in builder.module.address_taken().items()
        if _fits(code, functions[0], results, arguments)
    }
    cases = {prototype: JumpTarget() for prototype in fitting}
    code.emit("move", builder.called_address, address)
    code.emit("move", builder.bad_address_handler, code.pool.constant(bad_address))
    _jump_by(code, code.compute("shr", address, code.constant(PROTOTYPE_SHIFT), immediates=U64.integer), U64, cases)
    code.body.append(bad_address)
    _fault(code, address, "function pointer")
    for prototype, case in cases.items():
        if prototype not in builder.dispatchers:
            builder.dispatchers[prototype] = _dispatcher(builder, fitting[prototype])
        code.body.append(case)
        calls.call(code, builder.dispatchers[prototype], results, arguments)
        code.emit("jump", immediates=[after])
    code.body.append(after)


def _dispatcher(builder: KernelBuilder, functions: list[Function]) -> Routine:
    """Jumps to whichever of `functions` was called. Call sites share it, so code does not grow as sites x functions."""
    code = Routine(builder, functions[0])
    code.callees += map(builder.routine, functions)
    entries = {builder.module.function_address(each.function): each.entry for each in code.callees}
    _jump_by(code, builder.called_address, U64, entries)
    code.emit("jump_indirect", builder.bad_address_handler)
    return code


def _fits(code: Routine, function: Function, results: Sequence[Operand], arguments: Sequence[Operand]) -> bool:
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        return False
    for operand, variable in zip((*results, *arguments), function.results + function.parameters, strict=True):
        symbol = code.find(operand.name) if isinstance(operand, Name) else None
        if isinstance(symbol, MemoryVariable) and symbol.variable.nbytes != variable.nbytes:
            return False
        if isinstance(symbol, Register) and (variable.extents or -(-symbol.type.bits // 8) != variable.element_bytes):
            return False
    return True
