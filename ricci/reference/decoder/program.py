"""Builds the program of one kernel."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

import ricci.reference.instructions  # noqa: F401  (registers the rules)
from ricci.ptx.syntax import Function, Instruction, Malformed, Variable
from ricci.reference import hardware
from ricci.reference.decoder import accumulators, calls, ordering, specials
from ricci.reference.decoder.forms import Unsupported
from ricci.reference.decoder.layout import FIRST_PARAMETER, GAP, RESERVED_SHARED, Extent, aligned, next_address
from ricci.reference.decoder.names import Placed
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.statics import Statics
from ricci.reference.decoder.steps import Mark, Pool, Slot, Step
from ricci.reference.decoder.types import Space
from ricci.reference.engine import _engine

_DYNAMIC_SHARED = "dynamic shared memory"
_DYNAMIC_ALIGNMENT = 1024
# Frames here also hold saved registers, so this allows more calls than a GPU's default stack does.
RECURSION_DEPTH = 256
MOST_STACK_BYTES = 8 * hardware.LOCAL_BYTES


@dataclass
class Program:
    kernel: Function
    unsupported: dict[str, int]  # each thing that keeps the kernel from running, with its first line
    steps: list[Step]
    code: _engine.Code
    entry: int
    constants: array[int]
    launch_constants: dict[object, Slot]
    parameters: list[Extent]
    shared: list[Extent]
    dynamic_shared_start: int
    static_shared_bytes: int
    local: list[Extent]  # the kernel's variables, and then the frames of its calls
    frame: Slot
    frame_bytes: int  # the kernel's own
    stack_bytes: int  # with the deepest calls
    is_recursive: bool
    copies_asynchronously: bool
    source_bytes: int  # of the kernel and all that it may call


class Builder:
    def __init__(self, statics: Statics, kernel: Function) -> None:
        self.statics = statics
        self.unit = statics.unit
        self.kernel = kernel
        self.pool = Pool()
        self.unsupported: dict[str, int] = {}
        self.dispatchers: dict[int, Routine] = {}  # of indirect calls, by prototype
        self.called_address, self.way_to_refusal = self.pool.registers(2)  # their arguments
        self._routines: dict[Function, Routine] = {}
        self._undecoded: list[Routine] = []
        self._placed: dict[Variable, Placed] = {}
        self._parameters: list[Extent] = []
        self._shared: list[Extent] = []
        self._static_shared_bytes = 0
        self._prologue: list[Step] = []

    def routine(self, function: Function) -> Routine:
        if function not in self._routines:
            self._routines[function] = Routine(self, function)
            self._undecoded.append(self._routines[function])
        return self._routines[function]

    def place(self, variable: Variable) -> Placed:
        """Where a variable that belongs to no frame is. Shared memory goes only to those that the kernel uses."""
        if variable not in self._placed:
            if variable.space == "shared" and variable.external:
                space, base = Space.SHARED, self.pool.deferred(_DYNAMIC_SHARED)
            else:
                extent = self._extent(variable)
                space, base = extent.space, self.pool.constant(extent.start)
            if space == Space.SHARED:
                base = self._in_own_block(base)
            self._placed[variable] = Placed(variable, space, base, 0)
        return self._placed[variable]

    def _in_own_block(self, offset: Slot) -> Slot:
        """A shared address names its block, so each thread works it out once, as the kernel starts."""
        (address,) = self.pool.registers(1)
        origin = Instruction(self.kernel.name, (), None, self.kernel.line, None)
        self._prologue.append(Step("in_own_block", (address, offset), (), origin))
        return address

    def _extent(self, variable: Variable) -> Extent:
        if variable.space in ("global", "const", "tex"):
            return self.statics.extent(variable)
        if variable.space != "shared":
            raise Unsupported(f"the .{variable.space} variable {variable.name} outside a function")
        self._static_shared_bytes = aligned(self._static_shared_bytes, variable.alignment) + variable.nbytes
        if self._static_shared_bytes > hardware.SHARED_PER_BLOCK:
            raise Malformed(
                f"with {variable.name}, {self.kernel.name} has {self._static_shared_bytes:,} bytes of static shared "
                f"memory, but the limit is {hardware.SHARED_PER_BLOCK:,}. Use dynamic shared memory."
            )
        start = next_address(self._shared, variable.alignment)
        self._shared.append(Extent(variable.name, Space.SHARED, start, variable.nbytes, start))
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
        groups = ordering.cycles([main], graph, graph)
        reentrant = {each for group in groups for each in group if len(group) > 1 or each in each.callees}
        for routine in self._routines.values():
            if routine is not main:
                calls.finish(routine, routine in reentrant)
        main.body.append(main.ending)
        main.emit("exit")
        if main.callees:
            main.frame_bytes += GAP
        stack_bytes = self._size_frames(groups, reentrant)
        calls_start = main.frame_bytes
        stack = Extent("the stack", Space.LOCAL, calls_start, stack_bytes - calls_start, calls_start)
        if specials.RESERVED_OFFSET in self.pool.named:
            self._shared.insert(0, RESERVED_SHARED)
        self.pool.settle(specials.RESERVED_OFFSET, RESERVED_SHARED.start)
        dynamic_start = next_address(self._shared, _DYNAMIC_ALIGNMENT)
        self.pool.settle(_DYNAMIC_SHARED, dynamic_start)
        steps = _numbered([each for group in groups for each in group])
        return Program(
            self.kernel,
            self.unsupported,
            steps,
            _engine.Code(_encoded(steps), self.pool.register_count, len(self.pool.constants)),
            main.entry.index,
            array("Q", [each.index if isinstance(each, Mark) else each for each in self.pool.constants]),
            self.pool.named,
            self._parameters,
            self._shared,
            dynamic_start,
            self._static_shared_bytes,
            [*main.variables, *[stack] * bool(main.callees)],
            self.pool.frame,
            main.frame_bytes,
            stack_bytes,
            bool(reentrant),
            any(step.origin.name.startswith("cp.") for step in steps),
            sum(each.body[1] - each.body[0] for each in self._routines if each.body),
        )

    def _decode(self, routine: Routine) -> None:
        if routine.function is self.kernel:
            routine.emit("move", self.pool.frame, self.pool.constant(0))
            total = 0
            for variable in self.kernel.parameters:
                total = aligned(total, variable.alignment) + variable.nbytes
                start = next_address(self._parameters, max(variable.alignment, 16), FIRST_PARAMETER)
                self._parameters.append(Extent(variable.name, Space.PARAM, start, variable.nbytes))
                routine.names.declare(variable.name, Placed(variable, Space.PARAM, self.pool.constant(start), 0))
            if total > hardware.PARAMETER_BYTES:
                raise Malformed(f"the parameters pass {hardware.PARAMETER_BYTES:,} bytes. Pass the rest in memory.")
        else:
            calls.begin(routine)
        routine.decode(self.unit.body(routine.function))
        accumulators.guard(routine)

    def _size_frames(self, groups: list[list[Routine]], reentrant: set[Routine]) -> int:
        """Settles the size of each frame, and returns that of the whole stack."""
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
                self.pool.settle(routine, size)
                own = max(sizes) * RECURSION_DEPTH if routine in reentrant else size if below else routine.frame_bytes
                depth[routine] = below + own
        return min(depth[groups[-1][0]], MOST_STACK_BYTES)


def _numbered(routines: list[Routine]) -> list[Step]:
    steps: list[Step] = []
    for routine in routines:
        for item in ordering.in_flow_order([routine.entry, *routine.body]):
            if isinstance(item, Mark):
                item.index = len(steps)
                continue
            steps.append(item)
            if item.returns_to:
                item.returns_to.index = len(steps)
    return steps


def _encoded(steps: list[Step]) -> array[int]:
    words = array("q")
    for step in steps:
        guarded = 0 if step.guard is None else 1 + step.guard_negated
        facts = [each.index if isinstance(each, Mark) else (each + 2**63) % 2**64 - 2**63 for each in step.facts]
        words.extend((_engine.OPERATIONS[step.name], guarded, step.guard or 0, len(step.slots), len(facts)))
        words.extend(step.slots)
        words.extend(facts)
    return words
