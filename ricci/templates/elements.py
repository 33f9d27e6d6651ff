"""Loads, stores and converts elements. In registers, one narrower than 32 bits is widened to its compute type."""

from __future__ import annotations

from collections.abc import Sequence

from ricci import dtypes
from ricci.dtypes import Element
from ricci.errors import ArgumentError
from ricci.ptx.builder import Address, Builder, Register

VECTOR_BYTES = 16

FLOATS = tuple(dtypes.BY_SHORT[short] for short in ("f16", "bf16", "f32", "f64"))
NUMBERS = (*FLOATS, *(element for element in dtypes.ELEMENTS if element.is_integer))
SCALARS = (*NUMBERS, dtypes.BY_NAME["bool"])
COPYABLE = tuple(dtypes.BY_SHORT.values())


def element_for(template: str, dtype: object, allowed: Sequence[Element]) -> Element:
    # Full names are looked up directly, which spares importing NumPy.
    name = dtype if isinstance(dtype, str) and dtype in dtypes.BY_NAME else dtypes.to_numpy(dtype).name
    element = dtypes.BY_NAME.get(name)
    if element is None or element not in allowed:
        raise ArgumentError(f"{template} has no {name} form. Use one of {', '.join(each.name for each in allowed)}.")
    return element


def is_half(element: Element) -> bool:
    return element in FLOATS and element.size == 2


def storage_type(element: Element) -> str:
    """The PTX type of the element's own width."""
    if element in FLOATS:
        return str(element.short)
    return f"{'s' if element.name.startswith('int') else 'u'}{8 * element.size}"


def compute_type(element: Element) -> str:
    """The PTX type that arithmetic on the element is done in."""
    return f"{'f' if element in FLOATS else storage_type(element)[0]}{max(32, 8 * element.size)}"


def load_words(k: Builder, opcode: str, address: Address, element: Element, count: int) -> list[Register]:
    """Reads `count` elements in one access, still packed. `opcode` lacks only the width and the type."""
    suffix, type, length = _access(element, count)
    words = [k.register(type) for _ in range(length)]
    k.emit(opcode + suffix, words, address)
    return words


def store_words(
    k: Builder, opcode: str, address: Address, element: Element, count: int, words: Sequence[Register]
) -> None:
    k.emit(opcode + _access(element, count)[0], address, words)


def _access(element: Element, count: int) -> tuple[str, str, int]:
    nbytes = element.size * count
    if nbytes < 4:
        return f".u{8 * nbytes}", "b32", 1
    word = max(4, element.size)
    vector = f".v{nbytes // word}" if nbytes > word else ""
    return f"{vector}.b{8 * word}", f"b{8 * word}", nbytes // word


def unpack(k: Builder, element: Element, count: int, words: Sequence[Register]) -> list[Register]:
    if element.size >= 4:
        return list(words)
    bits = 8 * element.size
    places = [(word, shift) for word in words for shift in range(0, 32, bits)][:count]
    if element.short == "bf16":
        return [k.compute("and.b32", word, 0xFFFF0000) if at else k.compute("shl.b32", word, 16) for word, at in places]
    if element.short == "f16":
        halves = [k.register("f16") for _ in range(2 * len(words))]
        for index, word in enumerate(words):
            k.emit("mov.b32", halves[2 * index : 2 * index + 2], word)
        return [k.compute("cvt.f32.f16", half) for half in halves[:count]]
    return [k.compute(f"bfe.{compute_type(element)}", word, shift, bits) for word, shift in places]


def pack(k: Builder, element: Element, values: Sequence[Register]) -> list[Register]:
    """Floats are rounded to the nearest, and integers wrap."""
    if element.size >= 4:
        return list(values)
    if element.short == "f16":
        halves = [k.compute("cvt.rn.f16.f32", value) for value in values]
        if len(halves) == 1:
            return [k.compute("mov.b16", halves[0])]
        return [k.compute("mov.b32", pair) for pair in zip(halves[::2], halves[1::2], strict=True)]
    if element.short == "bf16":
        rounded = [_round_to_upper_half(k, value) for value in values]
        return _join(k, rounded, 0x7632) if len(rounded) > 1 else [k.compute("shr.b32", rounded[0], 16)]
    return _join(k, _join(k, values, 0x0040) if element.size == 1 else values, 0x5410)


def _join(k: Builder, parts: Sequence[Register], selector: int) -> list[Register]:
    if len(parts) == 1:
        return list(parts)
    return [k.compute("prmt.b32", low, high, selector) for low, high in zip(parts[::2], parts[1::2], strict=True)]


def _round_to_upper_half(k: Builder, value: Register) -> Register:
    """Rounds an f32 to bf16 with integers, since GPUs before sm_80 have no instruction for it."""
    bits = k.compute("mov.b32", value)
    is_odd = k.compute("bfe.u32", bits, 16, 1)
    rounded = k.compute("add.u32", k.compute("add.u32", bits, 0x7FFF), is_odd)
    return k.compute("selp.b32", 0x7FFF0000, rounded, k.compute("setp.nan.f32", value, value))


def convert(k: Builder, value: Register, source: Element, target: Element) -> Register:
    """Converts from the compute type of `source` to that of `target`. Together with `pack`, it rounds only once."""
    old, new = compute_type(source), compute_type(target)
    if target.name == "bool":
        return k.compute("selp.u32", 1, 0, k.compute(f"setp.{'neu' if source in FLOATS else 'ne'}.{old}", value, 0))
    if target not in FLOATS:
        if source not in FLOATS:
            return value if old[1:] == new[1:] else k.compute(f"cvt.{new}.{old}", value)
        whole = k.register(new)
        k.emit(f"cvt.rzi.{storage_type(target)}.{old}", whole, value)
        return whole
    if old == new:
        return value
    if old == "f32":
        return k.compute("cvt.f64.f32", value)
    if is_half(target) and source.size >= 4:
        return _round_to_odd(k, value, old)
    return k.compute(f"cvt.rn.{new}.{old}", value)


def _round_to_odd(k: Builder, value: Register, type: str) -> Register:
    """An f32 whose last bit records whether anything was lost, which keeps a later rounding from seeing a tie."""
    truncated = k.compute(f"cvt.rz.f32.{type}", value)
    restored = k.compute("cvt.f64.f32" if type == "f64" else f"cvt.rzi.{type}.f32", truncated)
    return k.compute("or.b32", truncated, k.compute("selp.b32", 1, 0, k.compute(f"setp.ne.{type}", restored, value)))
