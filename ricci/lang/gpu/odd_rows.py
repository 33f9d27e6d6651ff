"""Finds the tensors that are stored with padded rows, because their length is odd, as a vocabulary of 50,257 is.

Rows that are no multiple of 16 bytes rule out vector loads and TMA. So a large product of such a width gives a few more
columns, and the elementwise work around it goes through them too. Everything else reads a slice.
"""

from __future__ import annotations

import collections

from ricci.lang.gpu import products
from ricci.lang.ir.primitives.elementwise import Elementwise
from ricci.lang.ir.primitives.layout import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ricci.lang.ir.primitives.lookups import Scatter
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.ssa import Node, Program

_VECTOR = 8  # elements
_LINE = 64  # elements in a line of the cache, to which long rows are padded
_LONG = 4096


def pitch_of(length: int) -> int:
    return length + -length % (_LINE if length >= _LONG else _VECTOR)


def _follows_rows(node: Node) -> bool:
    """Whether it works on longer rows as it is, and keeps what is in the padding there."""
    if node.is_a(Scatter):  # the gradient of a `pick`
        return node.inputs[0].shape == node.inputs[1].shape == node.shape[:-1]
    if isinstance(node.primitive, Slice | Concat | Pad):  # as when the last position's logits are dropped
        return node.primitive.axis < len(node.shape) - 1
    if isinstance(node.primitive, Transpose):
        return node.primitive.order[-1] == len(node.shape) - 1
    is_plain_reshape = node.is_a(Reshape) and node.inputs[0].shape[-1:] == node.shape[-1:]
    return is_plain_reshape or node.is_a(Elementwise, Broadcast)


def padded_nodes(program: Program) -> set[Node]:
    seeds = [x for x in program.nodes if x.is_a(Matmul) and x.shape[-1] % _VECTOR and products.is_worth_padding(x)]
    neighbours = collections.defaultdict(list)
    for node in filter(_follows_rows, program.nodes) if seeds else ():
        for x in node.inputs:
            if x.shape[-1:] == node.shape[-1:] and (x.size == node.size or node.is_a(Slice, Concat, Pad)):
                neighbours[node].append(x)
                neighbours[x].append(node)
    padded, seen, may_join = set[Node](), set[Node](), set(seeds)
    for seed in (seed for seed in seeds if seed not in seen):
        found, unvisited = {seed}, [seed]
        while unvisited:
            further = {x for x in neighbours[unvisited.pop()] if x in may_join or _follows_rows(x)} - found
            found |= further
            unvisited += further
        seen |= found
        if found.isdisjoint(program.outputs):  # which must be dense, so that padding would only add a copy
            padded |= found
    return padded
