"""What `function.explain` and `ricci emit` say of a plan: its launches, their source and their bytes."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator

from ricci._base.wording import counted
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.source import Span
from ricci.lang.gpu.collectives import bucket_type, name_of_part
from ricci.lang.gpu.operations import Op
from ricci.lang.gpu.plan import Kernel, Plan
from ricci.lang.gpu.schedule import Pack
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.unrolling import count_launches
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.effects import Extern
from ricci.lang.ir.primitives.sources import label_of
from ricci.lang.ir.ssa import Node, Program


def line_of(span: Span) -> str:
    return f"{span.file.name}:{span.line}"


def _computed(pack: Pack, storage: Storage) -> list[Op]:
    """The members, and all that is inlined into them."""
    found = dict.fromkeys(op for group in pack for op in group.computed)
    unvisited = list(found)
    while unvisited:
        inlined = [ref.op for ref in unvisited.pop().inputs if ref.op not in storage.fusion.kept]
        unvisited += [op for op in inlined if op not in found]
        found |= dict.fromkeys(inlined)
    return list(found)


def source_lines(pack: Pack, storage: Storage) -> list[str]:
    lines: dict[str, set[int]] = collections.defaultdict(set)
    for op in _computed(pack, storage):
        if op.inputs:
            lines[op.span.file.name].add(op.span.line)
    return [f"{name}:{','.join(map(str, sorted(numbers)))}" for name, numbers in lines.items()]


def traffic(pack: Pack, storage: Storage) -> tuple[int, int]:
    """The bytes that a launch reads and writes. Slices and lookups count only for the part that they touch."""
    touched: dict[Op, dict[object, int]] = collections.defaultdict(dict)
    for op in _computed(pack, storage):
        for at, ref in enumerate(op.inputs):
            sizes = [math.prod(extent for extent, stride in view.axes if stride) for view in ref.views]
            is_table = (op.kind, at) in (("gather", 0), ("update", 2))
            touched[ref.op][ref.views] = min([op.domain if is_table else ref.op.size, *sizes])
    sources = {op for group in pack for op in group.sources}
    stored = [op for group in pack for op in group.members if op in storage.places]
    return (
        sum(min(sum(touched[op].values()), op.size) * DTYPES[op.dtype].itemsize for op in sources),
        sum(min(op.size, op.domain) * DTYPES[op.dtype].itemsize for op in stored),
    )


def _listed(plan: Plan, kernels: list[Kernel], nodes: list[Node], labels: list[str]) -> Iterator[str]:
    """Each launch with its arguments, and what it waits for."""

    def spelled(kind: str, position: int) -> str:
        if kind == "scratch":
            return f"arena+{plan.scratch[position][0]}"
        if kind == "bucket":
            return name_of_part(position)
        if kind == "argument" and labels:
            return labels[position]
        return f"{kind} {position}" if kind in ("argument", "result", "map") else kind

    for number, launch in enumerate(plan.launches):
        after = f", after {', '.join(map(str, launch.waits))}" if launch.waits else ""
        moved = f"; reads {launch.bytes_read:,} bytes, and writes {launch.bytes_written:,}"
        yield from ("", f"{number}: {', '.join(launch.lines)}{after}{moved if launch.kind == 'kernel' else ''}")
        operands = ", ".join(itertools.starmap(spelled, launch.operands))
        if launch.kind == "scan":
            loop = plan.loops[launch.kernel]
            yield f"    scan({operands}), with {counted(loop.turns, 'turn')} of:"
            yield from (f"        {line}" for line in _listed(loop.body, kernels, nodes, []))
        elif launch.kind == "extern":
            extern = nodes[launch.kernel].primitive
            assert isinstance(extern, Extern)
            yield f"    extern {extern.function}({operands})"
        elif launch.kind == "all_sum":
            bucket = spelled(*launch.operands[0]).removesuffix("[0]")
            yield f"    all_sum({bucket}), of {bucket_type(nodes, launch.kernel)}"
        else:
            kernel = kernels[launch.kernel]
            shared = f", shared={kernel.shared_bytes}" if kernel.shared_bytes else ""
            pdl = ", pdl" if kernel.pdl else ""
            yield f"    {kernel.name}[{kernel.blocks}, {kernel.threads}{shared}{pdl}](arena, {operands})"


def described(title: str, program: Program, plan: Plan) -> list[str]:
    summary = f"{counted(count_launches(plan), 'launch', 'launches')} of {counted(len(plan.kernels), 'kernel')}"
    notes = ["", "Off the fast paths:", *(f"    {note}" for note in plan.notes)] if plan.notes else []
    launches = _listed(plan, plan.kernels, with_bodies(program), list(map(label_of, program.inputs)))
    return [f"{title}: {summary}, with an arena of {plan.arena_bytes:,} bytes.", *notes, *launches]
