"""Walks the statements of a function, and applies each instruction's rule and predicate."""

from __future__ import annotations

from ricci.ptx import isa
from ricci.ptx.builder import requirements
from ricci.ptx.syntax import Instruction, Label, Malformed, Name, Scope, Variable
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.ops import JumpTarget, Op, Use
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule_for
from ricci.reference.decoder.types import PRED


def decode_scope(code: Routine, scope: Scope) -> None:
    code.symbols.open()
    # Declare the labels first, because a branch may go forward.
    for statement in scope.statements:
        if isinstance(statement, Label):
            _decode_statement(code, statement, declare_label=True)
    for statement in scope.statements:
        if isinstance(statement, Scope):
            decode_scope(code, statement)
        else:
            _decode_statement(code, statement)
    code.symbols.close()


def _decode_statement(code: Routine, statement: Instruction | Label | Variable, declare_label: bool = False) -> None:
    try:
        if isinstance(statement, Instruction):
            _decode_instruction(code, statement)
        elif isinstance(statement, Variable):
            code.declare(statement)
        elif declare_label:
            code.symbols.declare(statement.name, JumpTarget() if statement.targets is None else statement)
        elif statement.targets is None:
            code.body.append(code.label(Name(statement.name)))
    except Malformed as error:
        raise code.builder.unit.error(statement.line, error) from None
    except Unsupported as what:
        code.builder.unsupported.setdefault(str(what), statement.line)


def _require_declared(opcode: str, version: isa.Version, target: str) -> None:
    needed = requirements.requirement(opcode)
    if needed.target != requirements.OLDEST_TARGET and not requirements.supports(target, needed.target):
        newer = "" if needed.target.endswith("a") else " or newer"
        raise Malformed(f"{opcode} needs {needed.target}{newer}, but this code is for {target}. Do without it there.")
    if needed.version > version:
        raise Malformed(f"{opcode} needs PTX ISA {isa.dotted(needed.version)}. Raise the .version.")


def _decode_instruction(code: Routine, instruction: Instruction) -> None:
    code.begin(instruction)
    form, start = Form(instruction), len(code.body)
    decode = rule_for(form)
    if instruction.unreadable:
        raise Malformed(instruction.unreadable)
    decode(code, form)
    if declared := code.builder.module.declared:
        _require_declared(instruction.name, *declared)
    if code.builder.module.has_wgmma and len(code.body) > start:
        code.uses.append(Use(code.body[start], code.slots_read, code.slots_written))
    if instruction.guard is None or len(code.body) == start:
        return
    guard = code.read(Name(instruction.guard.name), PRED)
    only = code.body[start]
    if len(code.body) == start + 1 and isinstance(only, Op):
        only.guard, only.guard_negated = guard, instruction.guard.negated
    else:
        # Jump over the operations. Guarding each one would go wrong if an earlier one wrote the predicate.
        after = JumpTarget()
        code.body.insert(start, Op("jump", (), (after,), instruction, guard, not instruction.guard.negated))
        code.body.append(after)
