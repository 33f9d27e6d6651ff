"""A module's `.global` and `.const` variables, and the addresses of its functions."""

from __future__ import annotations

from collections.abc import Iterator

from ricci.ptx.bodies import Unit
from ricci.ptx.parser import OPAQUE_HANDLES
from ricci.ptx.syntax import Double, Function, Instruction, Malformed, Name, Operand, Scope, Single, Variable, Vector
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import Extent, next_address, table_of
from ricci.reference.decoder.literals import bits_of
from ricci.reference.decoder.types import TYPES, Space
from ricci.reference.driver import memory

_FIRST_FUNCTION = 7 << 56  # in no space, so that reading a function faults
PROTOTYPE_SHIFT = 32  # Functions whose addresses agree from this bit up are called alike.
_CONSTANT_BYTES = 64 << 10


class Statics:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.has_wgmma = "wgmma" in unit.text
        self.placed: dict[Variable, Extent] = {}
        self.scoped: dict[str, Variable] = {}  # the latest declared inside a function, by name
        self.constants: list[Extent] = []
        self.blocks: dict[Variable, memory.Block] = {}
        self._constant_bytes = 0
        self._ready: set[Variable] = set()  # initialized, as are all that they point to
        self._function_numbers = {function: number for number, function in enumerate(unit.functions.values())}
        self._prototypes: dict[object, int] = {}
        self._pointed_to: dict[int, list[Function]] | None = None
        self._constant_table = 0, b""

    def place_all(self) -> None:
        variables = [
            variable
            for variable in self.unit.variables.values()
            if variable.space in ("global", "const") and not variable.external and variable.type in TYPES
        ]
        for step in (self._place, self.extent):
            for variable in variables:
                try:
                    step(variable)
                except (Malformed, Unsupported) as error:
                    raise self.unit.error(variable.line, error) from None

    def extent(self, variable: Variable) -> Extent:
        """One that is declared inside a function is made here. What Ctrl-C leaves undone, the next call does."""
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

    def pointed_to(self) -> dict[int, list[Function]]:
        """The functions whose address is taken, which an indirect call may reach, by prototype."""
        if self._pointed_to is None:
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
            self._pointed_to = found
        return self._pointed_to

    def _place(self, variable: Variable) -> Extent:
        if variable in self.placed:
            return self.placed[variable]
        if variable.type in OPAQUE_HANDLES or variable.space == "tex":
            raise Unsupported(f"the texture or surface {variable.name}")
        if variable.external:
            raise Malformed(f"{variable.name} is declared .extern, but nothing defines it. Link its module in.")
        is_constant, nbytes = variable.space == "const", variable.nbytes
        if is_constant and self._constant_bytes + nbytes > _CONSTANT_BYTES:
            raise Malformed(f"{variable.name} takes the module past 64 KiB of .const memory. Use .global.")
        block = memory.Block(min(nbytes, 2**62), variable.alignment)
        if not block.address:
            raise Malformed(f"{variable.name} needs {nbytes:,} bytes, more than is free. Make it smaller.")
        start = next_address(self.constants, variable.alignment) if is_constant else block.address
        extent = Extent(variable.name, Space[variable.space.upper()], start, nbytes, block.address)
        if variable not in self.placed:  # by a signal handler, meanwhile
            self.blocks[variable], self.placed[variable] = block, extent
            if is_constant:
                self._constant_bytes += nbytes
                self.constants.append(extent)
        return self.placed[variable]

    def _initialize(self, variable: Variable, targets: list[Variable]) -> None:
        """Adds the variables that it points to to `targets`."""
        if variable.initializer is None:
            return
        # Like NVIDIA's compiler, and unlike C, this does not pad a short row.
        size, values = variable.element_bytes, list(_leaves(variable.initializer))
        if len(values) * size > variable.nbytes:
            raise Malformed(f"the initializer of {variable.name} is longer than the variable. Enlarge it.")
        words = (self._bits(value, variable, targets) % (1 << 8 * size) for value in values)
        self.blocks[variable].initialize(b"".join(word.to_bytes(size, "little") for word in words))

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
            extent = self._place(target)
            address = extent.start + value.element * target.element_bytes + extent.space.window * value.generic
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
