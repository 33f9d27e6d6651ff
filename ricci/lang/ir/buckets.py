"""Joins sums over the ranks into buckets, and starts each as soon as its values exist.

One transfer for each tensor would be bound by latency, and one for all could not overlap the backward pass.
"""

from __future__ import annotations

import collections
import dataclasses

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.primitives.base import WithBody
from ricci.lang.ir.primitives.collectives import AllSum, all_sums
from ricci.lang.ir.primitives.elementwise import Elementwise
from ricci.lang.ir.ssa import Node, Program

# A bucket is full with a quarter of all that can be sent together, within these bounds.
_SHARE, _FEWEST_BYTES, _MOST_BYTES = 4, 1 << 20, 32 << 20


def _nbytes(node: Node) -> int:
    return node.size * DTYPES[node.dtype].itemsize


def _buckets(program: Program) -> list[list[Node]]:
    """In the order in which to send them. The sums of one round cannot depend on each other."""
    rounds: dict[Node, int] = {}
    ready: dict[Node, int] = {}  # the longest chain of work before it, without what fuses into other work
    sums: dict[int, list[Node]] = collections.defaultdict(list)
    for node in program.nodes:
        rounds[node] = max(map(rounds.__getitem__, node.inputs), default=0) + node.is_a(AllSum)
        is_cheap = node.is_a(AllSum, Elementwise) or node.primitive.is_view
        ready[node] = max(map(ready.__getitem__, node.inputs), default=0) + (not is_cheap)
        if node.is_a(AllSum):
            sums[rounds[node]].append(node)
    buckets: list[list[Node]] = []
    for _, nodes in sorted(sums.items()):
        full = min(max(sum(map(_nbytes, nodes)) // _SHARE, _FEWEST_BYTES), _MOST_BYTES)
        own, latest, filled = list[list[Node]](), dict[str, list[Node]](), dict[str, int]()
        for node in sorted(nodes, key=ready.__getitem__):
            if filled.get(node.dtype, full) >= full:
                own.append([])
                latest[node.dtype], filled[node.dtype] = own[-1], 0
            latest[node.dtype].append(node)
            filled[node.dtype] += _nbytes(node)
        buckets += sorted(own, key=lambda bucket: ready[bucket[-1]])
    return buckets


def bucketed(program: Program) -> Program:
    if not all_sums(program.nodes):
        return program
    builder, new = Builder(program.nodes[0].span), dict[Node, Node]()
    buckets, delayed = collections.deque(_buckets(program)), list[Node]()

    def copy(node: Node) -> None:
        if not all(x in new for x in node.inputs):
            delayed.append(node)
            return
        primitive = node.primitive
        if isinstance(primitive, WithBody):
            primitive = dataclasses.replace(primitive, body=bucketed(primitive.body))
        new[node] = builder.append(
            dataclasses.replace(node, primitive=primitive, inputs=tuple(map(new.__getitem__, node.inputs)))
        )

    for position, node in enumerate(program.nodes, 1):
        if not node.is_a(AllSum):
            copy(node)
        while position >= len(program.inputs) and buckets and all(x.inputs[0] in new for x in reversed(buckets[0])):
            bucket, retried, delayed = buckets.popleft(), delayed, []
            builder.span = bucket[0].span
            joined = builder.add(bucket[0].primitive, *(new[x.inputs[0]] for x in bucket))
            new.update(zip(bucket, builder.results(joined), strict=True))
            for each in retried:
                copy(each)
    return builder.finish([new[x] for x in program.outputs])
