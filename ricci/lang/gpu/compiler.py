"""Runs the back end's passes, and keeps their result on disk."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path

from ricci._base import cache
from ricci._base.wording import printable
from ricci._version import __version__
from ricci.lang.frontend.source import Span
from ricci.lang.gpu import explanation
from ricci.lang.gpu.column_sums import fold_column_sums
from ricci.lang.gpu.flatten import Target
from ricci.lang.gpu.fusion import Fusion
from ricci.lang.gpu.inlining import kept_values
from ricci.lang.gpu.kernels import assembly, transposes
from ricci.lang.gpu.lowering import lower
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import LAUNCHES, OpGraph
from ricci.lang.gpu.plan import WIDEST_ACCESS, Kernel, Launch, Operand, Plan, TensorMapLayout
from ricci.lang.gpu.prologues import fold_prologues
from ricci.lang.gpu.schedule import schedule
from ricci.lang.gpu.storage import Buffer, Storage
from ricci.lang.ir.listing import listing
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.collectives import all_sums
from ricci.lang.ir.ssa import Program
from ricci.ptx import builder

# A graph with branches costs the host about 3 us more to launch. They must take this many kernels off the longest
# chain, or just one if so much memory is in play that the GPU is slower than the host.
_WORTH_BRANCHING = 8
_BUSY_BYTES = 2 << 20
_ACROSS = "A kernel reads a large transposed array by single elements, which wastes most of each access."


def _operand(buffer: Buffer) -> Operand:
    return "argument" if buffer.kind == "number" else buffer.kind, buffer.position


def _suits_dependent_launches(fusion: Fusion) -> bool:
    """A matvec is so short that the gap before it counts, and it can fill that gap by loading its weights.

    The kernels of scans and externs would not wait for those before them.
    """
    groups = fusion.groups
    has_foreign = any(group.kind in LAUNCHES for group in groups)
    return fusion.machine.generation >= 90 and not has_foreign and sum(group.is_matvec for group in groups) > 1


class _Planner:
    """Plans a function and the bodies of its loops, which share their kernels."""

    def __init__(self, machine: Machine, announce: Callable[[Kernel, builder.Builder], object]) -> None:
        self.machine, self.announce = machine, announce
        self.kernels: list[Kernel] = []
        self.known: dict[Hashable, tuple[int, list[int]]] = {}  # each kernel's position, and its operands' alignments
        self.notes: dict[str, None] = {}

    def note(self, span: Span, text: str) -> None:
        self.notes[f"{explanation.line_of(span)}: {text}"] = None

    def function(self, program: Program, numbers: Collection[int], donated_outputs: Mapping[int, int]) -> Plan:
        sites = {node: at for at, node in enumerate(with_bodies(program))}
        finds_wrong_indices = bool(donated_outputs or all_sums(program.nodes))
        target = Target(self.machine, sites, finds_wrong_indices, lambda graph: self.plan(graph, {}, True), self.note)
        plan = self.plan(lower(program, target, numbers, donated_outputs), donated_outputs)
        return plan._replace(kernels=self.kernels, notes=list(self.notes))

    def plan(self, graph: OpGraph, donated_outputs: Mapping[int, int], is_body: bool = False) -> Plan:
        fusion = Fusion(kept_values(graph), self.machine, graph.index_checks)
        fold_prologues(fusion, graph)
        fold_column_sums(fusion)
        storage = Storage(graph, fusion, donated_outputs)
        storage.has_dependent_launches = is_chain = not is_body and _suits_dependent_launches(fusion)
        parts = {each: assembly.part_of(each, storage) for each in storage.fusion.groups if each.kind not in LAUNCHES}
        order = schedule(storage, lambda group: len(parts[group].parameters))
        scratch = [(offset, buffer.nbytes) for offset, buffer in zip(order.offsets, storage.scratch, strict=True)]
        alignments = [1 for op in graph.ops if op.kind in ("argument", "number")]
        plan = Plan([], [], [], scratch, order.arena_bytes, alignments, False, [], [])
        saved = len(order.packs) - order.longest_chain  # launches that branches take off the longest chain
        for pack, waits in zip(order.packs, order.waits, strict=True):
            lead = pack[0].anchor or pack[0].members[-1]
            lines, traffic = explanation.source_lines(pack, storage), explanation.traffic(pack, storage)
            if lead.kind in LAUNCHES:
                buffers = [storage.places[op].buffer for op in (*(ref.op for ref in lead.inputs), *pack[0].members)]
                operands, needs = list(map(_operand, buffers)), [WIDEST_ACCESS] * len(buffers)
                number = len(plan.loops) if lead.kind == "scan" else lead.attributes.node
                plan.launches.append(Launch(number, operands, waits, lines, lead.kind))
                if lead.kind == "scan":
                    plan.loops.append(lead.attributes)
            else:
                number, needs = self.kernel([parts[group] for group in pack], storage, is_chain and bool(plan.launches))
                operands = [_operand(buffer) for group in pack for buffer in parts[group].parameters]
                emitters = [assembly.emitter_of(group, storage) for group in pack]
                for group, emitter in zip(pack, emitters, strict=True):
                    is_across = not isinstance(emitter, transposes.Transposing) and transposes.reads_across(
                        group, storage
                    )
                    for text in (*emitter.notes, *[_ACROSS] * is_across):
                        self.note((group.anchor or group.members[-1]).span, text)
                maps = emitters[0].maps
                places = [("map", len(plan.maps) + at) for at in range(len(maps))]
                plan.maps.extend(TensorMapLayout(_operand(each.buffer), *each[1:]) for each in maps)
                plan.launches.append(Launch(number, operands + places, waits, lines, "kernel", *traffic))
            for (kind, position), alignment in zip(operands, needs, strict=True):
                if kind == "argument":
                    alignments[position] = max(alignments[position], alignment)
        return plan._replace(
            has_branches=not is_chain and saved >= (1 if order.arena_bytes >= _BUSY_BYTES else _WORTH_BRANCHING)
        )

    def kernel(self, parts: list[assembly.Part], storage: Storage, pdl: bool) -> tuple[int, list[int]]:
        """A plan's first kernel is never `pdl`, since earlier work may write what the plan only reads."""
        if (key := (pdl, *(part.pattern for part in parts))) not in self.known:
            name = f"{parts[0].group.kind}_{len(self.known)}"
            written = assembly.write(name, parts, storage)
            self.known[key] = len(self.known), written.alignments
            shape = written.blocks, written.threads, written.shared_bytes
            alignments = [1, *written.alignments, *[1] * written.signature.count("tensormap")]
            self.kernels.append(Kernel(name, written.code.text(), written.signature, *shape, alignments, pdl))
            self.announce(self.kernels[-1], written.code)
        return self.known[key]


@functools.cache
def _code_digest() -> str:
    """A hash of the package's Python code, which in a checkout may change while the version does not.

    It covers every file, since a list of those that shape a plan would go stale with the next import.
    """
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for source in sorted(package.rglob("*.py")):
        if source.is_file():  # an editor's lock may be a link to nothing
            digest.update(hashlib.sha256(source.read_bytes()).digest())
    return digest.hexdigest()


def cached_plan(
    program: Program,
    machine: Machine,
    numbers: Collection[int],
    donated_outputs: Mapping[int, int],
    announce: Callable[[Kernel], object],
) -> Plan:
    """Calls `announce` with each kernel as soon as it exists.

    `numbers` are the inputs that are passed by value. `donated_outputs` has the input that each result overwrites.
    """
    spans = {(node.span.file, node.span.line): node.span for node in with_bodies(program)}
    quoted = [span.line_text for span in spans.values()]
    options = sorted(numbers), sorted(donated_outputs.items()), tuple(machine)
    # The kernels' comments quote the source, so its lines are in the key too.
    key = cache.key_of("language", __version__, _code_digest(), list(listing(program)), quoted, options)
    if stored := cache.read(key):
        plan = Plan.from_bytes(stored)
        for kernel in plan.kernels:
            announce(kernel)
        return plan
    plan = _Planner(machine, lambda kernel, _: announce(kernel)).function(program, numbers, donated_outputs)
    cache.write(key, plan.to_bytes())
    return plan


def module_text(title: str, program: Program, machine: Machine) -> str:
    """One module with every kernel, under a list of the launches. Scalar arguments are passed by value."""
    inputs, codes = program.inputs, list[builder.Builder]()
    numbers = [position for position, node in enumerate(inputs) if not node.shape]
    plan = _Planner(machine, lambda _, code: codes.append(code)).function(program, numbers, {})
    lines = explanation.described(title, program, plan)
    heading = "".join(f"// {printable(line)}".rstrip() + "\n" for line in lines)
    return heading.encode("ascii", "backslashreplace").decode() + "\n" + builder.module_of(codes, machine.target)
