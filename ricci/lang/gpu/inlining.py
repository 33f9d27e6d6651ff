"""Decides which values are kept, which means computed once, and which are recomputed wherever they are read."""

from __future__ import annotations

import collections
from typing import NamedTuple

from ricci.lang.gpu.indices import Index, View, through, variable
from ricci.lang.gpu.operations import ATTENTIONS, Op, OpGraph

INLINABLE = ("number", "constant", "iota", "map", "checked", "gather", "pad")
# Roughly in instructions.
_COSTS = {"constant": 0, "divide": 8, "sqrt": 4, "exp": 4, "log": 14, "tanh": 14, "sin": 20, "cos": 20, "pow": 35}
_COSTS |= {"remainder": 25, "checked": 3, "gather": 4, "pad": 4, "to_fixed": 12, "from_fixed": 12}
_COSTS |= {"sigmoid": 4, "erf": 25, "splitmix": 20, "portable_log": 25, "portable_sqrt": 8, "sort_key": 6}
_COSTS |= {"gelu": 7, "gelu_gradient": 12}
_LOAD = 2
_LARGE_TERM, _FAR = 1 << 12, 64  # in elements; and in operations, which is about a layer's gradient
# Limits on one inlined expression: its cost, its operations, and the views on the way to any of them.
_MAX_COST, _MAX_PARTS, _MAX_VIEWS = 150, 48, 6
# Lower limits on its cost: if it has several readers, and if a broadcast would recompute each element many times.
_MAX_IF_SHARED, _MAX_IF_REPEATED = 60, 12

# An operation, with the views and lookups on the way to it. Each way to it is another computation.
_Part = tuple[Op, tuple[View | Op, ...]]


class Read(NamedTuple):
    """What one operation needs from memory, once everything else is inlined."""

    # For each source, `n` if position `i` of the domain reads only its `i // n`, and otherwise 0.
    sources: dict[Op, int]
    cost: int


def kept_values(graph: OpGraph) -> dict[Op, Read]:
    """The kept operations in program order, the arguments included."""
    readers: dict[Op, set[tuple[Op, tuple[View, ...]]]] = collections.defaultdict(set)
    required, repeated = set(graph.results), set[Op]()
    for op in graph.ops:
        for ref in op.inputs:
            readers[ref.op].add((op, ref.views))
            is_half = op.function == "where" and op.size == 2 * ref.op.size  # twice is cheaper than through memory
            if op.kind.endswith(ATTENTIONS) or (any(view.repeats for view in ref.views) and not is_half):
                repeated.add(ref.op)
        if op.kind == "matmul":
            required.update(ref.op for ref in op.inputs[:2])
        elif op.kind == "segment_sum":  # each block reads all the indices
            repeated.add(op.inputs[1].op)
        elif op.kind == "gather" and op.size > op.inputs[0].op.size:
            repeated.add(op.inputs[0].op)

    kept: dict[Op, Read] = {}
    parts: dict[Op, set[_Part]] = {}
    for op in graph.ops:
        own: set[_Part] = set()
        for ref in op.inputs:
            way = ((op,) if op.kind in ("gather", "pad") else ()) + (ref.views if ref.op.size > 1 else ())
            own.update((part, way + rest) for part, rest in parts[ref.op])
        cost = _COSTS.get(op.function, 1) + sum(_LOAD if x in kept else _COSTS.get(x.function, 1) for x, _ in own)
        if (
            op.kind not in INLINABLE
            or op in required
            or op.destination
            or op.is_kept
            or cost > (_MAX_IF_REPEATED if op in repeated else _MAX_COST)
            or len(own) > _MAX_PARTS
            or any(len(way) > _MAX_VIEWS for _, way in own)
            or (len(readers[op]) > 1 and (cost > _MAX_IF_SHARED or _streams(op, own, kept) > 1))
            or _is_running_sum(op, own, kept, readers[op])
        ):
            kept[op], own = Read(sources_of(op, kept), cost), set()
        parts[op] = own | {(op, ())}
    return kept


def _is_running_sum(op: Op, parts: set[_Part], kept: dict[Op, Read], readers: set[tuple[Op, tuple[View, ...]]]) -> bool:
    """Whether it adds up large terms, to which another is added later. Inlined, it would keep them all in memory."""
    terms = [x for x, _ in parts if x in kept and x.kind != "argument" and x.size >= op.size]
    is_continued = any(reader.function == "add" and reader.position > op.position + _FAR for reader, _ in readers)
    return op.function == "add" and op.size >= _LARGE_TERM and len(terms) > 1 and is_continued


def _streams(op: Op, parts: set[_Part], kept: dict[Op, Read]) -> int:
    """How many full-size arrays a reader must load to recompute `op`. If `op` is kept, that is one."""
    return sum(x.size >= op.size and (x in kept or x.kind == "gather") for x, _ in parts) + 2 * (op.kind == "gather")


def sources_of(op: Op, kept: dict[Op, Read]) -> dict[Op, int]:
    sources: dict[Op, int] = {}
    position, seen = variable(op.domain), set[tuple[Op, Index]]()
    unvisited = op.operands_at(position)
    while unvisited:
        ref, index = unvisited.pop()
        x, index = ref.op, through(ref.views, index)
        if x in kept:
            stretch = op.domain // x.size
            is_plain = stretch * x.size == op.domain and index == position // stretch
            sources[x] = stretch if is_plain and sources.get(x, stretch) == stretch else 0
        elif (x, index) not in seen:
            seen.add((x, index))
            unvisited += x.operands_at(index)
    return sources
