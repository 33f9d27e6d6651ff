"""Drops the results of scans that nothing reads, with all that only those need."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence

from ricci.lang.ir.builder import Builder
from ricci.lang.ir.primitives.base import Result
from ricci.lang.ir.primitives.scan import Scan
from ricci.lang.ir.ssa import Node, Program


def _needed(program: Program, outputs: Collection[int]) -> dict[Node, set[int]]:
    """The nodes that those outputs need, each with the results that are read."""
    needed: dict[Node, set[int]] = collections.defaultdict(set)
    for at in outputs:
        needed[program.outputs[at]].add(0)
    for node in (node for node in reversed(program.nodes) if node in needed):
        inputs: Sequence[Node] = node.inputs
        if isinstance(node.primitive, Scan):
            inputs = [node.inputs[at] for at in _kept(node.primitive, needed[node])[0]]
        for x in inputs:
            needed[x].add(node.primitive.index if isinstance(node.primitive, Result) else 0)
    return needed


def _kept(scan: Scan, results: set[int]) -> tuple[list[int], list[int]]:
    """The inputs and the results to keep. A carried value is kept if a turn reads it."""
    needed = _needed(scan.body, results)
    inputs = {at for at, x in enumerate(scan.body.inputs) if x in needed}
    if more := {at for at in inputs if at < scan.carried} - results:
        return _kept(scan, results | more)
    return sorted(inputs | {at for at in results if at < scan.carried}), sorted(results)


def _restricted(program: Program, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
    builder, needed = Builder(program.nodes[0].span), _needed(program, outputs)
    new: dict[Node, Node] = {}
    places: dict[Node, list[int]] = {}  # for each scan, the old indices of its results
    for position, node in enumerate(program.inputs[at] for at in inputs):
        builder.span = node.span
        new[node] = builder.add(dataclasses.replace(node.primitive, position=position))  # type: ignore[call-arg]
    for node in (node for node in program.nodes[len(program.inputs) :] if node in needed):
        builder.span, primitive = node.span, node.primitive
        if isinstance(primitive, Scan):
            kept, places[node] = _kept(primitive, needed[node])
            carried, scanned, _ = (
                len(set(part).intersection(kept)) for part in primitive.split(range(len(node.inputs)))
            )
            body = _restricted(primitive.body, kept, places[node])
            smaller = dataclasses.replace(primitive, body=body, carried=carried, scanned=scanned)
            new[node] = builder.add(smaller, *(new[node.inputs[at]] for at in kept))
        elif isinstance(primitive, Result) and node.inputs[0] in places:
            new[node] = builder.result(new[node.inputs[0]], places[node.inputs[0]].index(primitive.index))
        else:
            new[node] = builder.add(primitive, *(new[x] for x in node.inputs))
    return builder.finish([new[program.outputs[at]] for at in outputs])


def pruned(program: Program) -> Program:
    if not any(node.is_a(Scan) for node in program.nodes):
        return program
    return _restricted(program, range(len(program.inputs)), range(len(program.outputs)))
