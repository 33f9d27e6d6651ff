"""One function being decoded: its frame, its scopes, and the slots that its operands stand for."""

from __future__ import annotations

from collections.abc import Sequence

from ricci.ptx.syntax import (
    Address,
    Double,
    Function,
    Indexed,
    Instruction,
    Malformed,
    Name,
    Operand,
    Pair,
    Single,
    Variable,
    Vector,
)
from ricci.reference.decoder import special_registers
from ricci.reference.decoder.emitter import Emitter
from ricci.reference.decoder.layout import NamedRegion, aligned
from ricci.reference.decoder.literals import bits_of
from ricci.reference.decoder.module import LoadedModule
from ricci.reference.decoder.ops import JumpTarget, Op, Slot, SlotPool, Use
from ricci.reference.decoder.symbols import MemoryVariable, Register, Symbol, SymbolTable
from ricci.reference.decoder.types import B16, PRED, Type
from ricci.reference.decoder.variables import KernelVariables
from ricci.reference.engine.enums import Space

SINK = Name("_")
_GAP_IN_FRAME = 16  # between a kernel's local variables, to catch an overrun


class KernelBuilder:
    """What the routines of one kernel share."""

    def __init__(self, module: LoadedModule, kernel: Function) -> None:
        self.module = module
        self.unit = module.unit
        self.kernel = kernel
        self.pool = SlotPool()
        self.variables = KernelVariables(module, kernel, self.pool)
        self.unsupported: dict[str, int] = {}
        self.routines: dict[Function, Routine] = {}
        self.undecoded: list[Routine] = []
        self.dispatchers: dict[int, Routine] = {}  # the routine that serves the indirect calls of each prototype
        self.called_address, self.bad_address_handler = self.pool.registers(2)  # a dispatcher's two arguments
        self.stack_top: Slot | None = None  # for alloca

    def routine(self, function: Function) -> Routine:
        """The function's routine. A new one is queued for decoding."""
        if function not in self.routines:
            self.routines[function] = Routine(self, function)
            self.undecoded.append(self.routines[function])
        return self.routines[function]


class Routine(Emitter):
    """A kernel or a device function. Rules get it as `code`."""

    def __init__(self, builder: KernelBuilder, function: Function) -> None:
        super().__init__(builder.pool, Instruction(function.name, (), None, function.line, None))
        self.builder = builder
        self.function = function
        self.symbols = SymbolTable(self.pool)
        self.entry, self.epilogue = JumpTarget(), JumpTarget()
        self.on_entry: list[Op] = []  # of a device function
        self.on_return: list[Op] = []
        self.callees: list[Routine] = []
        self.variables: list[NamedRegion] = []
        self.frame_bytes, self.frame_alignment = 0, 16
        self.uses: list[Use] = []  # noted only in a module with wgmma
        self.slots_read: list[Slot] = []  # by the current instruction
        self.slots_written: list[Slot] = []
        self.symbols.open()

    def begin(self, instruction: Instruction) -> None:
        super().begin(instruction)
        self.slots_read, self.slots_written = [], []

    # Variables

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

    # Operands

    def apply(
        self, name: str, operands: Sequence[Operand], types: Sequence[Type], immediates: Sequence[int] = ()
    ) -> None:
        """Emits one operation from an instruction's operands: the result, then the sources."""
        sources = map(self.read, operands[1:], types[1:])
        self.emit(name, self.write(operands[0], types[0]), *sources, immediates=immediates)

    def read(self, operand: Operand, type: Type, wide: bool = False) -> Slot:
        """A source. With `wide`, its register may be larger than `type`."""
        if isinstance(operand, int | Single | Double):
            return self.constant(bits_of(operand, type))
        if isinstance(operand, Vector) and len(operand.items) == 1:
            return self.read(operand.items[0], type, wide)
        slot = self.register(operand, type, wide).slots[0]
        self.slots_read.append(slot)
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
        self.slots_written.append(self.pool.sink if operand == SINK else self.register(operand, type, wide).slots[0])
        return self.slots_written[-1]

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
        return self.builder.variables.place(symbol) if isinstance(symbol, Variable) else symbol


def _displacement(name: Name, placed: MemoryVariable) -> int:
    return name.offset + name.element * placed.variable.element_bytes * placed.variable.width
