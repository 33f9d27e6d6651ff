"""Names the lines, threads and memory that a report speaks of."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Iterator

from ricci._base.wording import counted
from ricci.ptx import demangling
from ricci.ptx.bodies import Unit
from ricci.ptx.image import Dims
from ricci.ptx.syntax import Location
from ricci.reference.decoder.layout import NamedRegion
from ricci.reference.decoder.ops import Op
from ricci.reference.engine import allocations
from ricci.reference.engine.enums import Space
from ricci.reference.linker.kernel import LinkedKernel
from ricci.reference.shape import Shape
from ricci.reference.state import heap
from ricci.reference.state.launch import LaunchState, LentArray

SPACE_NAMES = {Space.SHARED: "shared", Space.LOCAL: "local", Space.CONST: "constant", Space.PARAM: "parameter"}
_NEAR = 1 << 20  # a report names memory other than an argument only within this distance of the address
_NULL_PAGE = 1 << 16
# A caller that allocates by itself may set this, to name the allocation at or nearest to a global address.
name_memory: Callable[[int], NamedRegion | None] | None = None


def kernel_name(linked: LinkedKernel) -> str:
    return demangling.readable(linked.function.name)


def argument_name(linked: LinkedKernel, array: LentArray) -> str:
    return array.label.removeprefix(f"{kernel_name(linked)}, ")


def place(unit: Unit, op: Op) -> str:
    def source(location: Location) -> str:
        name = source_name(unit, location)
        return f"{name}:{location.line}" if location.line else name  # line 0 is code that belongs to no one line

    location = op.origin.location
    if location is None:
        return f"PTX line {op.origin.line}"
    inlined = f", inlined at {source(location.inlined_at)}" if location.inlined_at else ""
    return f"PTX line {op.origin.line} ({source(location)}{inlined})"


def users_location(op: Op) -> Location | None:
    """Its source line, or if that is in a header, the line of the kernel that it was inlined at."""
    location = op.origin.location
    return (
        location.inlined_at
        if location and location.inlined_at and location.inlined_at.file != location.file
        else location
    )


def source_name(unit: Unit, location: Location) -> str:
    return file_name(unit.files().get(location.file, f"file {location.file}"))


def file_name(path: str) -> str:
    """The path to show. For a source that was only in memory, it drops the directory that the compiler made up."""
    directory, name = os.path.split(path)
    if not os.path.exists(path) and (name.startswith("<") or os.path.isdir(directory)):
        path = name
    return path if path.isprintable() else repr(path)


def coordinates(linear: int, extents: Dims) -> Dims:
    width, height, _ = extents
    return linear % width, linear // width % height, linear // width // height


def block_index(shape: Shape, serial: int) -> Dims:
    """The index of the block that the scheduler starts in this place."""
    cluster = shape.cluster or (1, 1, 1)
    number, rank = divmod(serial, math.prod(cluster))
    x, y, z = map(operator.floordiv, shape.grid, cluster)
    corner = map(operator.mul, coordinates(number, (x, y, z)), cluster)
    x, y, z = map(operator.add, corner, coordinates(rank, cluster))
    return x, y, z


def describe_address(state: LaunchState, space: Space, address: int, nbytes: int) -> str:
    """Where an address lies, relative to the nearest thing that has a name."""
    if space != Space.GLOBAL:
        return relative(address, nbytes, list(_variables(state, space))) or "of which the kernel has none"
    arguments = list(_arguments(state))
    if name_memory and (named := name_memory(address)):
        arguments = [named]
    others = [each for each in _others(state, address) if _distance(address, nbytes, each) < _NEAR]
    is_valid = state.snapshot.holding(address)
    if arguments and min(_distance(address, nbytes, each) for each in arguments) < _NEAR:
        others = [each for each in others if not each.name.startswith("an array") or is_valid]
    nearest = relative(address, nbytes, arguments + others) or "near no array"
    return f"through a null pointer; it is {nearest}" if address < _NULL_PAGE else nearest


def describe_allocation(address: int) -> str:
    """The same for global memory, outside any launch."""
    _, _, start, end = allocations.locate(address)
    unnamed = NamedRegion(f"an allocation of {counted(end - start, 'byte')}", Space.GLOBAL, start, end - start)
    return relative(address, 1, [(name_memory(address) if name_memory else None) or unnamed]) or ""


def _variables(state: LaunchState, space: Space) -> Iterator[NamedRegion]:
    regions = {Space.SHARED: state.shared, Space.CONST: state.module.constants, Space.PARAM: state.linked.parameters}
    for each in regions.get(space, state.linked.local):
        if each.nbytes or each.start == state.linked.dynamic_shared_start:
            yield each._replace(name=demangling.readable(each.name))


def _arguments(state: LaunchState) -> Iterator[NamedRegion]:
    for each in state.arrays:
        yield NamedRegion(argument_name(state.linked, each), Space.GLOBAL, each.start, each.end - each.start)
    for position, data in enumerate(state.arguments, 1):
        address = int.from_bytes(data, "little")
        found = state.snapshot.holding(address) if len(data) == 8 else None
        if found and not any(each.start <= address < each.end for each in state.arrays):
            start, end = found
            yield NamedRegion(f"the array that argument {position} points into", Space.GLOBAL, start, end - start)


def _others(state: LaunchState, address: int) -> Iterator[NamedRegion]:
    # Iterate over copies, because a signal handler or another thread may add entries.
    for each in list(state.module.placed.values()):
        yield NamedRegion(f"the variable {demangling.readable(each.name)}", Space.GLOBAL, each.host, each.nbytes)
    for allocation in list(heap.live.values()):
        yield NamedRegion("a block from malloc", Space.GLOBAL, allocation.address, allocation.nbytes)
    for start, nbytes in list(heap.recently_freed):
        if start not in heap.live:
            yield NamedRegion("a block from malloc that has been freed", Space.GLOBAL, start, nbytes)
    for start, end in state.snapshot.around(address):
        yield NamedRegion("an array that the launch was not given", Space.GLOBAL, start, end - start)


def _distance(address: int, nbytes: int, region: NamedRegion) -> int:
    return max(region.start - address, address + nbytes - region.end, 0)


def relative(address: int, nbytes: int, regions: list[NamedRegion]) -> str | None:
    # Overruns are far more common than underruns, so prefer a region that the address passes by at most its size.
    def rank(each: NamedRegion) -> tuple[bool, bool, int]:
        distance = _distance(address, nbytes, each)
        return distance > 0, not (address >= each.start and distance <= each.nbytes), distance

    if not regions:
        return None
    region = min(regions, key=rank)
    named, offset = f"{region.name}, which has {counted(region.nbytes, 'byte')}", address - region.start
    if offset < 0:
        return f"{counted(-offset, 'byte')} before the start of {named}"
    if offset + nbytes <= region.nbytes:
        return f"{counted(offset, 'byte')} into {region.name}"
    if offset < region.nbytes:
        return f"reaching {counted(offset + nbytes - region.nbytes, 'byte')} past the end of {named}"
    return f"{counted(offset - region.nbytes, 'byte')} past the end of {named}"
