"""The calls that copy and fill memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ricci.tools.cudart import modules, outcome, streams
from ricci.tools.cudart.allocations import Kind
from ricci.tools.cudart.arrays import Array
from ricci.tools.cudart.boxes import Box, Copy, Fill, box_at
from ricci.tools.cudart.entries import Address, Size, derived_entry
from ricci.tools.cudart.status import Refusal, Status
from ricci.tools.cudart.streams import Stream
from ricci.tools.cudart.structs import Extent, Memcpy3DParms, MemsetParams, PitchedPtr, Pos

_DIRECTIONS = ("HostToHost", "HostToDevice", "DeviceToHost", "DeviceToDevice", "Default")
_DEFAULT_DIRECTION = 4
_Describe = TypeVar("_Describe", bound=Callable[..., Copy | Fill])


def _is_on_device(box: Box) -> bool:
    return box.allocation is not None and box.allocation.kind != Kind.HOST


def _waits(work: Copy | Fill, is_async: bool) -> bool:
    """Whether CUDA promises that the work is over when its call returns."""
    boxes = [work.target, work.source] if isinstance(work, Copy) else [work.target]
    if not is_async:
        return any(each.allocation is None or each.allocation.kind != Kind.DEVICE for each in boxes)
    return isinstance(work, Copy) and (work.target.allocation is None or not any(map(_is_on_device, boxes)))


def _submit(work: Copy | Fill, stream: Stream, is_async: bool) -> None:
    if stream.capture and not is_async:
        raise stream.capture.spoil("it cannot be captured. Use its Async form.")
    waits = not stream.capture and _waits(work, is_async)
    if isinstance(work, Copy) and work.source.allocation is None and not (waits or stream.capture):
        work.staged = work.source.view().copy()  # The program may reuse pageable memory at once.
    stream.submit(work)
    if waits:
        stream.wait()


def _in_stream(stream: Stream) -> None:
    """The last parameter of an Async call."""


def _transfer(name: str) -> Callable[[_Describe], _Describe]:
    """Registers a function that describes a copy or a fill as the call `name`, and as its Async form."""

    def register(describe: _Describe) -> _Describe:
        derived_entry(name, lambda *given: _submit(describe(*given), streams.default(), False), describe)
        derived_entry(
            f"{name}Async", lambda *given: _submit(describe(*given[:-1]), given[-1], True), describe, _in_stream
        )
        return describe

    return register


def _directed(target: Box, source: Box, direction: int) -> Copy:
    if not 0 <= direction <= _DEFAULT_DIRECTION:
        raise Refusal(f"the direction {direction} is no cudaMemcpyKind.", Status.INVALID_MEMCPY_DIRECTION)
    copy = Copy(target, source)
    if direction != _DEFAULT_DIRECTION and target.span:
        right = _DIRECTIONS[2 * _is_on_device(source) + _is_on_device(target)]
        sides = (("destination", target, direction & 1), ("source", source, direction & 2))
        for role, box, on_device in sides:
            if on_device and box.allocation is None:
                raise Refusal(
                    f"the direction is cudaMemcpy{_DIRECTIONS[direction]}, but the {role} is the host's memory. "
                    f"The destination comes first; these pointers need cudaMemcpy{right}."
                )
        for role, box, on_device in sides:
            if not on_device and box.allocation and box.allocation.kind == Kind.DEVICE:
                outcome.say(
                    f"{copy.origin}: the direction is cudaMemcpy{_DIRECTIONS[direction]}, but the {role} is "
                    f"{box.allocation}. CUDA leaves that undefined. Use cudaMemcpy{right}."
                )
    return copy


@_transfer("cudaMemcpy")
def copy_bytes(target: Address, source: Address, nbytes: Size, direction: int) -> Copy:
    return _directed(box_at("destination", target, nbytes), box_at("source", source, nbytes), direction)


@_transfer("cudaMemcpyPeer")
def copy_between_devices(target: Address, _: int, source: Address, __: int, nbytes: Size) -> Copy:
    return copy_bytes(target, source, nbytes, _DEFAULT_DIRECTION)


@_transfer("cudaMemcpy2D")
def copy_rows(
    target: Address, target_pitch: Size, source: Address, source_pitch: Size, width: Size, height: Size, direction: int
) -> Copy:
    return _directed(
        box_at("destination", target, width, height, pitch=target_pitch),
        box_at("source", source, width, height, pitch=source_pitch),
        direction,
    )


def _pitched(role: str, pointer: PitchedPtr, at: Pos, width: int, extent: Extent) -> Box:
    address = pointer.ptr + (at.z * pointer.ysize + at.y) * pointer.pitch + at.x
    return box_at(role, address, width, extent.height, extent.depth, pointer.pitch, pointer.ysize)


@_transfer("cudaMemcpy3D")
def copy_box(parameters: Memcpy3DParms) -> Copy:
    extent = parameters.extent
    target, source = (Array.of(each) if each else None for each in (parameters.dstArray, parameters.srcArray))
    # With an array on either side, the width counts its elements.
    width = extent.width * (array.element_bytes if (array := target or source) else 1)

    def side(role: str, array: Array | None, pointer: PitchedPtr, at: Pos) -> Box:
        if array is None:
            return _pitched(role, pointer, at, width, extent)
        return array.box(role, at.x * array.element_bytes, at.y, at.z, width, extent.height, extent.depth)

    return _directed(
        side("destination", target, parameters.dstPtr, parameters.dstPos),
        side("source", source, parameters.srcPtr, parameters.srcPos),
        parameters.kind,
    )


@_transfer("cudaMemcpy2DToArray")
def copy_rows_to_array(
    target: Array, x: Size, y: Size, source: Address, pitch: Size, width: Size, height: Size, direction: int
) -> Copy:
    rows = box_at("source", source, width, height, pitch=pitch)
    return _directed(target.box("destination", x, y, 0, width, height), rows, direction)


@_transfer("cudaMemcpy2DFromArray")
def copy_rows_from_array(
    target: Address, pitch: Size, source: Array, x: Size, y: Size, width: Size, height: Size, direction: int
) -> Copy:
    rows = box_at("destination", target, width, height, pitch=pitch)
    return _directed(rows, source.box("source", x, y, 0, width, height), direction)


@_transfer("cudaMemcpy2DArrayToArray")
def copy_between_arrays(
    target: Array, to_x: Size, to_y: Size, source: Array, x: Size, y: Size, width: Size, height: Size, direction: int
) -> Copy:
    rows = source.box("source", x, y, 0, width, height)
    return _directed(target.box("destination", to_x, to_y, 0, width, height), rows, direction)


@_transfer("cudaMemcpyToArray")
def copy_to_array(target: Array, x: Size, y: Size, source: Address, nbytes: Size, direction: int) -> Copy:
    return _directed(target.run("destination", x, y, nbytes), box_at("source", source, nbytes), direction)


@_transfer("cudaMemcpyFromArray")
def copy_from_array(target: Address, source: Array, x: Size, y: Size, nbytes: Size, direction: int) -> Copy:
    return _directed(box_at("destination", target, nbytes), source.run("source", x, y, nbytes), direction)


def _in_variable(symbol: int, offset: int, nbytes: int) -> int:
    variable = modules.variable_at(symbol)
    if offset + nbytes > variable.nbytes:
        raise Refusal(f"the bytes end {variable.place_of(variable.start + offset + nbytes)}.")
    return variable.start + offset


@_transfer("cudaMemcpyToSymbol")
def copy_to_symbol(symbol: Address, source: Address, nbytes: Size, offset: Size, direction: int) -> Copy:
    return copy_bytes(_in_variable(symbol, offset, nbytes), source, nbytes, direction)


@_transfer("cudaMemcpyFromSymbol")
def copy_from_symbol(target: Address, symbol: Address, nbytes: Size, offset: Size, direction: int) -> Copy:
    return copy_bytes(target, _in_variable(symbol, offset, nbytes), nbytes, direction)


@_transfer("cudaMemset")
def fill_bytes(target: Address, value: int, nbytes: Size) -> Fill:
    return Fill(box_at("destination", target, nbytes), value)


@_transfer("cudaMemset2D")
def fill_rows(target: Address, pitch: Size, value: int, width: Size, height: Size) -> Fill:
    return Fill(box_at("destination", target, width, height, pitch=pitch), value)


@_transfer("cudaMemset3D")
def fill_box(target: PitchedPtr, value: int, extent: Extent) -> Fill:
    return Fill(_pitched("destination", target, Pos(), extent.width, extent), value)


def fill_elements(parameters: MemsetParams) -> Fill:
    target = box_at(
        "destination", parameters.dst, parameters.width * parameters.elementSize, parameters.height, 1, parameters.pitch
    )
    return Fill(target, parameters.value, parameters.elementSize)
