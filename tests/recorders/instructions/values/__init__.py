"""Operands, as columns of bits with one row for each thread. Any change here needs a new recording."""

import functools
import itertools
import math

import numpy as np

from recorders.instructions.formats import FLOATS, split, storage, width
from recorders.instructions.values import floats, integers
from recorders.instructions.values.stream import Stream

UNARY_ROWS, ROWS, CROSSED_ROWS = 256, 512, 345
FMA_ROWS = 768  # Its edges and hard cases would leave no room for ordinary values.


def register_type(kind):
    return "b32" if kind in integers.CONTROLS else kind


def _edges(kind):
    if kind == "pred":
        return [0, 1]
    if kind in integers.CONTROLS:
        return integers.CONTROLS[kind][0]
    return floats.edges(FLOATS[kind]) if kind in FLOATS else integers.edges(width(kind))


def _ordinary(kind, stream):
    if kind == "pred":
        return stream.bits(1)
    if kind in integers.CONTROLS:
        return stream.pick(integers.CONTROLS[kind][1])
    return floats.ordinary(FLOATS[kind], stream) if kind in FLOATS else integers.ordinary(width(kind), stream)


def _column(kind, values):
    kind = register_type(kind)
    modulus = 1 << width(kind)
    return np.array([value % modulus for value in values], storage(kind))


def lane(column, index):
    """The same cases in other rows, so that lanes differ and yet their answers compress."""
    return np.roll(column, 37 * index)


def _pack(column, kind):
    return np.stack([lane(column, index) for index in range(split(kind)[1])], axis=1).view(storage(kind)).ravel()


@functools.cache
def unary(kind, target=None):
    """The operand of a one-operand form; `target` is the type that it is converted to."""
    element, lanes = split(kind)
    if lanes > 1:
        return _pack(unary(element, target), kind)
    if width(kind) == 8 and kind != "pred":
        return _column(kind, range(256))
    values = list(_edges(kind))
    if kind in FLOATS:
        values += floats.boundaries(FLOATS[kind], target)
    elif target:
        values += integers.boundaries(width(kind), target)
    elif kind != "pred":
        values += [1 << bit for bit in range(width(kind))]
    assert len(values) < UNARY_ROWS
    # Counting from the end keeps a random value in one row whatever the target, which compresses better.
    stream = Stream(f"{kind if kind in FLOATS else width(kind)}")
    return _column(kind, values + [_ordinary(kind, stream) for _ in range(UNARY_ROWS - len(values))][::-1])


@functools.cache
def _crossed(kinds):
    stream = Stream(" ".join(kinds))
    edges = [_edges(kind) for kind in kinds]
    depth = max(n for n in range(1, 32) if math.prod(len(each[:n]) for each in edges) <= CROSSED_ROWS)
    rows = list(itertools.product(*(each[:depth] for each in edges)))
    count = ROWS
    if kinds[0] in FLOATS and kinds == kinds[:1] * 2:
        rows += floats.hard_pairs(FLOATS[kinds[0]], stream)
    if kinds[0] in FLOATS and kinds == kinds[:1] * 3:
        rows += floats.hard_triples(FLOATS[kinds[0]], stream)
        count = FMA_ROWS
    assert len(rows) < count
    # Half of the rest mix ordinary values with the edges that were not crossed.
    for _ in range((count - len(rows)) // 2):
        rows.append([stream.pick(_edges(kind)) if stream.bits(1) else _ordinary(kind, stream) for kind in kinds])
    rows += [[_ordinary(kind, stream) for kind in kinds] for _ in range(count - len(rows))]
    return [_column(kind, values) for kind, values in zip(kinds, zip(*rows, strict=True), strict=True)]


@functools.cache
def columns(*kinds):
    """One column for each operand. A kind is a PTX type, or a key of `integers.CONTROLS`."""
    if len(kinds) == 1:
        return (unary(kinds[0]),)
    # Signed and unsigned forms share operands, so that their answers can be read side by side.
    elements = [split(kind)[0] for kind in kinds]
    elements = [f"b{each[1:]}" if each[0] in "su" and each[1].isdigit() else each for each in elements]
    crossed = zip(_crossed(tuple(elements)), kinds, strict=True)
    return tuple(_pack(column, kind) if split(kind)[1] > 1 else column for column, kind in crossed)


@functools.cache
def by_warp(kind):
    """A column in which some warps agree, some but for one lane, and some not at all."""
    stream, edges, values = Stream(f"warp {kind}"), _edges(kind), []
    # Values that differ only in the top bit catch a comparison of half the width.
    flip = 1 if kind == "pred" else 1 << width(kind) - 1
    for common in edges[:2]:
        values += [common] * 32
        for odd in (0, 13, 31):
            values += [common ^ flip * (index == odd) for index in range(32)]
    for depth in (2, 3, 5, 20):
        values += [stream.pick(edges[:depth]) for _ in range(32)]
    return _column(kind, values + [_ordinary(kind, stream) for _ in range(ROWS - len(values))])
