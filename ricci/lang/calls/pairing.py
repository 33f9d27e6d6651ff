"""Decides which result is the new value of each donated argument.

Results pair with arguments of the same form, whole structs before their fields, and keep their order. Where that leaves
a choice, what each result is computed from decides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ricci.lang.ir.primitives.effects import Print
from ricci.lang.ir.primitives.elementwise import Add, Cast, Divide, Maximum, Minimum, Multiply, Subtract, Where
from ricci.lang.ir.primitives.layout import Reshape
from ricci.lang.ir.primitives.sources import Input
from ricci.lang.ir.ssa import Node, Program

_ADDITIVE = Add, Subtract, Where, Cast, Maximum, Minimum, Reshape
_SCALING = Multiply, Divide
Score = tuple[int, int, int, int]


class _Part(NamedTuple):
    """An array, or a nest of them, among the arguments or the results."""

    form: Hashable
    height: int
    positions: tuple[int, ...]
    parts: tuple[_Part, ...] = ()


def donated_outputs(
    program: Program, arguments: Sequence[Any], results: Any, numbers: Collection[int], donated: Collection[int]
) -> dict[int, int]:
    """The donated input that each output is written into, by their positions.

    `arguments` and `results` are nests of those positions. `numbers` are the inputs that are passed by value.
    """
    donors = {position for position in donated if position not in numbers}
    if not donors:
        return {}
    dependencies = _Dependencies(program, numbers, donors)
    given, made = [_part(each, program.inputs) for each in arguments], [_part(results, program.outputs)]
    pairs: dict[int, int] = {}
    for height in range(max(part.height for part in (*given, *made)), -1, -1):
        by_form: defaultdict[Hashable, tuple[list[_Part], list[_Part]]] = defaultdict(lambda: ([], []))
        for side, parts in enumerate((given, made)):
            for part in parts:
                if part.height == height and not (side == 0 and all(at in numbers for at in part.positions)):
                    by_form[part.form][side].append(part)
        taken: set[int] = set()
        for olds, news in by_form.values():
            for old, new in dependencies.align(olds, news):
                pairs.update(zip(new.positions, old.positions, strict=True))
                taken |= {id(old), id(new)}
        given, made = (list(_split(parts, height, taken)) for parts in (given, made))
    return _with_leftovers(program, {output: at for output, at in pairs.items() if at in donors}, donors)


def _part(nest: Any, nodes: Sequence[Node]) -> _Part:
    if isinstance(nest, int):
        return _Part((nodes[nest].dtype, nodes[nest].shape), 0, (nest,))
    names = sorted(nest) if isinstance(nest, dict) else range(len(nest))
    parts = tuple(_part(nest[name], nodes) for name in names)
    form = tuple(zip(names, (part.form for part in parts), strict=True))
    positions = tuple(position for part in parts for position in part.positions)
    in_order = tuple(sorted(parts, key=lambda part: min(part.positions, default=0)))
    return _Part(form, 1 + max((part.height for part in parts), default=0), positions, in_order)


def _split(parts: list[_Part], height: int, taken: set[int]) -> Iterator[_Part]:
    for part in parts:
        if id(part) not in taken:
            yield from part.parts if part.height == height else (part,)


def _with_leftovers(program: Program, pairs: dict[int, int], donors: set[int]) -> dict[int, int]:
    """A donated array that has no new value of its own still saves the memory of some other result."""
    spare: defaultdict[Hashable, list[int]] = defaultdict(list)
    for position in sorted(donors - set(pairs.values()), reverse=True):
        spare[program.inputs[position].dtype, program.inputs[position].shape].append(position)
    for output, node in enumerate(program.outputs):
        if output not in pairs and not node.is_a(Print) and spare[node.dtype, node.shape]:
            pairs[output] = spare[node.dtype, node.shape].pop()
    return pairs


class _Dependencies:
    """Knows, as a bit for each input, what each output depends on and what it is an update of.

    A value is an update of another if it is that one scaled, with something added or taken away.
    """

    def __init__(self, program: Program, numbers: Collection[int], donors: set[int]) -> None:
        self.donors = donors
        sources: dict[Node, int] = {}
        updated: dict[Node, int] = {}
        for position, node in enumerate(program.nodes):
            is_array = node.is_a(Input) and position not in numbers
            sources[node] = updated[node] = 1 << position if is_array else 0
            varying = [each for each in node.inputs if sources[each] and each.size == node.size]
            passes_on = node.is_a(*_ADDITIVE) or (node.is_a(*_SCALING) and len(varying) == 1)
            for each in node.inputs:
                sources[node] |= sources[each]
            for each in node.inputs[:1] if node.is_a(Subtract) else node.inputs:
                updated[node] |= updated[each] if passes_on and each in varying else 0
        self.sources, self.updated = ([table[node] for node in program.outputs] for table in (sources, updated))

    def align(self, olds: list[_Part], news: list[_Part]) -> list[tuple[_Part, _Part]]:
        """The best pairs that keep the order of both lists. Of equally good ones, the earliest."""
        is_donated = [not self.donors.isdisjoint(old.positions) for old in olds]
        if len(olds) == len(news) and (all(is_donated) or (len(olds) == 1 and olds[0].height)):
            return list(zip(olds, news, strict=True))
        links = [[self._links(old, new) for new in news] for old in olds]
        nothing: tuple[Score, Any] = (0, 0, 0, 0), None
        below = [nothing] * (len(news) + 1)  # the best score, and its chain of pairs, from the next argument on
        for row in reversed(range(len(olds))):
            best, is_sole = [nothing] * (len(news) + 1), sum(depends for _, depends in links[row]) == 1
            for column in reversed(range(len(news))):
                updates, depends = links[row][column]
                (a, b, c, d), rest = below[column + 1]
                paired = (a + updates, b + 1, c + is_sole, d + is_donated[row]), (olds[row], news[column], rest)
                best[column] = max(
                    [*([paired] if depends else []), best[column + 1], below[column]], key=lambda each: each[0]
                )
            below = best
        chosen, chain = [], below[0][1]
        while chain:
            old, new, chain = chain
            chosen.append((old, new))
        return chosen

    def _links(self, old: _Part, new: _Part) -> tuple[bool, bool]:
        pairs = list(zip(old.positions, new.positions, strict=True))
        return (
            any(self.updated[output] >> at & 1 for at, output in pairs),
            any(self.sources[output] >> at & 1 for at, output in pairs),
        )
