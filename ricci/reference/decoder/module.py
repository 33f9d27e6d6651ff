"""A module's `.global` and `.const` variables, and the addresses of its functions."""

from __future__ import annotations

from collections.abc import Iterator

from ricci.ptx import isa
from ricci.ptx.bodies import Unit
from ricci.ptx.parser import OPAQUE_HANDLES
from ricci.ptx.syntax import Double, Function, Instruction, Malformed, Name, Operand, Scope, Single, Variable, Vector
from ricci.reference import hardware
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import NamedRegion, next_address, table_of
from ricci.reference.decoder.literals import bits_of
from ricci.reference.decoder.types import TYPES
from ricci.reference.engine import allocations
from ricci.reference.engine.enums import WINDOW_SHIFT, Space

_FIRST_FUNCTION = (
    len(Space) << WINDOW_SHIFT
)  # outside every state space, so that a load from a function's address faults
PROTOTYPE_SHIFT = 32  # the bits of a function's address from here up identify its prototype
_CONSTANT_BYTES = 64 << 10


class LoadedModule:
    def __init__(self, unit: Unit, model: hardware.Model, declared: tuple[isa.Version, str] | None) -> None:
        """With the `declared` ISA version and target, instructions that are newer than those are refused."""
        self.unit, self.model, self.declared = unit, model, declared
        self.has_wgmma = "wgmma" in unit.text
        self.placed: dict[Variable, NamedRegion] = {}
        self.scoped: dict[str, Variable] = {}  # declared inside functions; the latest of each name
        self.constants: list[NamedRegion] = []
        self.storage: dict[Variable, allocations.MemoryRange] = {}
        self._constant_bytes = 0
        self._ready: set[Variable] = set()  # initialized, together with every variable that they point to
        self._function_numbers = {function: number for number, function in enumerate(unit.functions.values())}
        self._prototypes: dict[object, int] = {}
        self._address_taken: dict[int, list[Function]] | None = None
        self._constant_table = 0, b""

    def place_all(self) -> None:
        variables = [
            variable
            for variable in self.unit.variables.values()
            if variable.space in ("global", "const") and not variable.external and variable.type in TYPES
        ]
        for stage in (self._place, self.region):
            for variable in variables:
                try:
                    stage(variable)
                except (Malformed, Unsupported) as error:
                    raise self.unit.error(variable.line, error) from None

    def region(self, variable: Variable) -> NamedRegion:
        """Allocates and initializes the variable on first use. If Ctrl-C interrupts that, the next call finishes it."""
        pending, done = [variable], set()
        while pending:
            if (each := pending.pop()) not in self._ready and each not in done:
                self._place(each)
                self._initialize(each, pending)
                done.add(each)
        self._ready |= done
        return self.placed[variable]

    def constant_table(self) -> bytes:
        if self._constant_table[0] != len(self.constants):
            self._constant_table = len(self.constants), table_of(self.constants)
        return self._constant_table[1]

    def function_address(self, function: Function) -> int:
        variables = function.results + function.parameters
        prototype = (
            len(function.results),
            *((each.type, each.width, each.extents, each.alignment) for each in variables),
        )
        number = self._prototypes.setdefault(prototype, self._function_numbers[function])
        return _FIRST_FUNCTION + (number << PROTOTYPE_SHIFT) + 16 * self._function_numbers[function]

    def address_taken(self) -> dict[int, list[Function]]:
        """The functions whose address is taken, which an indirect call may reach, by prototype."""
        if self._address_taken is None:
            defined = {name: function for name, function in self.unit.functions.items() if function.body}
            operands = [variable.initializer for variable in self.unit.variables.values()]
            for function in defined.values():
                operands += _moved(self.unit.body(function))
            names = (leaf.name for operand in operands for leaf in _leaves(operand) if isinstance(leaf, Name))
            taken = dict.fromkeys(defined[name] for name in names if name in defined)
            found: dict[int, list[Function]] = {}
            for function in taken:
                if not function.is_kernel:
                    found.setdefault(self.function_address(function) >> PROTOTYPE_SHIFT, []).append(function)
            self._address_taken = found
        return self._address_taken

    def _place(self, variable: Variable) -> NamedRegion:
        if variable in self.placed:
            return self.placed[variable]
        if variable.type in OPAQUE_HANDLES or variable.space == "tex":
            raise Unsupported(f"the texture or surface {variable.name}")
        if variable.external:
            raise Malformed(f"{variable.name} is declared .extern, but nothing defines it. Link its module in.")
        is_constant, nbytes = variable.space == "const", variable.nbytes
        if is_constant and self._constant_bytes + nbytes > _CONSTANT_BYTES:
            raise Malformed(f"{variable.name} takes the module past 64 KiB of .const memory. Use .global.")
        allocation = allocations.MemoryRange(min(nbytes, 2**62), variable.alignment)
        if not allocation.address:
            raise Malformed(f"{variable.name} needs {nbytes:,} bytes, more than is free. Make it smaller.")
        start = next_address(self.constants, variable.alignment) if is_constant else allocation.address
        region = NamedRegion(variable.name, Space[variable.space.upper()], start, nbytes, allocation.address)
        if variable not in self.placed:  # a signal handler may have placed it meanwhile
            self.storage[variable], self.placed[variable] = allocation, region
            if is_constant:
                self._constant_bytes += nbytes
                self.constants.append(region)
        return self.placed[variable]

    def _initialize(self, variable: Variable, targets: list[Variable]) -> None:
        """Writes the initializer, and appends each variable whose address it holds to `targets`."""
        if variable.initializer is None:
            return
        # Like NVIDIA's compiler, and unlike C, this does not pad a short row.
        size, values = variable.element_bytes, list(_leaves(variable.initializer))
        if len(values) * size > variable.nbytes:
            raise Malformed(f"the initializer of {variable.name} is longer than the variable. Enlarge it.")
        words = (self._bits(value, variable, targets) % (1 << 8 * size) for value in values)
        self.storage[variable].initialize(b"".join(word.to_bytes(size, "little") for word in words))

    def _bits(self, value: Operand | None, variable: Variable, targets: list[Variable]) -> int:
        if isinstance(value, int | Single | Double):
            return bits_of(value, TYPES[variable.type])
        if not isinstance(value, Name):
            raise Malformed("an initializer holds only constants and addresses.")
        if value.name in self.unit.functions:
            address = self.function_address(self.unit.functions[value.name])
        elif (target := self.unit.variables.get(value.name) or self.scoped.get(value.name)) and target.space in (
            "global",
            "const",
        ):
            targets.append(target)
            region = self._place(target)
            address = region.start + value.element * target.element_bytes
            if value.generic:
                address += region.space.window
        else:
            raise Malformed(f"{value.name} is no .global or .const variable, and no function. Declare it.")
        address += value.offset
        return (address & value.byte_mask) // (value.byte_mask & -value.byte_mask) if value.byte_mask else address


def _leaves(operand: Operand | None) -> Iterator[Operand | None]:
    if isinstance(operand, Vector):
        for item in operand.items:
            yield from _leaves(item)
    else:
        yield operand


def _moved(scope: Scope) -> Iterator[Operand | None]:
    for statement in scope.statements:
        if isinstance(statement, Scope):
            yield from _moved(statement)
        elif isinstance(statement, Variable):
            yield statement.initializer
        elif isinstance(statement, Instruction) and statement.name.startswith(("mov.", "cvta.")):
            yield from statement.operands
