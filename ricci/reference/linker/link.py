"""Decodes a kernel and its callees, sizes their frames, and encodes them for the engine."""

from __future__ import annotations

from array import array

import ricci.reference.instructions  # noqa: F401  (registers the rules)
from ricci.ptx.syntax import Function, Malformed
from ricci.reference import hardware
from ricci.reference.decoder import calls
from ricci.reference.decoder.layout import GAP, NamedRegion, aligned
from ricci.reference.decoder.module import LoadedModule
from ricci.reference.decoder.ops import JumpTarget, Op, SlotPool
from ricci.reference.decoder.routine import KernelBuilder, Routine
from ricci.reference.decoder.statements import decode_scope
from ricci.reference.engine import _engine
from ricci.reference.engine.enums import Space
from ricci.reference.linker import accumulators, flow_order
from ricci.reference.linker.kernel import LinkedKernel

# Frames here also hold saved registers, so this allows more calls than a GPU's default stack does.
RECURSION_DEPTH = 256
MAX_STACK_BYTES = 8 * hardware.LOCAL_BYTES


def link(module: LoadedModule, kernel: Function) -> LinkedKernel:
    builder = KernelBuilder(module, kernel)
    if module.unit.address_size != 64:
        builder.unsupported[".address_size 32"] = kernel.line
    try:
        return _link(builder)
    except Malformed as error:
        raise module.unit.error(kernel.line, f"in the interface of {kernel.name} or a callee, {error}") from None


def _link(builder: KernelBuilder) -> LinkedKernel:
    main, pool, variables = builder.routine(builder.kernel), builder.pool, builder.variables
    while builder.undecoded:
        _decode(builder, builder.undecoded.pop())
    main.body[:0] = variables.prologue
    graph = {routine: routine.callees for routine in (*builder.routines.values(), *builder.dispatchers.values())}
    # Callees come first, so that lanes inside a call run before those that wait after it.
    groups = flow_order.strongly_connected_components([main], graph, graph)
    reentrant = {each for group in groups for each in group if len(group) > 1 or each in each.callees}
    for routine in builder.routines.values():
        if routine is not main:
            calls.finish(routine, routine in reentrant)
    main.body.append(main.epilogue)
    main.emit("exit")
    if main.callees:
        main.frame_bytes += GAP
    stack_bytes = _size_frames(pool, groups, reentrant)
    calls_start = main.frame_bytes
    stack = NamedRegion("the stack", Space.LOCAL, calls_start, stack_bytes - calls_start, calls_start)
    dynamic_shared_start = variables.finish_shared()
    ops = _numbered([each for group in groups for each in group])
    return LinkedKernel(
        function=builder.kernel,
        unsupported=builder.unsupported,
        ops=ops,
        code=_engine.Code(_encoded(ops), pool.register_count, len(pool.constants)),
        register_bits=pool.register_bits,
        entry=main.entry.index,
        constants=array("Q", [each.index if isinstance(each, JumpTarget) else each for each in pool.constants]),
        launch_constants=pool.named,
        parameters=variables.parameters,
        shared=variables.shared,
        module_variables=variables.in_global,
        dynamic_shared_start=dynamic_shared_start,
        static_shared_bytes=variables.static_shared_bytes,
        local=[*main.variables, stack] if main.callees else main.variables,
        frame=pool.frame,
        frame_bytes=main.frame_bytes,
        stack_bytes=stack_bytes,
        is_recursive=bool(reentrant),
        copies_asynchronously=any(op.origin.name.startswith("cp.") for op in ops),
        source_bytes=sum(each.body[1] - each.body[0] for each in builder.routines if each.body),
    )


def _decode(builder: KernelBuilder, routine: Routine) -> None:
    if routine.function is builder.kernel:
        routine.emit("move", builder.pool.frame, builder.pool.constant(0))
        for variable in builder.kernel.parameters:
            routine.symbols.declare(variable.name, builder.variables.place_parameter(variable))
    else:
        calls.begin(routine)
    decode_scope(routine, builder.unit.body(routine.function))
    accumulators.insert_wait_checks(routine)


def _size_frames(pool: SlotPool, groups: list[list[Routine]], reentrant: set[Routine]) -> int:
    """Fixes the size of each frame, and returns that of the whole stack."""
    alignment = max(routine.frame_alignment for group in groups for routine in group)
    depth: dict[Routine, int] = {}
    for group in groups:
        sizes = [aligned(routine.frame_bytes, alignment) for routine in group]
        below = max((depth.get(callee, 0) for routine in group for callee in routine.callees), default=0)
        for routine, size in zip(group, sizes, strict=True):
            if size > hardware.LOCAL_BYTES:
                raise Malformed(f"a frame passes {hardware.LOCAL_BYTES:,} bytes of local memory. Use global memory.")
            pool.resolve(routine, size)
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
    """The words that `_engine.Code` takes."""
    words: list[int] = []
    for op in ops:
        guarded = 0 if op.guard is None else 1 + op.guard_negated
        words += _engine.OPERATIONS[op.name], guarded, op.guard or 0, len(op.slots), len(op.immediates)
        words += op.semantics
        words += op.slots
        for each in op.immediates:
            words.append(each.index if isinstance(each, JumpTarget) else (each + 2**63) % 2**64 - 2**63)
    return array("q", words)
