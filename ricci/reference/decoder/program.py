"""Builds the program of one kernel."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

import ricci.reference.instructions  # noqa: F401  (registers the rules)
from ricci.ptx.syntax import Function, Instruction, Malformed, Variable
from ricci.reference import hardware
from ricci.reference.decoder import accumulators, calls, flow_order, special_registers
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import FIRST_PARAMETER, GAP, RESERVED_SHARED, NamedRegion, aligned, next_address
from ricci.reference.decoder.module import LoadedModule
from ricci.reference.decoder.ops import JumpTarget, Op, Slot, SlotPool
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.symbols import MemoryVariable
from ricci.reference.decoder.types import Space
from ricci.reference.engine import _engine

_DYNAMIC_SHARED = "dynamic shared memory"
_DYNAMIC_ALIGNMENT = 1024
# Frames here also hold saved registers, so this allows more calls than a GPU's default stack does.
RECURSION_DEPTH = 256
MAX_STACK_BYTES = 8 * hardware.LOCAL_BYTES


@dataclass
class Program:
    kernel: Function
    unsupported: dict[str, int]  # each feature that the engine lacks, with the first line that uses it
    ops: list[Op]
    code: _engine.Code
    entry: int
    constants: array[int]
    launch_constants: dict[object, Slot]
    parameters: list[NamedRegion]
    shared: list[NamedRegion]
    dynamic_shared_start: int
    static_shared_bytes: int
    local: list[NamedRegion]  # the kernel's variables, and then the frames of its calls
    frame: Slot
    frame_bytes: int  # of the kernel's own frame
    stack_bytes: int  # of all frames, on the deepest chain of calls
    is_recursive: bool
    copies_asynchronously: bool
    source_bytes: int  # of the kernel and all that it may call


class KernelBuilder:
    def __init__(self, module: LoadedModule, kernel: Function) -> None:
        self.module = module
        self.unit = module.unit
        self.kernel = kernel
        self.pool = SlotPool()
        self.unsupported: dict[str, int] = {}
        self.dispatchers: dict[int, Routine] = {}  # the routine that serves the indirect calls of each prototype
        self.called_address, self.bad_address_handler = self.pool.registers(2)  # a dispatcher's two arguments
        self._routines: dict[Function, Routine] = {}
        self._undecoded: list[Routine] = []
        self._placed: dict[Variable, MemoryVariable] = {}
        self._parameters: list[NamedRegion] = []
        self._shared: list[NamedRegion] = []
        self._static_shared_bytes = 0
        self._prologue: list[Op] = []

    def routine(self, function: Function) -> Routine:
        if function not in self._routines:
            self._routines[function] = Routine(self, function)
            self._undecoded.append(self._routines[function])
        return self._routines[function]

    def place(self, variable: Variable) -> MemoryVariable:
        """The address of a variable outside any frame. A shared variable takes space only once the kernel uses it."""
        if variable not in self._placed:
            if variable.space == "shared" and variable.external:
                space, base = Space.SHARED, self.pool.deferred(_DYNAMIC_SHARED)
            else:
                region = self._region(variable)
                space, base = region.space, self.pool.constant(region.start)
            if space == Space.SHARED:
                base = self._in_own_block(base)
            self._placed[variable] = MemoryVariable(variable, space, base, 0)
        return self._placed[variable]

    def _in_own_block(self, offset: Slot) -> Slot:
        """A shared address includes its block's rank, so the prologue computes it into a register."""
        (address,) = self.pool.registers(1)
        origin = Instruction(self.kernel.name, (), None, self.kernel.line, None)
        self._prologue.append(Op("in_own_block", (address, offset), (), origin))
        return address

    def _region(self, variable: Variable) -> NamedRegion:
        if variable.space in ("global", "const", "tex"):
            return self.module.region(variable)
        if variable.space != "shared":
            raise Unsupported(f"the .{variable.space} variable {variable.name} outside a function")
        self._static_shared_bytes = aligned(self._static_shared_bytes, variable.alignment) + variable.nbytes
        if self._static_shared_bytes > hardware.SHARED_PER_BLOCK:
            raise Malformed(
                f"with {variable.name}, {self.kernel.name} has {self._static_shared_bytes:,} bytes of static shared "
                f"memory, but the limit is {hardware.SHARED_PER_BLOCK:,}. Use dynamic shared memory."
            )
        start = next_address(self._shared, variable.alignment)
        self._shared.append(NamedRegion(variable.name, Space.SHARED, start, variable.nbytes, start))
        return self._shared[-1]

    def build(self) -> Program:
        main = self.routine(self.kernel)
        if self.unit.address_size != 64:
            self.unsupported[".address_size 32"] = self.kernel.line
        try:
            return self._link(main)
        except Malformed as error:
            raise self.unit.error(
                self.kernel.line, f"in the interface of {self.kernel.name} or a callee, {error}"
            ) from None

    def _link(self, main: Routine) -> Program:
        while self._undecoded:
            self._decode(self._undecoded.pop())
        main.body[:0] = self._prologue
        graph = {routine: routine.callees for routine in (*self._routines.values(), *self.dispatchers.values())}
        # Callees come first, so that lanes inside a call run before those that wait after it.
        groups = flow_order.strongly_connected_components([main], graph, graph)
        reentrant = {each for group in groups for each in group if len(group) > 1 or each in each.callees}
        for routine in self._routines.values():
            if routine is not main:
                calls.finish(routine, routine in reentrant)
        main.body.append(main.epilogue)
        main.emit("exit")
        if main.callees:
            main.frame_bytes += GAP
        stack_bytes = self._size_frames(groups, reentrant)
        calls_start = main.frame_bytes
        stack = NamedRegion("the stack", Space.LOCAL, calls_start, stack_bytes - calls_start, calls_start)
        if special_registers.RESERVED_OFFSET in self.pool.named:
            self._shared.insert(0, RESERVED_SHARED)
        self.pool.resolve(special_registers.RESERVED_OFFSET, RESERVED_SHARED.start)
        dynamic_start = next_address(self._shared, _DYNAMIC_ALIGNMENT)
        self.pool.resolve(_DYNAMIC_SHARED, dynamic_start)
        ops = _numbered([each for group in groups for each in group])
        return Program(
            self.kernel,
            self.unsupported,
            ops,
            _engine.Code(_encoded(ops), self.pool.register_count, len(self.pool.constants)),
            main.entry.index,
            array("Q", [each.index if isinstance(each, JumpTarget) else each for each in self.pool.constants]),
            self.pool.named,
            self._parameters,
            self._shared,
            dynamic_start,
            self._static_shared_bytes,
            [*main.variables, stack] if main.callees else main.variables,
            self.pool.frame,
            main.frame_bytes,
            stack_bytes,
            bool(reentrant),
            any(op.origin.name.startswith("cp.") for op in ops),
            sum(each.body[1] - each.body[0] for each in self._routines if each.body),
        )

    def _decode(self, routine: Routine) -> None:
        if routine.function is self.kernel:
            routine.emit("move", self.pool.frame, self.pool.constant(0))
            total = 0
            for variable in self.kernel.parameters:
                total = aligned(total, variable.alignment) + variable.nbytes
                start = next_address(self._parameters, max(variable.alignment, 16), FIRST_PARAMETER)
                self._parameters.append(NamedRegion(variable.name, Space.PARAM, start, variable.nbytes))
                routine.symbols.declare(
                    variable.name, MemoryVariable(variable, Space.PARAM, self.pool.constant(start), 0)
                )
            if total > hardware.PARAMETER_BYTES:
                raise Malformed(f"the parameters pass {hardware.PARAMETER_BYTES:,} bytes. Pass the rest in memory.")
        else:
            calls.begin(routine)
        routine.decode(self.unit.body(routine.function))
        accumulators.insert_wait_checks(routine)

    def _size_frames(self, groups: list[list[Routine]], reentrant: set[Routine]) -> int:
        """Fixes the size of each frame, and returns that of the whole stack."""
        alignment = max(routine.frame_alignment for group in groups for routine in group)
        depth: dict[Routine, int] = {}
        for group in groups:
            sizes = [aligned(routine.frame_bytes, alignment) for routine in group]
            below = max((depth.get(callee, 0) for routine in group for callee in routine.callees), default=0)
            for routine, size in zip(group, sizes, strict=True):
                if size > hardware.LOCAL_BYTES:
                    raise Malformed(
                        f"a frame passes {hardware.LOCAL_BYTES:,} bytes of local memory. Use global memory."
                    )
                self.pool.resolve(routine, size)
                own = max(sizes) * RECURSION_DEPTH if routine in reentrant else size if below else routine.frame_bytes
                depth[routine] = below + own
        return min(depth[groups[-1][0]], MAX_STACK_BYTES)


def _numbered(routines: list[Routine]) -> list[Op]:
    ops: list[Op] = []
    for routine in routines:
        for item in flow_order.in_flow_order([routine.entry, *routine.body]):
            if isinstance(item, JumpTarget):
                item.index = len(ops)
                continue
            ops.append(item)
            if item.returns_to:
                item.returns_to.index = len(ops)
    return ops


def _encoded(ops: list[Op]) -> array[int]:
    words = array("q")
    for op in ops:
        guarded = 0 if op.guard is None else 1 + op.guard_negated
        immediates = [
            each.index if isinstance(each, JumpTarget) else (each + 2**63) % 2**64 - 2**63 for each in op.immediates
        ]
        words.extend((_engine.OPERATIONS[op.name], guarded, op.guard or 0, len(op.slots), len(immediates)))
        words.extend(op.slots)
        words.extend(immediates)
    return words
