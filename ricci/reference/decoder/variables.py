"""Gives addresses to a kernel's parameters, and to the shared and module variables that it uses."""

from __future__ import annotations

from ricci.ptx.syntax import Function, Instruction, Malformed, Variable
from ricci.reference import hardware
from ricci.reference.decoder import special_registers
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import FIRST_PARAMETER, RESERVED_SHARED, NamedRegion, aligned, next_address
from ricci.reference.decoder.module import LoadedModule
from ricci.reference.decoder.ops import Op, Slot, SlotPool
from ricci.reference.decoder.symbols import MemoryVariable
from ricci.reference.engine.enums import Space

_DYNAMIC_SHARED = "dynamic shared memory"
_DYNAMIC_ALIGNMENT = 1024


class KernelVariables:
    def __init__(self, module: LoadedModule, kernel: Function, pool: SlotPool) -> None:
        self.module = module
        self.kernel = kernel
        self.pool = pool
        self.parameters: list[NamedRegion] = []
        self.shared: list[NamedRegion] = []
        self.in_global: list[NamedRegion] = []
        self.static_shared_bytes = 0
        self.prologue: list[Op] = []  # must run before the kernel's first instruction
        self._parameter_bytes = 0
        self._placed: dict[Variable, MemoryVariable] = {}

    def place_parameter(self, variable: Variable) -> MemoryVariable:
        self._parameter_bytes = aligned(self._parameter_bytes, variable.alignment) + variable.nbytes
        if self._parameter_bytes > hardware.PARAMETER_BYTES:
            raise Malformed(f"the parameters pass {hardware.PARAMETER_BYTES:,} bytes. Pass the rest in memory.")
        start = next_address(self.parameters, max(variable.alignment, 16), FIRST_PARAMETER)
        self.parameters.append(NamedRegion(variable.name, Space.PARAM, start, variable.nbytes))
        return MemoryVariable(variable, Space.PARAM, self.pool.constant(start), 0)

    def place(self, variable: Variable) -> MemoryVariable:
        """The address of a variable outside any frame. A shared variable takes space only once the kernel uses it."""
        if variable not in self._placed:
            if variable.space == "shared" and variable.external:
                space, base = Space.SHARED, self.pool.deferred(_DYNAMIC_SHARED)
            else:
                region = self._region(variable)
                space, base = region.space, self.pool.constant(region.start)
                self.in_global += [region] if space == Space.GLOBAL else []
            if space == Space.SHARED:
                base = self._in_own_block(base)
            self._placed[variable] = MemoryVariable(variable, space, base, 0)
        return self._placed[variable]

    def _in_own_block(self, offset: Slot) -> Slot:
        """A shared address includes its block's rank, so the prologue computes it into a register."""
        (address,) = self.pool.registers(1)
        origin = Instruction(self.kernel.name, (), None, self.kernel.line, None)
        self.prologue.append(Op("in_own_block", (address, offset), (), origin))
        return address

    def _region(self, variable: Variable) -> NamedRegion:
        if variable.space in ("global", "const", "tex"):
            return self.module.region(variable)
        if variable.space != "shared":
            raise Unsupported(f"the .{variable.space} variable {variable.name} outside a function")
        self.static_shared_bytes = aligned(self.static_shared_bytes, variable.alignment) + variable.nbytes
        if self.static_shared_bytes > hardware.SHARED_PER_BLOCK:
            raise Malformed(
                f"with {variable.name}, {self.kernel.name} has {self.static_shared_bytes:,} bytes of static shared "
                f"memory, but the limit is {hardware.SHARED_PER_BLOCK:,}. Use dynamic shared memory."
            )
        start = next_address(self.shared, variable.alignment)
        self.shared.append(NamedRegion(variable.name, Space.SHARED, start, variable.nbytes, start))
        return self.shared[-1]

    def finish_shared(self) -> int:
        """Places reserved and dynamic shared memory, once all static variables are known. Returns the dynamic start."""
        if special_registers.RESERVED_OFFSET in self.pool.named:
            self.shared.insert(0, RESERVED_SHARED)
        self.pool.resolve(special_registers.RESERVED_OFFSET, RESERVED_SHARED.start)
        dynamic_start = next_address(self.shared, _DYNAMIC_ALIGNMENT)
        self.pool.resolve(_DYNAMIC_SHARED, dynamic_start)
        return dynamic_start
