"""Branches, calls and the ways a thread ends."""

from __future__ import annotations

from collections.abc import Sequence

from ricci.ptx.syntax import Function, Group, Label, Malformed, Name, Operand
from ricci.reference.decoder import calls
from ricci.reference.decoder.forms import Form, Unsupported, rule
from ricci.reference.decoder.names import Placed, Register
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.steps import Mark, Slot
from ricci.reference.decoder.types import U32, U64, Type
from ricci.reference.instructions.comparisons import ORDERINGS


@rule("bra")
def branch(code: Routine, form: Form) -> None:
    form.take("uni")
    code.emit("jump", facts=[code.label(form.operands(1)[0])])


@rule("brx")
def branch_by_index(code: Routine, form: Form) -> None:
    form.need("idx")
    form.take("uni")
    index, table = form.operands(2)
    listed = code.find(table.name) if isinstance(table, Name) else None
    if not isinstance(listed, Label) or not listed.targets:
        raise Malformed("brx.idx needs the label of a .branchtargets list.")
    cases = {number: code.label(Name(target)) for number, target in enumerate(listed.targets)}
    _dispatch(code, code.read(index, U32), U32, cases, "branch index")


def _dispatch(code: Routine, value: Slot, type: Type, cases: dict[int, Mark], complaint: str) -> None:
    matches = code.temporary()
    for key, target in cases.items():
        code.emit("compare", matches, value, code.constant(key), facts=(*type.integer, ORDERINGS["eq"]))
        code.emit("jump", facts=[target], guard=matches)
    code.emit("stop", value).request = complaint
    code.emit("exit")


@rule("ret exit")
def leave(code: Routine, form: Form) -> None:
    form.take("uni")
    form.operands(0)
    if form.opcode == "exit" or code.function.is_kernel:
        code.emit("exit")
    else:
        code.emit("jump", facts=[code.ending])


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
    elif calls.HOST_FUNCTIONS.get(function.name) == calls.sizes(function):
        calls.call_host(code, function, results, arguments)
    else:
        raise Unsupported(f"the external function {function.name}")


def _take_group(operands: list[Operand]) -> Sequence[Operand]:
    first = operands[0] if operands else None
    if not isinstance(first, Group):
        return ()
    del operands[0]
    return first.items


def _call_indirectly(code: Routine, address: Slot, results: Sequence[Operand], arguments: Sequence[Operand]) -> None:
    """Tries each function that fits the call, among those whose address is taken."""
    statics, after = code.builder.statics, Mark()
    candidates = {function: Mark() for function in statics.pointed_to() if _fits(code, function, results, arguments)}
    cases = {statics.function_address(function): mark for function, mark in candidates.items()}
    _dispatch(code, address, U64, cases, "function pointer")
    for function, mark in candidates.items():
        code.body.append(mark)
        calls.call(code, code.builder.routine(function), results, arguments)
        code.emit("jump", facts=[after])
    code.body.append(after)


def _fits(code: Routine, function: Function, results: Sequence[Operand], arguments: Sequence[Operand]) -> bool:
    if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
        return False
    for operand, variable in zip((*results, *arguments), function.results + function.parameters, strict=True):
        meaning = code.find(operand.name) if isinstance(operand, Name) else None
        if isinstance(meaning, Placed) and meaning.variable.nbytes != variable.nbytes:
            return False
        if isinstance(meaning, Register) and (variable.extents or -(-meaning.type.bits // 8) != variable.element_bytes):
            return False
    return True
