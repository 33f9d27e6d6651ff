"""Orders a function's blocks so that running the earliest lanes first makes diverged lanes meet again.

Compilers move rare paths to the end. Here every block follows those that lead to it, and a loop precedes its exits.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from ricci.reference.decoder.steps import Mark, Step

Node = TypeVar("Node", bound=Hashable)

_ENDS_A_BLOCK = ("jump", "jump_indirect", "exit")
_DEEPEST_LOOP = 16  # any order is correct, so deeper nests are not worth quadratic time


def cycles(roots: Iterable[Node], edges: Mapping[Node, Sequence[Node]], within: Collection[Node]) -> list[list[Node]]:
    """The strongly connected components that `roots` reach, last first, each starting with its way in."""
    found: list[list[Node]] = []
    number: dict[Node, int] = {}
    lowest: dict[Node, int] = {}  # only for nodes still on the stack
    stack: list[Node] = []
    for root in roots:
        path = [(root, iter(edges[root]), len(stack))] if root in within and root not in number else []
        while path:
            node, successors, height = path[-1]
            if node not in number:
                number[node] = lowest[node] = len(number)
                stack.append(node)
            fresh = next((each for each in successors if each in within and each not in number), None)
            if fresh is not None:
                path.append((fresh, iter(edges[fresh]), len(stack)))
                continue
            path.pop()
            lowest[node] = min(lowest[each] for each in (node, *edges[node]) if each in lowest)
            if lowest[node] == number[node]:
                found.append(stack[height:])
                for each in found[-1]:
                    del lowest[each]
                del stack[height:]
    return found


def in_flow_order(body: Sequence[Step | Mark]) -> list[Step | Mark]:
    """The same code, without what is unreachable. `body` starts with a mark and cannot run off its end."""
    blocks = _split(body)
    following = dict(itertools.pairwise(blocks))
    falls_to = {head: following[head] for head, steps in blocks.items() if not steps or _may_continue(steps[-1])}
    edges = {
        head: [*(_target(steps[-1]) if steps else ()), *([falls_to[head]] if head in falls_to else ())]
        for head, steps in blocks.items()
    }
    order: list[Mark] = []
    pending = [(loop, 0) for loop in cycles([next(iter(blocks))], edges, blocks)]
    while pending:
        (head, *rest), depth = pending.pop()
        if depth < _DEEPEST_LOOP:
            order.append(head)
            pending += [(loop, depth + 1) for loop in cycles(edges[head], edges, set(rest))]
        else:
            order += [head, *rest]
    origin = next(step.origin for step in body if isinstance(step, Step))
    result: list[Step | Mark] = []
    for head, after in itertools.zip_longest(order, order[1:]):
        result += [head, *blocks[head]]
        if falls_to.get(head, after) is not after:
            result.append(Step("jump", (), (falls_to[head],), blocks[head][-1].origin if blocks[head] else origin))
    return result


def _split(body: Sequence[Step | Mark]) -> dict[Mark, list[Step]]:
    blocks: dict[Mark, list[Step]] = {}
    current: list[Step] = []
    for item in body:
        if isinstance(item, Mark):
            current = blocks[item] = []
            continue
        if current and current[-1].name in _ENDS_A_BLOCK and not current[-1].returns_to:
            current = blocks[Mark()] = []
        current.append(item)
    return blocks


def _may_continue(step: Step) -> bool:
    return step.name not in _ENDS_A_BLOCK or step.guard is not None or step.returns_to is not None


def _target(step: Step) -> list[Mark]:
    return [each for each in step.facts if isinstance(each, Mark)] if not step.returns_to else []
