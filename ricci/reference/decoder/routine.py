"""One function being decoded: its frame and scopes, and what rules use to name operands and emit operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ricci.ptx.syntax import (
    Address,
    Double,
    Function,
    Indexed,
    Instruction,
    Label,
    Malformed,
    Name,
    Operand,
    Pair,
    Scope,
    Single,
    Variable,
    Vector,
)
from ricci.reference.decoder import special_registers
from ricci.reference.decoder.forms import Form, Unsupported, rule_for
from ricci.reference.decoder.layout import NamedRegion, aligned
from ricci.reference.decoder.literals import bits_of
from ricci.reference.decoder.ops import JumpTarget, Op, Slot, Use
from ricci.reference.decoder.symbols import MemoryVariable, Register, Symbol, SymbolTable
from ricci.reference.decoder.types import B16, PRED, Space, Type

if TYPE_CHECKING:
    from ricci.reference.decoder.program import KernelBuilder

SINK = Name("_")
_GAP_IN_FRAME = 16  # between a kernel's local variables, to catch an overrun


class Routine:
    def __init__(self, builder: KernelBuilder, function: Function) -> None:
        self.builder = builder
        self.pool = builder.pool
        self.function = function
        self.symbols = SymbolTable(self.pool)
        self.body: list[Op | JumpTarget] = []
        self.entry, self.epilogue = JumpTarget(), JumpTarget()
        self.callees: list[Routine] = []
        self.variables: list[NamedRegion] = []
        self.frame_bytes, self.frame_alignment = 0, 16
        self.instruction = Instruction(function.name, (), None, function.line, None)
        self.uses: list[Use] = []  # noted only in a module with wgmma
        self._temporaries = 0
        self._read: list[Slot] = []
        self._written: list[Slot] = []
        self.symbols.open()

    # Statements

    def decode(self, scope: Scope) -> None:
        self.symbols.open()
        # Labels first, since a branch may go forward.
        for statement in sorted(scope.statements, key=lambda each: not isinstance(each, Label)):
            if not isinstance(statement, Label):
                break
            self._checked(statement, declare_label=True)
        for statement in scope.statements:
            if isinstance(statement, Scope):
                self.decode(statement)
            else:
                self._checked(statement)
        self.symbols.close()

    def _checked(self, statement: Instruction | Label | Variable, declare_label: bool = False) -> None:
        try:
            if isinstance(statement, Instruction):
                self._decode_instruction(statement)
            elif isinstance(statement, Variable):
                self.declare(statement)
            elif declare_label:
                self.symbols.declare(statement.name, JumpTarget() if statement.targets is None else statement)
            elif statement.targets is None:
                self.body.append(self.label(Name(statement.name)))
        except Malformed as error:
            raise self.builder.unit.error(statement.line, error) from None
        except Unsupported as what:
            self.builder.unsupported.setdefault(str(what), statement.line)

    def declare(self, variable: Variable) -> None:
        if variable.space == "reg":
            self.symbols.declare_register(variable)
        elif variable.space in ("local", "param"):
            self.symbols.declare(variable.name, self.in_frame(variable))
        else:
            self.symbols.declare(variable.name, variable)
            self.builder.module.scoped[variable.name] = variable

    def in_frame(self, variable: Variable) -> MemoryVariable:
        if self.function.is_kernel and self.variables:
            self.frame_bytes += _GAP_IN_FRAME
        offset = self.reserve(variable.nbytes, variable.alignment)
        name = "the thread's local arrays" if variable.name.startswith("__local_depot") else variable.name
        self.variables.append(NamedRegion(name, Space.LOCAL, offset, variable.nbytes, offset))
        return MemoryVariable(variable, Space.LOCAL, self.pool.frame, offset)

    def reserve(self, nbytes: int, alignment: int) -> int:
        offset = aligned(self.frame_bytes, alignment)
        self.frame_bytes, self.frame_alignment = offset + nbytes, max(self.frame_alignment, alignment)
        return offset

    def _decode_instruction(self, instruction: Instruction) -> None:
        self.instruction, self._temporaries, self._read, self._written = instruction, 0, [], []
        form, start = Form(instruction), len(self.body)
        decode = rule_for(form)
        if instruction.unreadable:
            raise Malformed(instruction.unreadable)
        decode(self, form)
        if self.builder.module.has_wgmma and len(self.body) > start:
            self.uses.append(Use(self.body[start], self._read, self._written))
        if instruction.guard is None or len(self.body) == start:
            return
        guard = self.read(Name(instruction.guard.name), PRED)
        only = self.body[start]
        if len(self.body) == start + 1 and isinstance(only, Op):
            only.guard, only.guard_negated = guard, instruction.guard.negated
        else:
            # Jump over the operations. Guarding each one would go wrong if an earlier one wrote the predicate.
            after = JumpTarget()
            self.body.insert(start, Op("jump", (), (after,), instruction, guard, not instruction.guard.negated))
            self.body.append(after)

    # Operations

    def emit(
        self, name: str, *slots: Slot, immediates: Sequence[int | JumpTarget] = (), guard: Slot | None = None
    ) -> Op:
        op = Op(name, slots, immediates, self.instruction, guard)
        self.body.append(op)
        return op

    def temporary(self) -> Slot:
        self._temporaries += 1
        return self.pool.temporary(self._temporaries - 1)

    def compute(self, name: str, *sources: Slot, immediates: Sequence[int] = ()) -> Slot:
        """Emits an operation whose result is a temporary."""
        result = self.temporary()
        self.emit(name, result, *sources, immediates=immediates)
        return result

    def apply(
        self, name: str, operands: Sequence[Operand], types: Sequence[Type], immediates: Sequence[int] = ()
    ) -> None:
        """Emits one operation from an instruction's operands: the result, then the sources."""
        sources = map(self.read, operands[1:], types[1:])
        self.emit(name, self.write(operands[0], types[0]), *sources, immediates=immediates)

    def constant(self, value: int) -> Slot:
        return self.pool.constant(value % 2**64)

    def plus(self, base: Slot, offset: int) -> Slot:
        return self.compute("add", base, self.constant(offset)) if offset else base

    # Operands

    def read(self, operand: Operand, type: Type, wide: bool = False) -> Slot:
        """A source. With `wide`, its register may be larger than `type`."""
        if isinstance(operand, int | Single | Double):
            return self.constant(bits_of(operand, type))
        if isinstance(operand, Vector) and len(operand.items) == 1:
            return self.read(operand.items[0], type, wide)
        slot = self.register(operand, type, wide).slots[0]
        self._read.append(slot)
        assert isinstance(operand, Name)
        if operand.negated:
            if type is not PRED:
                raise Malformed(f"! negates only predicates, and {operand.name} is not one.")
            return self.compute("not", slot)
        return self.plus(slot, operand.offset)

    def read_any(self, operand: Operand, type: Type, wide: bool = False) -> Slot:
        """A source that may also be a special register or an address."""
        if not isinstance(operand, Name):
            return self.read(operand, type, wide)
        symbol = self.find(operand.name)
        if isinstance(symbol, MemoryVariable):
            return self.plus(symbol.base, symbol.offset + _displacement(operand, symbol))
        if symbol is None and (function := self.builder.unit.functions.get(operand.name)):
            return self.constant(self.builder.module.function_address(function))
        special = special_registers.read(self, operand.name) if symbol is None else None
        return self.read(operand, type, wide) if special is None else special

    def write(self, operand: Operand, type: Type, wide: bool = False) -> Slot:
        if isinstance(operand, Vector) and len(operand.items) == 1:
            operand = operand.items[0]
        if isinstance(operand, Name) and operand != Name(operand.name):
            raise Malformed("a result is a plain register.")
        self._written.append(self.pool.sink if operand == SINK else self.register(operand, type, wide).slots[0])
        return self._written[-1]

    def write_both(self, operand: Operand, first: Type, second: Type) -> tuple[Slot, Slot]:
        """The results of `a|b`, of which the second is optional."""
        if isinstance(operand, Pair):
            return self.write(operand.first, first), self.write(operand.second, second)
        return self.write(operand, first), self.pool.sink

    def elements(self, operand: Operand, count: int, type: Type, written: bool) -> list[Slot]:
        """The slots of `count` values, with two for each of 128 bits."""
        vector = self.find(operand.name) if isinstance(operand, Name) and count > 1 else None
        if type.bits == 128 and count > 1:
            raise Malformed("there are no vectors of .b128.")
        if isinstance(vector, Register) and vector.width == count:
            if not type.bits <= vector.type.bits <= 64:
                raise Malformed(f"{self.instruction.name} needs .{type.name}, but its vector has .{vector.type.name}.")
            return list(vector.slots)
        items = operand.items if isinstance(operand, Vector) else (operand,)
        if len(items) != count:
            raise Malformed(f"{self.instruction.name} takes {count} in braces here, not {len(items)}.")
        if type.bits == 128:
            return [slot for item in items for slot in self._halves(item, type, written)]
        # A vector may mix integer and float registers.
        loose = type if count == 1 or type.kind == "p" else type._replace(kind="b")
        access = self.write if written else self.read_any
        return [access(item, loose if isinstance(item, Name) else type, True) for item in items]

    def _halves(self, operand: Operand, type: Type, written: bool) -> Sequence[Slot]:
        if written and operand == SINK:
            return self.pool.sink, self.pool.sink
        if isinstance(operand, int) and not written:
            return self.constant(operand), self.constant(operand >> 64)
        return self.register(operand, type).slots

    def register(self, operand: Operand, type: Type, wide: bool = False) -> Register:
        if not isinstance(operand, Name):
            raise Malformed(f"{self.instruction.name} needs a .{type.name} register where it has something else.")
        found = self.find(operand.name)
        if not isinstance(found, Register) or found.width > 1:
            known = found or operand.name in self.builder.unit.functions or special_registers.exists(operand.name)
            problem = "is not a plain register. Move it into one." if known else "is not declared. Add a .reg for it."
            raise Malformed(f"{operand.name[:200]} {problem}")
        declared = found.type
        fits = declared.bits == type.bits or (wide and 128 > declared.bits > type.bits > 1)
        clashes = {declared.kind, type.kind} in ({"f", "u"}, {"f", "s"}) and not (declared.is_pair or type.is_pair)
        if not fits or clashes:
            raise Malformed(f"{self.instruction.name} needs .{type.name}, but {operand.name} is .{declared.name}.")
        return found

    def label(self, operand: Operand) -> JumpTarget:
        found = self.find(operand.name) if isinstance(operand, Name) else None
        if not isinstance(found, JumpTarget):
            raise Malformed(f"{operand.name[:200] if isinstance(operand, Name) else 'the target'} is not a label here.")
        return found

    def address(self, operand: Operand, space: Space) -> tuple[Slot, list[int]]:
        """The base, and the first immediates of a memory operation: its space, offset and address mask."""
        if isinstance(operand, Indexed) and isinstance(array := self.find(operand.name), MemoryVariable):
            index = self.read(operand.position, self.register(operand.position, B16, True).type._replace(kind="b"))
            base = self.compute(
                "mad.wide", index, self.constant(array.variable.element_bytes), array.base, immediates=(32, 1)
            )
            return base, [array.space, array.offset, -1 if array.space == Space.GLOBAL else 0xFFFFFFFF]
        if isinstance(operand, Name) and isinstance(self.find(operand.name), MemoryVariable):
            operand = Address(operand._replace(offset=0), operand.offset)
        if not isinstance(operand, Address) or operand.coordinates:
            raise Malformed(f"{self.instruction.name} needs an address in square brackets.")
        base, offset = self.constant(0), operand.offset
        symbol = self.find(operand.base.name) if operand.base else None
        if operand.base and isinstance(symbol, MemoryVariable):
            wanted = Space.SHARED if space == Space.CLUSTER else space
            if wanted not in (Space.GENERIC, symbol.space) and wanted.name.lower() != symbol.variable.space:
                raise Malformed(f"{operand.base.name} is in .{symbol.variable.space} memory. Use that space.")
            space, base = space if space == Space.CLUSTER else symbol.space, symbol.base
            offset += symbol.offset + _displacement(operand.base, symbol)
        elif operand.base:
            bits = 64 if space <= Space.GLOBAL or not isinstance(symbol, Register) else max(symbol.type.bits, 16)
            base = self.read(operand.base, Type(f"u{min(bits, 64)}", min(bits, 64), "u"))
            base = self.compute("and", base, self.constant(0xFFFF)) if bits == 16 else base
        return base, [space, offset, -1 if space <= Space.GLOBAL else 0xFFFFFFFF]

    def find(self, name: str) -> Symbol | None:
        symbol = self.symbols.find(name) or self.builder.unit.variables.get(name)
        return self.builder.place(symbol) if isinstance(symbol, Variable) else symbol


def _displacement(name: Name, placed: MemoryVariable) -> int:
    return name.offset + name.element * placed.variable.element_bytes * placed.variable.width
