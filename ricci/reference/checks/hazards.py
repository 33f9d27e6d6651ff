"""Words a hazard: what happened to which memory, both accesses, and the likely cure."""

from __future__ import annotations

import linecache
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ricci._base.wording import callers_level, counted, printable
from ricci.errors import HazardError
from ricci.ptx.bodies import Unit
from ricci.ptx.text import quote_line
from ricci.reference.checks import flows, places
from ricci.reference.checks.extents import Extent
from ricci.reference.checks.streams import Work
from ricci.reference.decoder.ops import JumpTarget, Op
from ricci.reference.engine import allocations
from ricci.reference.engine.enums import Agent, Fence, MemoryOrder, Problem, Producer, Space, ThreadScope
from ricci.reference.shape import Shape
from ricci.reference.state.launch import LaunchState


class Party(NamedTuple):
    op: int
    block: int  # its place in the order in which blocks start
    thread: int
    agent: Agent
    writes: bool


class Hazard(NamedTuple):
    """The engine's `Hazard`; see checker.h."""

    problem: Problem
    earlier: Party
    later: Party
    space: Space
    rank: int
    address: int
    nbytes: int
    detail: int
    operands: list[float]


def from_numbers(fields: dict[str, Any]) -> Hazard:
    parties = {name: Party(**fields[name] | {"agent": Agent(fields[name]["agent"])}) for name in ("earlier", "later")}
    named: dict[str, Any] = {**fields, **parties}
    return Hazard(**named)._replace(problem=Problem(fields["problem"]), space=Space(fields["space"]))


def explain(state: LaunchState, hazard: Hazard, extents: Sequence[Extent], earlier: Sequence[Work]) -> HazardError:
    match hazard.problem:
        case Problem.DIFFERENT_BARRIERS | Problem.SKIPPED_BARRIER | Problem.BARRIER_COUNT:
            kind, lines = "sync", _barrier_misuse(state, hazard)
        case Problem.IN_RESULT | Problem.IN_ADDRESS | Problem.IN_BRANCH:
            kind, lines = "uninitialized", _undefined_value(state, hazard)
        case Problem.OTHER_STREAM:
            kind, lines = "stream", _overlap(state, hazard, earlier[hazard.detail], "between streams", _ORDER_STREAMS)
        case Problem.BEFORE_GRID_WAIT:
            kind, lines = "race", _overlap(state, hazard, earlier[hazard.detail], "with the previous grid", _WAIT_FIRST)
        case Problem.OUTSIDE_EXTENT:
            kind, lines = "bounds", _overrun(state, hazard, extents[hazard.detail])
        case Problem.EXIT_DURING_COPY | Problem.EXIT_DURING_VISIT:
            kind, lines = "race", _early_exit(state, hazard)
        case Problem.NAN:
            kind, lines = "nan", _nan(state, hazard)
        case _:
            kind, lines = "race", _race(state, hazard)
    return HazardError(f"{places.kernel_name(state.linked)}: " + "\n".join(lines), kind=kind)


def explain_copy(name: object, writes: bool, work: Work, host: int, op: int, wrote: bool) -> HazardError:
    where = places.describe_allocation(allocations.Snapshot().address_of(host))
    lines = f"Race between streams in global memory, {where}.", _earlier_side(work, op, wrote)
    return HazardError("\n".join((*lines, f"  {_verb(writes)} by {name}", _ORDER_STREAMS)), kind="stream")


def warn(error: HazardError) -> None:
    warnings.warn(str(error), RuntimeWarning, stacklevel=callers_level())


def _verb(writes: bool) -> str:
    return "write" if writes else "read"


def _quote(unit: Unit, op: Op) -> str:
    """The line of source, if its file can be read, and the line of PTX."""
    location, ptx = places.users_location(op), quote_line(unit.text, op.origin.line)
    source = linecache.getline(unit.files().get(location.file, ""), location.line).strip() if location else ""
    return f"{location.line:>6} | {printable(source[:200])}\n{ptx}" if location and source else ptx


def _side(unit: Unit, shape: Shape, op: Op, party: Party, what: str) -> str:
    block, thread = places.block_index(shape, party.block), places.coordinates(party.thread, shape.block)
    return f"  {what} block {block}, thread {thread}, at {places.place(unit, op)}\n{_quote(unit, op)}"


def _own_side(state: LaunchState, party: Party, what: str) -> str:
    return _side(state.module.unit, state.shape, state.linked.ops[party.op], party, what)


def _accessor(state: LaunchState, party: Party) -> str:
    if party.agent != Agent.THREAD:
        return _own_side(state, party, f"asynchronous {_verb(party.writes)} issued by")
    is_atomic = state.linked.ops[party.op].name == "atomic"
    return _own_side(state, party, f"{'atomic' if is_atomic else _verb(party.writes)} by")


def _memory(state: LaunchState, hazard: Hazard) -> str:
    address = state.snapshot.address_of(hazard.address) if hazard.space == Space.GLOBAL else hazard.address
    where = places.describe_address(state, hazard.space, address, 1)
    if hazard.space == Space.SHARED and math.prod(state.shape.cluster or (1,)) > 1:
        return f"shared memory of the cluster's block {hazard.rank}, {where}"
    return f"{places.SPACE_NAMES.get(hazard.space, 'global')} memory, {where}"


# Races


def _race(state: LaunchState, hazard: Hazard) -> list[str]:
    sides = _accessor(state, hazard.earlier), _accessor(state, hazard.later)
    cure = _cure_of_race(state, hazard)
    producer = flows.flows_of(state.module.unit, state.linked).producer
    for word, tritons in _IN_TRITON.items() if producer == Producer.TRITON else ():
        cure = cure.replace(word, tritons)
    return [f"race in {_memory(state, hazard)}.", *sides, cure]


_IN_ONE_WARP = "If no other warp uses this memory, __syncwarp() is enough."
_IN_TRITON = {
    f" {_IN_ONE_WARP}": "",
    "__syncthreads()": "tl.debug_barrier()",
    "__syncwarp()": "tl.debug_barrier()",
    ".release, or __threadfence() before it is written": 'an atomic with sem="release", after tl.debug_barrier()',
    ".acquire, or __threadfence() after the read": 'an atomic with sem="acquire"',
}
_WAITS = {
    Agent.CP_ASYNC: "Wait for the copy first, with cp.async.wait_group in the thread that issued it",
    Agent.BULK_READ: "Wait until the copy has read its source, with cp.async.bulk.wait_group.read in its thread",
    Agent.BULK_WRITE: "Wait for the copy first, with cp.async.bulk.wait_group (without .read) in its thread",
    Agent.WGMMA: "Run wgmma.wait_group before the operand is written again or its stage is freed",
    Agent.MBARRIER_COPY: "Wait first at the copy's mbarrier, with the right parity and all its bytes expected",
}


def _cure_of_race(state: LaunchState, hazard: Hazard) -> str:
    earlier, later = hazard.earlier, hazard.later
    first, second = (state.linked.ops[each.op] for each in (earlier, later))
    size = math.prod(state.shape.cluster or (1,))
    needed = (
        ThreadScope.CTA
        if earlier.block == later.block
        else ThreadScope.CLUSTER
        if earlier.block // size == later.block // size
        else ThreadScope.GPU
    )
    if hazard.problem == Problem.NO_PROXY_FENCE:
        if second.name == "cp.async.bulk.tensor" and later.agent == Agent.THREAD:
            return "The tensor map may be cached. Run fence.proxy.tensormap::generic.acquire on it before the copy."
        return "The asynchronous unit may not see the write. Run fence.proxy.async after it, before any barrier."
    if hazard.problem == Problem.NONCOHERENT:
        return (
            "ld.global.nc may read a stale value. Drop __ldg or `const __restrict__` for data that the launch writes."
        )
    if hazard.problem == Problem.NARROW_ATOMIC:
        scope = min(first.semantics.scope, second.semantics.scope)
        return f"The scope .{scope.name.lower()} does not include both threads. Use .{needed.name.lower()}."
    if earlier.agent != Agent.THREAD and (earlier.block, earlier.thread) == (later.block, later.thread):
        return f"{_WAITS[earlier.agent]}."
    for copy, read in ((earlier, later), (later, earlier)):
        is_plain_read = not read.writes and (read.agent == Agent.THREAD or read is later)
        if copy.agent != Agent.THREAD and copy.writes and is_plain_read and needed != ThreadScope.GPU:
            return (
                f"If the read needs what is copied: {_WAITS[copy.agent]}. Threads that do not wait need a barrier.\n"
                "If it needs what was there before: Issue the copy only after a barrier that follows the read."
            )
    if earlier.agent != Agent.THREAD and (needed != ThreadScope.GPU or earlier.agent == Agent.BULK_WRITE):
        return f"{_WAITS[earlier.agent]}. Threads that do not wait need a barrier."
    if narrow := _too_narrow(state, needed):
        name, place = narrow.semantics.scope.name.lower(), places.place(state.module.unit, narrow)
        return f"The .{name} scope on {place} does not include both threads. Use .{needed.name.lower()}."
    if hazard.problem == Problem.NOT_ACQUIRED:
        return "The flag or lock is read without acquiring it. Use .acquire, or __threadfence() after the read."
    barrier, wider = _barrier(state, hazard, needed)
    if (first.semantics.order == MemoryOrder.WEAK) != (second.semantics.order == MemoryOrder.WEAK):
        return f"Only one of the two is atomic. Make both so, or order them with {barrier}.{wider}"
    if needed == ThreadScope.GPU and any(op.semantics.order for op in state.linked.ops if op.name != "fence"):
        return "If a flag or lock orders them, release it: use .release, or __threadfence() before it is written."
    if needed == ThreadScope.GPU:
        return "Blocks run in no order. Give each its own elements, or use atomics or a second launch."
    if _is_update(state, *sorted((earlier.op, later.op))):
        return f"Threads read this and then write it. Use an atomic. If only one writes, put {barrier} before it does."
    if first is second and earlier.writes:
        return "Both threads write one place. Check the index, or use an atomic."
    loop = " It may be missing at the end of the loop." if _share_loop(state, earlier, later) else ""
    return f"Put {barrier} between them.{loop}{wider}"


def _is_update(state: LaunchState, load: int, store: int) -> bool:
    """Whether these are the two halves of something like `count[i]++`."""
    first, between, last = state.linked.ops[load], state.linked.ops[load:store], state.linked.ops[store]
    if not (first.name.startswith("load") and last.name.startswith("store")):
        return False
    is_same_place = (first.slots[0], first.immediates[:2]) == (last.slots[0], last.immediates[:2])
    return is_same_place and not any(op.name == "barrier" for op in between)


def _share_loop(state: LaunchState, one: Party, other: Party) -> bool:
    first, last = sorted((one.op, other.op))
    targets = (op.immediates[0] for op in state.linked.ops[last:] if op.name == "jump")
    return any(isinstance(each, JumpTarget) and each.index <= first for each in targets)


def _barrier(state: LaunchState, hazard: Hazard, scope: ThreadScope) -> tuple[str, str]:
    """What orders these two threads. They are only the first that were found, so it also says what others need."""
    if scope != ThreadScope.CTA:
        return "the cluster's barrier" if scope == ThreadScope.CLUSTER else "a fence and a flag, or a second launch", ""
    has_others = hazard.space == Space.GLOBAL and math.prod(state.shape.grid) > 1
    wider = " If other blocks use these elements too, write to another array." if has_others else ""
    if math.prod(state.shape.block) <= 32:
        return "__syncwarp()", wider
    if hazard.earlier.thread // 32 == hazard.later.thread // 32:
        wider = f" {_IN_ONE_WARP}{wider}"
    return "__syncthreads()", wider


def _too_narrow(state: LaunchState, needed: ThreadScope) -> Op | None:
    """A fence or a strong access whose scope is less than is needed."""
    for op in state.linked.ops:
        semantics = op.semantics
        is_global = op.name.startswith(("load", "store", "atomic")) and op.immediates[0] in (
            Space.GENERIC,
            Space.GLOBAL,
        )
        if (semantics.fence == Fence.THREAD or is_global) and ThreadScope.NONE < semantics.scope < needed:
            return op
    return None


def _early_exit(state: LaunchState, hazard: Hazard) -> list[str]:
    is_copy = hazard.problem == Problem.EXIT_DURING_COPY
    cure = f"{_WAITS[Agent.BULK_READ]}." if is_copy else "Synchronize the cluster last."
    what = f"race in {_memory(state, hazard)}. It may still be in use when its block has exited."
    return [what, _accessor(state, hazard.earlier), _own_side(state, hazard.later, "last exit by"), cure]


# Synchronization


def _barrier_misuse(state: LaunchState, hazard: Hazard) -> list[str]:
    what, other, cure = {
        Problem.DIFFERENT_BARRIERS: (
            "threads of one block wait at different instructions",
            "and from",
            "Move the barrier out of the branch, so that all threads reach the same one.",
        ),
        Problem.SKIPPED_BARRIER: (
            "some threads skip it and go on",
            "skipped, and a later access made, by",
            "Move the barrier out of the branch, and give all threads the same number of iterations.",
        ),
        Problem.BARRIER_COUNT: (
            "more warps can arrive than it counts, so which ones meet depends on timing",
            "and, in no order with that, from",
            "Correct its thread count, or give each group of warps its own barrier.",
        ),
    }[hazard.problem]
    sides = _own_side(state, hazard.later, "arrival from"), _own_side(state, hazard.earlier, other)
    name = "wrong count at" if hazard.problem == Problem.BARRIER_COUNT else "divergent"
    return [f"{name} barrier {hazard.detail}: {what}.", *sides, cure]


# The other kinds

CURE_OF_NAN = "Keep its operands in range: look for an overflow, a zero divisor or a fully masked row before it."
_ORDER_STREAMS = "Make the second stream wait for the first, with an event, or use one stream."
_WAIT_FIRST = "Run griddepcontrol.wait (cudaGridDependencySynchronize) before this access."


def _earlier_side(work: Work, op: int, writes: bool) -> str:
    if work.code is None:
        return f"  {_verb(writes)} by {work.name}"
    unit, linked = work.code
    return f"  {_verb(writes)} by {work.name}, at {places.place(unit, linked.ops[op])}\n{_quote(unit, linked.ops[op])}"


def _overlap(state: LaunchState, hazard: Hazard, work: Work, what: str, cure: str) -> list[str]:
    earlier, later = _earlier_side(work, hazard.earlier.op, hazard.earlier.writes), _accessor(state, hazard.later)
    return [f"race {what} in {_memory(state, hazard)}.", earlier, later, cure]


def _undefined_value(state: LaunchState, hazard: Hazard) -> list[str]:
    use = {Problem.IN_RESULT: "a result", Problem.IN_ADDRESS: "an address", Problem.IN_BRANCH: "a branch"}
    used = _own_side(state, hazard.later, "used by")
    if hazard.space == Space.GENERIC:
        return [
            f"an undefined value reaches {use[hazard.problem]}. It was shuffled from a lane that took no part.",
            _own_side(state, hazard.earlier, "shuffle by"),
            used,
            "Keep all lanes in the shuffle and give the idle ones a neutral value, or drop what comes from them.",
        ]
    cure = {
        Space.GLOBAL: "Write the array first, or make it with zeros.",
        Space.SHARED: "Shared memory starts undefined in every block. Write all that is read, edges of tiles included.",
    }.get(hazard.space, "Initialize the local array.")
    what = f"an uninitialized value reaches {use[hazard.problem]}. It was read from {_memory(state, hazard)}."
    return [what, _own_side(state, hazard.earlier, "read by"), used, cure]


def _overrun(state: LaunchState, hazard: Hazard, extent: Extent) -> list[str]:
    region, access = extent.region, f"{_verb(hazard.later.writes)} of {counted(hazard.nbytes, 'byte')}"
    where, cure = places.relative(hazard.address, hazard.nbytes, [region]), "Check the index, and the sizes."
    if region.start <= hazard.address <= region.end - hazard.nbytes:
        where, cure = f"{where}, which is in a gap of that strided view", "Check the strides, and the row's length."
    if state.linked.ops[hazard.later.op].name == "cp.async.bulk.tensor":
        cure = "Check the tensor map's shape. A store writes whole 16-byte pieces, so pad each row to a multiple."
    what = f"out-of-bounds {access}, {where}. The pointer came from there, and the bytes belong to something else."
    return [what, _accessor(state, hazard.later), cure]


def _nan(state: LaunchState, hazard: Hazard) -> list[str]:
    name = state.linked.ops[hazard.later.op].origin.name
    operands = ", ".join(f"{each:.9g}" for each in hazard.operands[: hazard.detail]) or "matrices that hold none"
    return [f"{name} makes a NaN from {operands}.", _own_side(state, hazard.later, "in"), CURE_OF_NAN]
