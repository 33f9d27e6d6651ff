"""Orders a function's basic blocks so that running the earliest lanes first makes diverged lanes meet again.

Compilers move rare paths to the end. Here every block follows those that lead to it, and a loop precedes its exits.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from ricci.reference.decoder.ops import JumpTarget, Op

Node = TypeVar("Node", bound=Hashable)

_ENDS_A_BLOCK = ("jump", "jump_indirect", "exit")
_MAX_LOOP_DEPTH = 16  # any order is correct, so deeper nests are not worth quadratic time


def strongly_connected_components(
    roots: Iterable[Node], edges: Mapping[Node, Sequence[Node]], within: Collection[Node]
) -> list[list[Node]]:
    """Those that `roots` reach, in reverse topological order. Each starts with the node by which it is entered."""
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


def in_flow_order(body: Sequence[Op | JumpTarget]) -> list[Op | JumpTarget]:
    """The same code, without what is unreachable. `body` starts with a jump target and cannot run off its end."""
    blocks = _split(body)
    following = dict(itertools.pairwise(blocks))
    falls_to = {head: following[head] for head, ops in blocks.items() if not ops or _may_continue(ops[-1])}
    edges = {
        head: [*(_target(ops[-1]) if ops else ()), *([falls_to[head]] if head in falls_to else ())]
        for head, ops in blocks.items()
    }
    order: list[JumpTarget] = []
    pending = [(loop, 0) for loop in strongly_connected_components([next(iter(blocks))], edges, blocks)]
    while pending:
        (head, *rest), depth = pending.pop()
        if depth < _MAX_LOOP_DEPTH:
            order.append(head)
            pending += [(loop, depth + 1) for loop in strongly_connected_components(edges[head], edges, set(rest))]
        else:
            order += [head, *rest]
    origin = next(op.origin for op in body if isinstance(op, Op))
    result: list[Op | JumpTarget] = []
    for head, after in itertools.zip_longest(order, order[1:]):
        result += [head, *blocks[head]]
        if falls_to.get(head, after) is not after:
            result.append(Op("jump", (), (falls_to[head],), blocks[head][-1].origin if blocks[head] else origin))
    return result


def _split(body: Sequence[Op | JumpTarget]) -> dict[JumpTarget, list[Op]]:
    blocks: dict[JumpTarget, list[Op]] = {}
    current: list[Op] = []
    for item in body:
        if isinstance(item, JumpTarget):
            current = blocks[item] = []
            continue
        if current and current[-1].name in _ENDS_A_BLOCK and not current[-1].returns_to:
            current = blocks[JumpTarget()] = []
        current.append(item)
    return blocks


def _may_continue(op: Op) -> bool:
    return op.name not in _ENDS_A_BLOCK or op.guard is not None or op.returns_to is not None


def _target(op: Op) -> list[JumpTarget]:
    return [each for each in op.immediates if isinstance(each, JumpTarget)] if not op.returns_to else []
