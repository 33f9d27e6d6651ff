"""The errors for tensor maps. Each names the rule, the axis in the user's order, the value and the fix."""

from __future__ import annotations

from typing import Any

from ricci.errors import ArgumentError


def _caller(layout: dict[str, Any]) -> str:
    return "create_tensor_map" if layout["is_raw"] else "TensorMap.im2col" if layout["is_im2col"] else "TensorMap"


def too_old(device: Any) -> ArgumentError:
    return ArgumentError(f"Tensor maps need sm_90 (Hopper) or newer, but {device} is {device.target}. Use plain loads.")


def needs_blackwell(layout: dict[str, Any], device: Any) -> ArgumentError:
    what = f"the packed data_type {layout['data_type']}" if layout["data_type"] > 12 else f"swizzle {layout['swizzle']}"
    return ArgumentError(
        f"{_caller(layout)}: {what} needs sm_100 or newer, but {device} is {device.target}. "
        "Use a data_type up to 12 and a swizzle up to 3."
    )


def broken_rule(rule: str, layout: dict[str, Any], axis: int, limit: int, bits: int) -> ArgumentError:
    """`axis` counts from the innermost, `limit` is the rule's own number, and `bits` the size of an element."""
    explain = _about_the_array(rule, layout, axis, limit, bits) or _about_the_box(rule, layout, axis, limit, bits)
    return ArgumentError(f"{_caller(layout)}: {explain or _about_the_options(rule, layout, limit)}")


def _entry(layout: dict[str, Any], axis: int, raw_name: str, name: str) -> str:
    if layout["is_raw"]:
        return f"{raw_name}[{axis - (raw_name == 'global_stride')}]"
    return f"{name} of axis {layout['rank'] - 1 - axis}"


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _about_the_array(rule: str, layout: dict[str, Any], axis: int, limit: int, bits: int) -> str | None:
    address, value = layout["address"], layout["strides"][axis]
    stride = f"{_entry(layout, axis, 'global_stride', 'the stride')} is {value:,} bytes"
    extent = f"{_entry(layout, axis, 'global_dim', 'the extent')} is {layout['extents'][axis]:,}"
    if rule == "stride alignment":
        padded = _rounded_up(value, limit)
        padding = f"{padded:,} bytes ({padded * 8 // bits:,} elements)"
        fix = (
            f"Pad each row to {padding}, and pass a view of the part in use." if axis == 1 else f"Pad it to {padding}."
        )
        return f"{stride}, but must be a multiple of {limit}. {fix}"
    return {
        "address": f"{address:#x} is not the address of device memory. Pass an array's address.",
        "address alignment": f"the address {address:#x} must be a multiple of {limit} bytes. "
        "Pass a copy, or a view that starts on that boundary, and offset the kernel's coordinates instead.",
        "extent": f"{extent}, but must be from 1 to 2^32. "
        + ("Split the axis in two." if layout["extents"][axis] > 0 else "Skip the launch when there is no data."),
        "packed extent": f"{extent}, but this packed type needs a multiple of {limit}. "
        f"Pad it to {_rounded_up(layout['extents'][axis], limit or 1):,}.",
        "stride": f"{stride}, but must be from 0 to below 2^40. Pass a contiguous copy.",
    }.get(rule)


def _about_the_box(rule: str, layout: dict[str, Any], axis: int, limit: int, bits: int) -> str | None:
    value, step = layout["box"][axis], 128 // bits
    box = f"{_entry(layout, axis, 'box_dim', 'the box')} is {value:,}"
    if layout["is_im2col"]:
        box = f"{'pixels' if axis else 'channels'} is {value:,}"
    inner = f"{box}, or {value * bits / 8:g} bytes"
    spatial = min(axis + (not layout["interleave"]), layout["rank"] - 1)
    corners = (
        f"the corners of axis {layout['rank'] - 1 - spatial} are {layout['lower'][axis]} and {layout['upper'][axis]}"
    )
    return {
        "box": f"{box}, but must be from 1 to {limit:,}. "
        + ("Copy a larger tile in several parts." if value > 0 else "Use 1 for an axis that the tile does not span."),
        "inner box": f"{inner}, but the innermost must be a multiple of 16 bytes. Use {_rounded_up(value, step)}.",
        "swizzle span": f"{inner}, but the innermost must fit the swizzle's {limit} bytes. "
        f"Use {limit * 8 // bits} or less{', or a wider swizzle' if limit < 128 else ''}.",
        "box bytes": f"the box takes {limit:,} bytes, more than the 228 KiB of shared memory. Use a smaller box.",
        "packed box": f"{box}, but this packed type needs exactly 128. Use 128.",
        "element stride": f"{_entry(layout, axis, 'element_strides', 'the element stride')} is "
        f"{layout['element_strides'][axis]:,}, but must be from 1 to 8. Put a larger step in the array's own strides.",
        "corner": f"{corners}, but at rank {layout['rank']} each must be from {-limit} to {limit - 1}. "
        "Use less padding.",
        "empty window": f"{corners}, which leave none of its {layout['extents'][spatial]:,} positions. "
        "Keep the lower below the extent plus the upper.",
        "long window": f"{corners}, and its extent {layout['extents'][spatial]:,} plus the upper must be below 2^31. "
        "Split the axis.",
    }.get(rule)


def _about_the_options(rule: str, layout: dict[str, Any], limit: int) -> str:
    return {
        "rank": f"{'an im2col' if layout['is_im2col'] else 'an interleaved'} map needs rank 3 to 5, but this has "
        f"{layout['rank']}. Add axes of extent 1.",
        "fill": "NaN fill (nan_fill, oob_fill) needs float16, bfloat16, float32 or float64 elements. Fill with zeros.",
        "interleaved swizzle": "an interleave of 32 bytes needs the swizzle of 32 bytes. "
        f"Pass swizzle={1 if layout['is_raw'] else 32}.",
        "packed swizzle": f"this packed type does not take swizzle {layout['swizzle']}. Use 0, 3 or 4.",
        "packed interleave": "6-bit values cannot be interleaved. Pass interleave=0.",
    }[rule]
