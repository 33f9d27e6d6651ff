"""Words a hazard: what happened to which memory, both accesses, and the likely cure."""

from __future__ import annotations

import linecache
import math
from typing import Any, NamedTuple

from ricci._base.wording import printable
from ricci.errors import HazardError
from ricci.ptx.bodies import Unit
from ricci.ptx.text import quote_line
from ricci.reference.checks import places
from ricci.reference.decoder.ops import Op
from ricci.reference.engine.enums import Agent, Fence, MemoryOrder, Problem, Space, ThreadScope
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


def from_numbers(fields: dict[str, Any]) -> Hazard:
    parties = {name: Party(**fields[name] | {"agent": Agent(fields[name]["agent"])}) for name in ("earlier", "later")}
    return Hazard(**fields | parties | {"problem": Problem(fields["problem"]), "space": Space(fields["space"])})


def explain(state: LaunchState, hazard: Hazard) -> HazardError:
    kind, explainer = _EXPLAINERS[hazard.problem]
    return HazardError(f"{places.kernel_name(state.linked)}: " + "\n".join(explainer(state, hazard)), kind=kind)


def _quote(unit: Unit, op: Op) -> str:
    """The line of source, if its file can be read, and the line of PTX."""
    location, ptx = op.origin.location, quote_line(unit.text, op.origin.line)
    source = linecache.getline(unit.files().get(location.file, ""), location.line).strip() if location else ""
    return f"{location.line:>6} | {printable(source[:200])}\n{ptx}" if location and source else ptx


def _side(unit: Unit, shape: Shape, op: Op, party: Party, what: str) -> str:
    block, thread = places.block_index(shape, party.block), places.coordinates(party.thread, shape.block)
    return f"  {what} block {block}, thread {thread}, at {places.place(unit, op)}\n{_quote(unit, op)}"


def _own_side(state: LaunchState, party: Party, what: str) -> str:
    return _side(state.module.unit, state.shape, state.linked.ops[party.op], party, what)


def _access(op: Op, party: Party) -> str:
    if party.agent != Agent.THREAD:
        return f"asynchronous {'write' if party.writes else 'read'} issued by"
    return f"{'atomic' if op.name == 'atomic' else 'write' if party.writes else 'read'} by"


def _both_accesses(state: LaunchState, hazard: Hazard) -> list[str]:
    parties = hazard.earlier, hazard.later
    return [_own_side(state, each, _access(state.linked.ops[each.op], each)) for each in parties]


def _memory(state: LaunchState, hazard: Hazard) -> str:
    where = places.describe_address(state, hazard.space, hazard.address, 1)
    if hazard.space == Space.SHARED and math.prod(state.shape.cluster or (1,)) > 1:
        return f"shared memory of the cluster's block {hazard.rank}, {where}"
    return f"{places.SPACE_NAMES.get(hazard.space, 'global')} memory, {where}"


# Races


def _race(state: LaunchState, hazard: Hazard) -> list[str]:
    return [f"race in {_memory(state, hazard)}.", *_both_accesses(state, hazard), _cure_of_race(state, hazard)]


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
    if earlier.agent != Agent.THREAD and (needed != ThreadScope.GPU or earlier.agent == Agent.BULK_WRITE):
        return f"{_WAITS[earlier.agent]}. Other threads then need a barrier."
    if narrow := _too_narrow(state, needed):
        scope, place = narrow.semantics.scope.name.lower(), places.place(state.module.unit, narrow)
        return f"The .{scope} scope on {place} does not include both threads. Use .{needed.name.lower()}."
    if hazard.problem == Problem.NOT_ACQUIRED:
        return "The flag or lock is read without acquiring it. Use .acquire, or __threadfence() after the read."
    if (first.semantics.order == MemoryOrder.WEAK) != (second.semantics.order == MemoryOrder.WEAK):
        return f"Only one of the two is atomic. Make both so, or order them with {_barrier(needed, earlier, later)}."
    if needed == ThreadScope.GPU and any(op.semantics.order for op in state.linked.ops if op.name != "fence"):
        return "If a flag or lock orders them, release it: use .release, or __threadfence() before it is written."
    if needed == ThreadScope.GPU:
        return "Blocks run in no order. Give each its own elements, or use atomics or a second launch."
    if first is second and earlier.writes:
        return "Both threads write one place. Check the index, or use an atomic."
    if later.agent != Agent.THREAD and later.writes and not earlier.writes:
        return "The copy may land before the read. Issue it only after a barrier that the reader has reached."
    loop = " If they are in a loop, it may be missing at the end." if later.op <= earlier.op and later.writes else ""
    return f"Put {_barrier(needed, earlier, later)} between them.{loop}"


def _barrier(scope: ThreadScope, earlier: Party, later: Party) -> str:
    if scope == ThreadScope.CTA:
        return "__syncwarp()" if earlier.thread // 32 == later.thread // 32 else "__syncthreads()"
    return "the cluster's barrier" if scope == ThreadScope.CLUSTER else "a fence and a flag, or a second launch"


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


_EXPLAINERS = {
    **dict.fromkeys(
        (Problem.UNORDERED, Problem.NOT_ACQUIRED, Problem.NARROW_ATOMIC, Problem.NO_PROXY_FENCE, Problem.NONCOHERENT),
        ("race", _race),
    ),
    **dict.fromkeys(
        (Problem.DIFFERENT_BARRIERS, Problem.SKIPPED_BARRIER, Problem.BARRIER_COUNT), ("sync", _barrier_misuse)
    ),
}
