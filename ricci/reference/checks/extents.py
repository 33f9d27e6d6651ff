"""The arrays and variables that a pointer can come from: the `Extent` of engine/checker.h."""

from __future__ import annotations

import bisect
import collections
import contextlib
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError
from ricci.ptx import demangling
from ricci.ptx.syntax import Name
from ricci.reference.checks import places
from ricci.reference.decoder.layout import NamedRegion
from ricci.reference.decoder.ops import Op
from ricci.reference.engine.enums import MAX_STRIDED_AXES, Space
from ricci.reference.linker.kernel import LinkedKernel
from ricci.reference.state.launch import LaunchState, LentArray

# NVIDIA's compilers put all local arrays into one variable, and reach each by adding its offset to one of these.
_DEPOT = ("%SP", "%SPL")


class Extent(NamedTuple):
    region: NamedRegion
    parameter: int = 0
    address: int = 0
    run_bytes: int = 0  # 0 if it has no gaps
    axes: tuple[tuple[int, int], ...] = ()


def encoded(extents: Iterable[Extent]) -> bytes:
    words: list[int] = []
    for (_, space, start, nbytes, _), parameter, address, run_bytes, axes in extents:
        words += space, start, nbytes, parameter, address, run_bytes or nbytes, len(axes)
        words += [number for axis in axes for number in axis] + [0, 0] * (MAX_STRIDED_AXES - len(axes))
    return array("Q", words).tobytes()


def of_variables(linked: LinkedKernel) -> dict[Op, Extent]:
    """The operations that take the address of a shared variable, or of one of the kernel's local arrays."""
    found: dict[Op, NamedRegion] = {}
    shared = {each.start: each._replace(name=demangling.readable(each.name)) for each in linked.shared}
    local = {each.start: each for each in linked.local if each.nbytes}
    in_depot: dict[Op, int] = {}
    for op in linked.ops[linked.entry :]:
        constant = linked.constants[~op.slots[-1]] if op.slots and op.slots[-1] < 0 else 0
        named = op.origin.operands[1] if len(op.origin.operands) > 1 else None
        if op.name == "in_own_block" and constant in shared:
            found[op] = shared[constant]
        elif op.name in ("move", "add") and op.slots[1] == linked.frame and op.origin.name.startswith(("mov", "cvta")):
            if constant in local:
                found[op] = local[constant]
        elif op.name == "add" and op.origin.name == "add.u64" and isinstance(named, Name) and named.name in _DEPOT:
            in_depot[op] = constant
    found |= _arrays_in_depot(linked, in_depot)
    return {op: Extent(region) for op, region in found.items()}


def _arrays_in_depot(linked: LinkedKernel, offsets: dict[Op, int]) -> Iterator[tuple[Op, NamedRegion]]:
    depot = linked.local[0] if linked.local else None
    edges = sorted({*offsets.values(), depot.nbytes}) if depot else []
    for op, offset in offsets.items():
        if depot and offset < depot.nbytes:
            nbytes = edges[bisect.bisect_right(edges, offset)] - offset
            name = f"the local array at offset {offset} of the frame"
            yield op, NamedRegion(name, Space.LOCAL, depot.start + offset, nbytes)


def of_arguments(state: LaunchState) -> list[Extent]:
    """The arrays are in the order of the parameters, which tells apart views that start at one address."""
    arrays: dict[int, list[Extent]] = collections.defaultdict(list)
    for lent in state.arrays:
        extent = _extent(lent, places.argument_name(state.linked, lent))
        arrays[extent.address].append(extent)
    parameters: dict[int, list[int]] = collections.defaultdict(list)
    for region, data in zip(state.linked.parameters, state.arguments, strict=False):
        for index, word in enumerate(array("Q", data[: len(data) // 8 * 8])):
            parameters[word].append(region.start + 8 * index)
    return [
        extent._replace(parameter=parameter)
        for address, found in arrays.items()
        if len(found) == len(parameters[address])  # or else one of them is a raw address
        for extent, parameter in zip(found, parameters[address], strict=True)
    ]


def _extent(lent: LentArray, label: str) -> Extent:
    region = NamedRegion(label, Space.GLOBAL, lent.start, lent.end - lent.start)
    found = None
    # A graph keeps the memory that it was given, but since then the array may have been closed, moved or resized.
    with contextlib.suppress(ArgumentError):
        found = find_array(lent.array, label) if lent.array is not None else None
    if found is None or found.strides is None or [found.address + end for end in found.span] != [lent.start, lent.end]:
        return Extent(region, address=lent.start)
    axes = sorted((abs(stride), length) for stride, length in zip(found.strides, found.shape, strict=True))
    axes = [(stride, length) for stride, length in axes if stride and length > 1]
    run = reach = region.nbytes - sum(stride * (length - 1) for stride, length in axes)
    gapped: list[tuple[int, int]] = []
    for stride, length in axes:
        if stride <= run and not gapped:
            run += stride * (length - 1)
        elif stride >= reach and len(gapped) < MAX_STRIDED_AXES:
            gapped.insert(0, (stride, length))
        else:  # its axes interleave, so only its ends are checked
            return Extent(region, address=found.address)
        reach += stride * (length - 1)
    return Extent(region, 0, found.address, run, tuple(gapped))
