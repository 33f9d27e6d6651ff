"""Runs the back end's passes, and keeps their result on disk."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Collection, Hashable, Mapping
from pathlib import Path

from ricci._base import cache
from ricci._base.wording import counted, printable
from ricci._version import __version__
from ricci.lang.gpu.fusion import Fusion
from ricci.lang.gpu.inlining import kept_values
from ricci.lang.gpu.kernels import assembly
from ricci.lang.gpu.lowering import lower
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.plan import Kernel, Launch, Operand, Plan, TensorMapLayout
from ricci.lang.gpu.schedule import schedule
from ricci.lang.gpu.storage import Buffer, Storage
from ricci.lang.ir.listing import listing
from ricci.lang.ir.primitives.sources import label_of
from ricci.lang.ir.ssa import Program
from ricci.ptx import builder

# A graph with branches costs the host about 3 us more to launch. They must take this many kernels off the longest
# chain, or just one if so much memory is in play that the GPU is slower than the host.
_WORTH_BRANCHING = 8
_BUSY_BYTES = 2 << 20


def _operand(buffer: Buffer) -> Operand:
    return "argument" if buffer.kind == "number" else buffer.kind, buffer.position


def _plan(
    program: Program,
    machine: Machine,
    numbers: Collection[int],
    donated_outputs: Mapping[int, int],
    announce: Callable[[Kernel, builder.Builder], object],
) -> Plan:
    graph = lower(program, machine, numbers, donated_outputs)
    storage = Storage(graph, Fusion(kept_values(graph), machine, graph.index_checks), donated_outputs)
    parts = {group: assembly.part_of(group, storage) for group in storage.fusion.groups}
    order = schedule(storage, lambda group: len(parts[group].parameters))
    scratch = [(offset, buffer.nbytes) for offset, buffer in zip(order.offsets, storage.scratch, strict=True)]
    has_branches = len(order.packs) - order.longest_chain >= (
        1 if order.arena_bytes >= _BUSY_BYTES else _WORTH_BRANCHING
    )
    plan = Plan([], [], [], scratch, order.arena_bytes, [1] * len(program.inputs), has_branches)

    known: dict[Hashable, tuple[int, list[int]]] = {}
    for pack, waits in zip(order.packs, order.waits, strict=True):
        lead, key = pack[0], tuple(parts[group].pattern for group in pack)
        if key not in known:
            name = f"{lead.kind}_{len(known)}"
            written = assembly.write(name, [parts[group] for group in pack], storage)
            known[key] = len(known), written.alignments
            shape = written.blocks, written.threads, written.shared_bytes
            plan.kernels.append(Kernel(name, written.code.text(), written.signature, *shape))
            announce(plan.kernels[-1], written.code)
        operands = [_operand(buffer) for group in pack for buffer in parts[group].parameters]
        for (kind, position), alignment in zip(operands, known[key][1], strict=True):
            if kind == "argument":
                plan.alignments[position] = max(plan.alignments[position], alignment)
        for buffer, offset, *layout in assembly.emitter_of(lead, storage).maps:
            operands.append(("map", len(plan.maps)))
            plan.maps.append(TensorMapLayout(_operand(buffer), offset, *map(list, layout)))
        plan.launches.append(Launch(known[key][0], operands, waits, str((lead.anchor or lead.members[-1]).span)))
    return plan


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
    quoted = [
        span.line_text for span in {(node.span.file, node.span.line): node.span for node in program.nodes}.values()
    ]
    options = sorted(numbers), sorted(donated_outputs.items()), tuple(machine)
    # The kernels' comments quote the source, so its lines are in the key too.
    key = cache.key_of("language", __version__, _code_digest(), list(listing(program)), quoted, options)
    if stored := cache.read(key):
        plan = Plan.from_bytes(stored)
        for kernel in plan.kernels:
            announce(kernel)
        return plan
    plan = _plan(program, machine, numbers, donated_outputs, lambda kernel, _: announce(kernel))
    cache.write(key, plan.to_bytes())
    return plan


def module_text(title: str, program: Program, machine: Machine) -> str:
    """One module with every kernel, under a list of the launches. Scalar arguments are passed by value."""
    inputs, codes = program.inputs, list[builder.Builder]()
    numbers = [position for position, node in enumerate(inputs) if not node.shape]
    plan = _plan(program, machine, numbers, {}, lambda _, code: codes.append(code))

    def spelled(operand: Operand) -> str:
        kind, position = operand
        if kind == "scratch":
            return f"arena+{plan.scratch[position][0]}"
        if kind == "argument":
            return label_of(inputs[position])
        return f"{kind} {position}" if kind in ("result", "map") else kind

    summary = f"{counted(len(plan.launches), 'launch', 'launches')} of {counted(len(plan.kernels), 'kernel')}"
    lines = [f"{title}: {summary}, with an arena of {plan.arena_bytes:,} bytes."]
    for number, launch in enumerate(plan.launches):
        kernel = plan.kernels[launch.kernel]
        shared = f", shared={kernel.shared_bytes}" if kernel.shared_bytes else ""
        shape = f"{kernel.blocks}, {kernel.threads}{shared}"
        after = f", after {', '.join(map(str, launch.waits))}" if launch.waits else ""
        lines += ["", f"{number}: {launch.line}{after}"]
        lines.append(f"    {kernel.name}[{shape}](arena, {', '.join(map(spelled, launch.operands))})")
    heading = "".join(f"// {printable(line)}".rstrip() + "\n" for line in lines)
    return heading.encode("ascii", "backslashreplace").decode() + "\n" + builder.module_of(codes, machine.target)
