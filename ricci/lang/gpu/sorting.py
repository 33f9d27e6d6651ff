"""Lowers `argsort`, with less work if only the first few places are wanted.

It orders i64 keys, whose high halves have the elements' order and whose low halves are their places. So all differ.
"""

from __future__ import annotations

import math

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import operations
from ricci.lang.gpu.flatten import Flattener
from ricci.lang.gpu.operations import Ref
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir.primitives.ordering import Argsort
from ricci.lang.ir.ssa import Node

_FIRST_WAYS, _WAYS = 32, 8  # runs that one pass of a sort merges, so that a vocabulary takes five
# `select` compares all pairs in a row. That beats sorting for this many pairs in all, and for any rows that are short.
_MAX_PAIRS, _SHORT_ROW = 1 << 25, 128
_FEWEST_CHILDREN, _MOST_CHILDREN = 8, 512


def lower(primitive: Argsort, flat: Flattener, node: Node) -> Ref:
    """Builds a tree in which a parent is its least child. The least keys of a level have the least parents."""
    (x,), count, rows = node.inputs, primitive.count, node.size // primitive.count
    longest = max(math.isqrt(_MAX_PAIRS // rows), _SHORT_ROW)
    children = 1 << min(max(longest // count, _FEWEST_CHILDREN), _MOST_CHILDREN).bit_length() - 1
    length, leaves = x.shape[-1], 1  # of the top level, and below each of its keys
    while length > max(count * children, longest):
        length, leaves = ceil_div(length, children), leaves * children

    def least(keys: Ref, length: int) -> Ref:
        if count < length <= longest:
            stored = flat.stored(keys, rows * length)
            return flat.add("select", [stored], "i64", rows * count, operations.Select(length, count))
        return flat.viewed(_sorted(flat, keys, rows, length), [(rows, length), (count, 1)])

    levels = [(_keys(flat, x, primitive.is_descending, length * leaves), length * leaves)]
    while (below := levels[-1][1]) > length:
        parents = flat.reduce(levels[-1][0], (rows * below // children, children), [1], "min", "i64")
        levels.append((parents, below // children))
    places = flat.map("cast", [least(*levels.pop())], "i32", node.size)
    for keys, length in reversed(levels):
        shift = flat.constant(leaves.bit_length() - 1, "i32", node.size)
        chosen = flat.map("shift_right", [places, shift], "i32", node.size)
        lookup = operations.Lookup(count, length // children, children)
        candidates = flat.add("gather", [keys, chosen], "i64", node.size * children, lookup)
        places, leaves = flat.map("cast", [least(candidates, count * children)], "i32", node.size), leaves // children
    return places


def _keys(flat: Flattener, x: Node, is_descending: bool, length: int) -> Ref:
    """Each row is padded to that length, with keys that come last."""
    rows = x.size // x.shape[-1]
    order = flat.map("sort_key" if x.is_float else "cast", [flat[x]], "i32", x.size)
    order = flat.map("not", [order], "i32", x.size) if is_descending else order
    if length > x.shape[-1]:
        padding = operations.Padding(x.shape[-1], length, DTYPES["i32"].largest)
        order = flat.add("pad", [order], "i32", rows * length, padding)
    places = flat.viewed(flat.add("iota", [], "i32", length), [(rows, 0), (length, 1)])
    return flat.map("join", [order, places], "i64", rows * length)


def _sorted(flat: Flattener, keys: Ref, rows: int, length: int) -> Ref:
    run, size = 1, rows * length
    while run < length:
        ways = min(_FIRST_WAYS if run == 1 else _WAYS, ceil_div(length, run))
        keys = flat.add("merge", [flat.stored(keys, size)], "i64", size, operations.Merge(length, run, ways))
        run *= ways
    return keys
