"""Makes one kernel of the groups in a pack. Groups that differ only in their buffers share their code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.kernels import (
    attention,
    column_sums,
    hopper,
    long_rows,
    matmul,
    matvec,
    ordering,
    segment_sum,
    sweeps,
    transposes,
)
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.operations import Op
from ricci.lang.gpu.plan import WIDEST_ACCESS
from ricci.lang.gpu.storage import Buffer, Storage
from ricci.ptx.builder import Address, Builder, Register, Symbol

_MAP_BYTES = 128
_BY_VALUE = {"f32": ("f32", "f32"), "s32": ("s32", "i32"), "pred": ("s32", "i32"), "s64": ("s64", "i64")}
_SWEEPS: dict[str, type[sweeps.Elements]] = {"map": sweeps.Elements, "scatter": sweeps.Scatter, "update": sweeps.Update}
_MATMULS: dict[str, Callable[[Group, Storage], Emitter]] = {
    "mma": matmul.MmaMatmul,
    "wgmma": hopper.WgmmaMatmul,
    "matvec": matvec.Matvec,
}
# The kernels that need only their group, by `Group.kind`.
_EMITTERS: dict[str, Callable[[Group], Emitter]] = {
    "rows": sweeps.Rows,
    "prefix": ordering.Prefix,
    "merge": ordering.Merge,
    "select": ordering.Select,
    "segment_sum": segment_sum.SegmentSum,
}


class Part(NamedTuple):
    group: Group
    pattern: Hashable  # equal for two groups exactly if they can share their code
    parameters: dict[Buffer, tuple[str, str]]  # each with its type in PTX, and in a signature


class Written(NamedTuple):
    code: Builder
    signature: str
    blocks: int
    threads: int
    shared_bytes: int
    alignments: list[int]  # for each parameter of each part


def part_of(group: Group, storage: Storage) -> Part:
    numbers: dict[Op, int] = {}
    buffers: dict[Buffer, int] = {}
    parameters: dict[Buffer, tuple[str, str]] = {}
    pattern: list[Hashable] = []
    written = storage.written(group)

    def note(buffer: Buffer, dtype: str) -> int:
        if buffer.kind in ("number", "serial"):
            parameters[buffer] = _BY_VALUE[DTYPES[dtype].register]
        else:
            parameters[buffer] = "u64", "void*" if buffer in written or buffer.kind == "faults" else "const void*"
        return buffers.setdefault(buffer, len(buffers))

    def visit(op: Op) -> int:
        if op not in numbers:
            key: Hashable = None
            if op in storage.fusion.kept and op not in group.computed:
                key = "loaded"
            elif op.kind != "number":
                key = op.kind, repr(op.attributes), tuple((visit(ref.op), ref.views) for ref in op.inputs)
            if op.kind == "checked" and key != "loaded":
                note(storage.faults, "i32")
                note(storage.serial, "i32")
            place = storage.places.get(op)
            numbers[op] = len(pattern)
            pattern.append((key, op.dtype, op.size, place and (note(place.buffer, op.dtype), place.views)))
        return numbers[op]

    members = tuple(map(visit, group.members))
    constants = storage.has_dependent_launches and tuple(map(storage.is_constant, buffers))
    return Part(group, (members, tuple(pattern), constants), parameters)


def emitter_of(group: Group, storage: Storage) -> Emitter:
    if group.anchor and group.kind == "matmul":
        return _MATMULS[group.anchor.attributes.kernel](group, storage)
    if group.column_sums:
        return column_sums.RowsAndColumns(group)
    if long_rows.suits(group, storage.fusion.machine):
        return long_rows.LongRows(group)
    if group.kind == "map" and (matrix := transposes.matrix_across(group, storage)):
        return transposes.Transposing(group, *matrix)
    if group.kind in _SWEEPS:
        return _SWEEPS[group.kind](group, storage.fusion.machine)
    if group.kind in attention.EMITTERS:
        return attention.EMITTERS[group.kind](group, storage)
    return _EMITTERS[group.kind](group)


def write(name: str, parts: Sequence[Part], storage: Storage) -> Written:
    """The first parameter is the arena, which is there to be ordered and kept alive. Tensor maps come last."""
    firsts: dict[Hashable, tuple[Part, Emitter]] = {}
    for part in parts:
        if part.pattern not in firsts:
            firsts[part.pattern] = part, emitter_of(part.group, storage)
    lead = firsts[parts[0].pattern][1]
    code = Builder(name, storage.fusion.machine.target, lead.threads, lead.resident_blocks)
    memory = code.shared("shared", None, 1024)
    code.parameter("arena", "u64")
    symbols = [[code.parameter(_name(*each), each[1][0]) for each in part.parameters.items()] for part in parts]
    lead.map_parameters = tuple(code.struct_parameter("tiles", _MAP_BYTES, 64) for _ in lead.maps)
    block, thread = code.special("ctaid.x", "block"), code.special("tid.x", "thread")

    # Each part has a run of the blocks.
    registers = {
        pattern: [code.register(each[1][0], _name(*each)) for each in part.parameters.items()]
        for pattern, (part, _) in firsts.items()
    }
    labels = {pattern: code.label(part.group.kind) for pattern, (part, _) in firsts.items()} if parts[1:] else {}
    for part, own in zip(parts, symbols, strict=True):
        blocks = firsts[part.pattern][1].blocks
        with contextlib.nullcontext() if part is parts[-1] else code.if_(code.compute("setp.lt.u32", block, blocks)):
            _load_parameters(code, registers[part.pattern], own)
            if labels:
                code.emit("bra", labels[part.pattern])
        if part is not parts[-1]:
            code.emit("sub.u32", block, block, blocks)

    scopes = {}
    for pattern, (part, emitter) in firsts.items():
        if labels:
            code.place(labels[pattern])
        parameters = dict(zip(part.parameters, registers[pattern], strict=True))
        scopes[pattern] = scope = Scope(code, storage, part.group, parameters, memory)
        scope.alignments |= {layout.buffer: WIDEST_ACCESS for layout in emitter.maps}
        if storage.has_dependent_launches:
            code.emit("griddepcontrol.launch_dependents")
        if not emitter.starts_early:
            scope.wait_for_earlier_kernels()
        emitter.write(scope, scope.variable(block, emitter.blocks), scope.variable(thread, emitter.threads))
        if len(scopes) < len(firsts):
            code.emit("ret")
    types = [
        "void*",
        *(type for part in parts for _, type in part.parameters.values()),
        *["const tensormap"] * len(lead.maps),
    ]
    return Written(
        code,
        ", ".join(types),
        sum(firsts[part.pattern][1].blocks for part in parts),
        lead.threads,
        max(scope.shared_bytes for scope in scopes.values()),
        [scopes[part.pattern].alignments.get(each, 1) for part in parts for each in scopes[part.pattern].parameters],
    )


def _name(buffer: Buffer, types: tuple[str, str]) -> str:
    return (
        buffer.kind if buffer.kind in ("number", "faults", "serial") else "source" if "const" in types[1] else "target"
    )


def _load_parameters(code: Builder, registers: Sequence[Register], symbols: Sequence[Symbol]) -> None:
    for register, symbol in zip(registers, symbols, strict=True):
        code.emit(f"ld.param.{register.type.name}", register, Address(symbol))
