"""Tells the checker how each operation moves values: the `OpFacts` of engine/checker.h."""

from __future__ import annotations

import collections
from array import array
from collections.abc import Sequence
from typing import NamedTuple, cast

from ricci.ptx.bodies import Unit
from ricci.reference.checks import extents
from ricci.reference.decoder.calls import SYSTEM_CALLS
from ricci.reference.decoder.ops import Op, Slot
from ricci.reference.engine.enums import (
    NOT_A_FLOAT,
    AtomicOp,
    BarrierMode,
    Fence,
    Flag,
    Flow,
    MemoryOrder,
    Producer,
    ThreadScope,
    VoteMode,
)
from ricci.reference.engine.semantics import WEAK
from ricci.reference.instructions import fragments
from ricci.reference.linker.kernel import LinkedKernel

_ALL = 1 << 30
_NONE = 0, 0


class _Shape(NamedTuple):
    """Which of an operation's slots are what, each as a start and an end."""

    flow: Flow
    results: tuple[int, int] = 0, 1
    sources: tuple[int, int] = 1, _ALL
    controls: tuple[int, int] = _NONE  # it is a hazard if one of these is undefined


def _each(names: str, shape: _Shape) -> dict[str, _Shape]:
    return dict.fromkeys(names.split(), shape)


# An operation that is not listed computes slot 0 from the others.
_SHAPES = {
    **_each("move in_own_block", _Shape(Flow.MOVE)),
    "add": _Shape(Flow.ADD),
    "sub": _Shape(Flow.SUBTRACT),
    **_each("mul neg", _Shape(Flow.MULTIPLY)),
    **_each("mad mad.wide", _Shape(Flow.MULTIPLY_ADD)),
    "and": _Shape(Flow.AND),
    "or": _Shape(Flow.OR),
    **_each("xor not lop3", _Shape(Flow.BITWISE)),
    "select": _Shape(Flow.SELECT),
    **_each("shl shr brev bfe szext integer_to_integer", _Shape(Flow.REARRANGE, sources=(1, 2))),
    **_each("shf.l shf.r bfi deposit prmt", _Shape(Flow.REARRANGE, sources=(1, 3))),
    "add_with_carry": _Shape(Flow.MIX, (0, 2), (2, _ALL)),
    **_each(
        "load.u8 load.s8 load.u16 load.s16 load.u32 load.s32 load.u64 load.s64",
        _Shape(Flow.LOAD, (1, _ALL), _NONE, (0, 1)),
    ),
    **_each("store.8 store.16 store.32 store.64", _Shape(Flow.STORE, _NONE, (1, _ALL), (0, 1))),
    "atomic": _Shape(Flow.ATOMIC, _NONE, _NONE, (0, 1)),  # its results and sources alternate
    "ldmatrix": _Shape(Flow.LOAD_MATRIX, (2, _ALL), _NONE, (1, 2)),
    "stmatrix": _Shape(Flow.STORE_MATRIX, _NONE, (2, _ALL), (1, 2)),
    "movmatrix": _Shape(Flow.ACROSS_LANES, (1, 2), (2, 3)),
    "wmma.move": _Shape(Flow.FRAGMENT, _NONE, (3, _ALL), (1, 3)),
    "copy_between_frames": _Shape(Flow.COPY, _NONE, _NONE),
    **_each("cp.async cp.async.bulk cp.async.bulk.tensor", _Shape(Flow.ASYNC_COPY, _NONE, _NONE, (0, _ALL))),
    "st.async": _Shape(Flow.ASYNC_COPY, _NONE, _NONE, (0, 2)),
    "shfl": _Shape(Flow.SHUFFLE, (1, 3), (3, _ALL), (0, 1)),
    **_each("vote redux", _Shape(Flow.ACROSS_LANES, (1, 2), (2, 3), (0, 1))),
    "match": _Shape(Flow.ACROSS_LANES, (1, 3), (3, 4), (0, 1)),
    "elect": _Shape(Flow.OPAQUE, (1, 3), _NONE, (0, 1)),
    "tex": _Shape(Flow.MIX, (0, 4), (4, _ALL)),
    "jump": _Shape(Flow.JUMP, _NONE, _NONE),
    **_each("exit jump_indirect", _Shape(Flow.LEAVE, _NONE, _NONE)),
    "stop": _Shape(Flow.REQUEST, (0, 1), _NONE),
    "barrier": _Shape(Flow.OPAQUE, (3, 4), _NONE, (0, 3)),
    **_each("mbarrier.arrive mbarrier.test", _Shape(Flow.OPAQUE, (1, 2), _NONE, (0, 1))),
    **_each(
        "mbarrier.init mbarrier.inval mbarrier.arrive_after_copies tensormap.replace tensormap.copy bar.warp.sync",
        _Shape(Flow.OPAQUE, _NONE, _NONE, (0, _ALL)),
    ),
    **_each("spill wgmma.require_complete wgmma.commit wgmma.wait", _Shape(Flow.OPAQUE, _NONE, _NONE)),
}
# The first parts of the names of float operations whose result can be a NaN when no source is.
_MAKE_NANS = ("add", "sub", "mul", "fma", "div", "sqrt", "rsqrt", "sin", "cos", "lg2")
_FLOAT_SUFFIXES = ("f32", "f64", "half", "float", "approx", "coarse")
_ATOMIC_OPERATION = 4  # among an atomic's immediates
_ACQUIRING = (MemoryOrder.ACQUIRE, MemoryOrder.ACQ_REL, MemoryOrder.SC)
_COUNTED = (BarrierMode.ARRIVE, BarrierMode.SYNC)
_COPIES = ("move", "integer_to_integer", "select")


class Flows(NamedTuple):
    facts: array[int]
    register_masks: array[int]  # the bits that each register has
    has_observers: bool
    specializes_warps: bool
    acquires_widely: bool
    producer: Producer
    extents: list[extents.Extent]  # of the variables


def flows_of(unit: Unit, linked: LinkedKernel) -> Flows:
    if linked.flows is None:
        linked.flows = _analyze(unit, linked)
    return cast(Flows, linked.flows)


def _analyze(unit: Unit, linked: LinkedKernel) -> Flows:
    ops = linked.ops
    shapes = [_shape_of(op) for op in ops]
    observers = _observers(ops, shapes)
    # A load that bypasses L1 is how older code, and code that wants speed, reads what atomics write.
    uncached = {op for op in ops if _is_uncached(op)}
    if any(op.semantics.fence == Fence.THREAD for op in ops):
        observers |= uncached
    strong = uncached | _loads_before_compare_and_swap(ops)
    variables = extents.of_variables(linked)
    numbers = {extent: number for number, extent in enumerate(dict.fromkeys(variables.values()), 1)}
    words: list[int] = []
    for op, shape in zip(ops, shapes, strict=True):
        count = len(op.slots)
        words += shape.flow, *(min(each, count) for span in shape[1:] for each in span)
        words += op in observers, op in strong, numbers[variables[op]] if op in variables else 0
        words += _keeps_pointer(linked, op), _result_bits(op), *_float_format(op)
    masks = array("Q", [(1 << bits) - 1 for bits in linked.register_bits])
    acquires = any(op.semantics.order in _ACQUIRING and op.semantics.scope >= ThreadScope.GPU for op in ops)
    has_roles = any(map(_is_for_some_warps, ops))
    return Flows(array("q", words), masks, bool(observers), has_roles, acquires, _producer(unit, linked), list(numbers))


def _producer(unit: Unit, linked: LinkedKernel) -> Producer:
    if "reqntid" not in linked.function.directives:
        return Producer.OTHER
    if "LLVM NVPTX Back-End" in unit.text[:200]:
        return Producer.TRITON
    return Producer.LANGUAGE if [each.name for each in linked.parameters[:1]] == ["arena"] else Producer.OTHER


def _shape_of(op: Op) -> _Shape:
    if op.name == "mma":
        end = 1 + fragments.result_registers(op.immediates)
        return _Shape(Flow.MMA, (1, end), (end, _ALL))
    if op.name == "wgmma":
        end = 4 + fragments.result_registers(op.immediates)
        return _Shape(Flow.WGMMA, (4, end), (4, _ALL), (1, 4))
    if op.name == "wmma.move" and op.origin.name.startswith("wmma.load"):
        return _Shape(Flow.FRAGMENT, (3, _ALL), _NONE, (1, 3))
    if op.name == "vote" and op.immediates[0] == VoteMode.BALLOT:
        return _SHAPES["vote"]._replace(flow=Flow.BALLOT)
    if op.name == "spill" and not op.immediates[1]:
        return _Shape(Flow.OPAQUE, (1, _ALL), _NONE)
    if op.name == "stop" and op.request not in SYSTEM_CALLS:
        return _Shape(Flow.REQUEST, _NONE, _NONE)
    return _SHAPES.get(op.name) or _Shape(Flow.MIX if op.slots else Flow.OPAQUE)


def _results(op: Op, shape: _Shape) -> Sequence[Slot]:
    return op.slots[1::3] if shape.flow == Flow.ATOMIC else op.slots[slice(*shape.results)]


def _observers(ops: list[Op], shapes: list[_Shape]) -> set[Op]:
    """The strong reads whose result is used. Only through one of those can a thread learn of another's release."""
    strong = [
        (op, _results(op, shape))
        for op, shape in zip(ops, shapes, strict=True)
        if shape.flow in (Flow.LOAD, Flow.ATOMIC) and op.semantics.order != MemoryOrder.WEAK
    ]
    read: set[Slot | None] = set()
    for op, shape in zip(ops, shapes, strict=True) if strong else ():
        start, end = shape.results
        read.update((op.guard, *op.slots[:start], *op.slots[end:]) if op.name != "atomic" else (op.guard, op.slots[0]))
        read.update((*op.slots[2::3], *op.slots[3::3]) if op.name == "atomic" else ())
    # A load is there for a reason even if its result is dropped, as after a spin with relaxed loads.
    return {op for op, results in strong if op.name != "atomic" or not read.isdisjoint(results)}


def _is_uncached(op: Op) -> bool:
    return op.name.startswith("load") and op.semantics == WEAK and (".cg" in op.origin.name or ".cv" in op.origin.name)


def _loads_before_compare_and_swap(ops: list[Op]) -> set[Op]:
    """The plain loads that give a compare-and-swap its first guess. A stale value only costs another try."""
    swaps = [op for op in ops if op.name == "atomic" and op.immediates[_ATOMIC_OPERATION] == AtomicOp.CAS]
    writers: dict[Slot, list[Op]] = collections.defaultdict(list)
    for op in ops if swaps else ():
        if op.name in _COPIES or (op.name.startswith("load") and op.semantics.order == MemoryOrder.WEAK):
            writers[op.slots[0 if op.name in _COPIES else 1]].append(op)
    loads: set[Op] = set()
    unvisited = [op.slots[2] for op in swaps]
    while unvisited:
        for op in writers.pop(unvisited.pop(), ()):
            if op.name in _COPIES:
                unvisited += op.slots[1:3]
            else:
                loads.add(op)
    return loads


def _keeps_pointer(linked: LinkedKernel, op: Op) -> bool:
    """Whether it only changes a pointer's width or window."""
    if op.name == "and":
        return op.slots[2] < 0 and linked.constants[~op.slots[2]] in (2**32 - 1, 2**64 - 1)
    return op.name in ("move", "integer_to_integer") or (op.name == "deposit" and op.origin.name.startswith("cvta"))


def _result_bits(op: Op) -> int:
    return 1 if op.name in ("compare", "compare.float", "testp", "cnot") else -1


def _float_format(op: Op) -> tuple[int, bool]:
    """The format in which an operation can make a NaN, and whether it works on pairs."""
    opcode, _, suffix = op.name.partition(".")
    if suffix not in _FLOAT_SUFFIXES or opcode == "compare":
        return NOT_A_FLOAT, False
    format, flags = cast(Sequence[int], op.immediates[:2])
    return format if opcode in _MAKE_NANS else NOT_A_FLOAT, bool(flags & Flag.PAIR)


def _is_for_some_warps(op: Op) -> bool:
    """Whether it is a sign that the kernel gives its warps different roles."""
    counts_threads = op.name == "barrier" and len(op.origin.operands) == 2 and op.immediates[0] in _COUNTED
    return counts_threads or op.name == "mbarrier.test" or op.origin.name.startswith("setmaxnreg")
