"""Lowers sums over the ranks. Kernels write a bucket's parts straight into it, and it is added up in place."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend import limits
from ricci.lang.gpu import operations
from ricci.lang.gpu.flatten import Flattener
from ricci.lang.gpu.operations import Ref
from ricci.lang.gpu.plan import WIDEST_ACCESS
from ricci.lang.ir.primitives.collectives import AllSum
from ricci.lang.ir.ssa import Node, Type

WRONG_INDICES = -1  # in place of a node's site, for the bucket that counts the ranks with a wrong index


def _starts(dtype: str, sizes: Sequence[int]) -> list[int]:
    """Of each part, and then the end."""
    unit = WIDEST_ACCESS // DTYPES[dtype].itemsize
    return list(itertools.accumulate((size + -size % unit for size in sizes), initial=0))


def _contents(nodes: Sequence[Node], site: int) -> tuple[str, list[int]]:
    return ("i32", [1]) if site == WRONG_INDICES else (nodes[site].dtype, [x.size for x in nodes[site].inputs])


def bucket_type(nodes: Sequence[Node], site: int) -> Type:
    dtype, sizes = _contents(nodes, site)
    return Type(dtype, (_starts(dtype, sizes)[-1],))


def part_position(site: int, number: int) -> int:
    """Among the buffers of the kind `bucket`. Each part has its own, so that like layers can share their kernels."""
    return site * limits.STEPS + number


def name_of_part(position: int) -> str:
    site, number = divmod(position, limits.STEPS)
    return "wrong indices" if site == WRONG_INDICES else f"bucket %{site}[{number}]"


def part_offsets(nodes: Sequence[Node], site: int) -> dict[int, int]:
    """In bytes from the bucket's start, by the parts' positions."""
    dtype, sizes = _contents(nodes, site)
    return {part_position(site, at): x * DTYPES[dtype].itemsize for at, x in enumerate(_starts(dtype, sizes)[:-1])}


def _summed(flat: Flattener, site: int, dtype: str, values: Sequence[Ref], sizes: Sequence[int]) -> list[Ref]:
    """It copies on the way in and out, which fuses, so that nothing else reads or keeps a place in the bucket."""
    parts = [
        flat.copy(x, size) if x.op.dtype == dtype else flat.map("cast", [x], dtype, size)
        for x, size in zip(values, sizes, strict=True)
    ]
    bucket, results = flat.add("all_sum", parts, dtype, 1, operations.Extern(site)), []
    for number, part in enumerate(parts):
        part.op.destination = flat.further_result(bucket, number, dtype, part.op.size)
        results.append(flat.copy(part.op.destination, part.op.size))
    return results


def lower(primitive: AllSum, flat: Flattener, node: Node) -> Ref:
    values, sizes = [flat[x] for x in node.inputs], [x.size for x in node.inputs]
    flat.results[node] = _summed(flat, flat.site, node.dtype, values, sizes)
    return flat.results[node][0]


def wrong_on_any_rank(flat: Flattener, all_sum: Node) -> Ref | None:
    """One rank's wrong index spoils every rank's sums. So all must report it, and keep their donated arrays."""
    if not (is_wrong := flat.any_wrong_index()):
        return None
    (count,) = _summed(flat, WRONG_INDICES, "i32", [is_wrong], [1])
    others = flat.map("where", [is_wrong, flat.constant(0, "i32", 1), count], "i32", 1)  # its own report says more
    flat.add("checked", [others], "i32", 1, operations.Check(1, flat.target.sites[all_sum])).op.is_kept = True
    return flat.map("cast", [count], "bool", 1)
