"""Textures and surfaces, through the handles of their objects."""

from __future__ import annotations

from typing import NamedTuple

from ricci.ptx.syntax import Address, Malformed, Operand, Pair, Vector
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, B64, S32, TYPES, Type
from ricci.reference.engine.enums import Outcome, Space
from ricci.reference.instructions.memory import reduction, take_width
from ricci.reference.instructions.memory_model import ATOMIC

_F32 = TYPES["f32"]
_GLOBAL = [Space.GLOBAL, 0, -1]  # the first immediates of an access
_QUERIES = ("width", "height", "depth", "array_size", "num_mipmap_levels", "normalized_coords")


class _Geometry(NamedTuple):
    """The `Geometry` of texture.c."""

    space: int = Space.GLOBAL
    rank: int = 0
    is_layered: bool = False
    is_cube: bool = False


def _take_geometry(form: Form, choices: str) -> _Geometry:
    word = form.need(*choices.split())
    is_cube = word.endswith("cube")
    return _Geometry(Space.GLOBAL, 2 if is_cube else int(word[-2]), word.startswith("a"), is_cube)


def _three(code: Routine, operand: Operand, count: int, type: Type, first: int = 0) -> list[Slot]:
    """`count` items of a vector, and zeros up to three. The vector may be padded."""
    items = (operand.items if isinstance(operand, Vector) else (operand,))[first:]
    if len(items) < count:
        raise Malformed(f"{code.instruction.name} takes {first + count} in braces here.")
    return [code.read(each, type) for each in items[:count]] + [code.constant(0)] * (3 - count)


def _place(code: Routine, operand: Operand, geometry: _Geometry, type: Type) -> list[Slot]:
    """The handle, the layer, and three coordinates."""
    if not isinstance(operand, Address) or operand.base is None or not operand.coordinates:
        raise Malformed(f"{code.instruction.name} needs an object and its coordinates in square brackets.")
    if len(operand.coordinates) > 1:
        raise Unsupported("a sampler that is apart from its texture")
    (coordinates,) = operand.coordinates
    layer, *_ = _three(code, coordinates, geometry.is_layered, B32)
    count = geometry.rank + geometry.is_cube
    return [code.read(operand.base, B64), layer, *_three(code, coordinates, count, type, geometry.is_layered)]


@rule("tex tld4")
def fetch(code: Routine, form: Form) -> None:
    gathers = form.opcode == "tld4"
    channel = form.mode("r", "g", "b", "a") if gathers else -1
    detail = None if gathers else form.take("base", "level", "grad")
    geometry = _take_geometry(form, "2d a2d cube acube" if gathers else "1d 2d 3d a1d a2d cube acube")
    form.need("v4")
    form.type("u32 s32 f32")
    coordinate_type = form.type("s32 f32")
    count = 2 + {"level": 1, "grad": 2}.get(detail or "", 0)
    has_offsets = len(form.given) == count + 1 and isinstance(form.given[-1], Vector)
    if (len(form.given) > count and not has_offsets) or (detail == "grad" and geometry.is_cube):
        raise Unsupported(f"{form.name} with {'a depth to compare' if len(form.given) > count else 'gradients'}")
    if detail in ("level", "grad") and coordinate_type is S32:
        raise Unsupported(form.name)
    results, place, *rest = form.operands(count + has_offsets)
    sources = _place(code, place, geometry, coordinate_type)
    sources += _three(code, rest.pop(), geometry.rank, S32) if has_offsets else [code.constant(0)] * 3
    for each in rest:
        sources += _three(code, each, geometry.rank if detail == "grad" else 1, _F32)
    if isinstance(results, Pair):
        raise Unsupported(f"{form.name} for a sparse texture")
    immediates = [*geometry, coordinate_type is S32, detail == "grad", channel]
    code.emit("tex", *code.elements(results, 4, B32, written=True), *sources, code.constant(0), immediates=immediates)


@rule("suld sust sured")
def access_surface(code: Routine, form: Form) -> None:
    """Finds the address, and then makes an ordinary access."""
    form.need("b")
    operation = form.need("add", "min", "max", "and", "or") if form.opcode == "sured" else None
    geometry, width = _take_geometry(form, "1d 2d 3d a1d a2d"), take_width(form)
    type = form.type("u32 s32 b32 u64 s64" if operation else "b8 b16 b32 b64")
    form.drop("ca|cg|cs|cv|wb|wt")
    boundary = form.mode("trap", "clamp", "zero")
    first, second = form.operands(2)
    loads = form.opcode == "suld"
    data, place = (first, second) if loads else (second, first)
    immediates = [*geometry, width * type.bits // 8, boundary]
    address = code.compute("surface_address", *_place(code, place, geometry, S32), immediates=immediates)
    is_inside = code.compute("compare", address, code.constant(0), immediates=(64, False, Outcome.GREATER))
    values = code.elements(data, width, type, written=loads)
    if operation:
        immediates = [*_GLOBAL, 1, *reduction(operation, type)]
        code.emit(
            "atomic", address, code.pool.sink, *values * 2, immediates=immediates, guard=is_inside, semantics=ATOMIC
        )
        return
    for each in values if loads else ():
        code.emit("move", each, code.constant(0))
    name = f"load.u{type.bits}" if loads else f"store.{type.bits}"
    code.emit(name, address, *values, immediates=[*_GLOBAL, width], guard=is_inside)


@rule("txq suq")
def query(code: Routine, form: Form) -> None:
    has_level = bool(form.take("level"))
    what = form.mode(*_QUERIES)
    form.type("b32")
    result, handle, *level = form.operands(2 + has_level)
    if not isinstance(handle, Address) or handle.base is None:
        raise Malformed(f"{form.name} needs an object in square brackets.")
    sources = code.read(handle.base, B64), code.read(level[0], S32) if level else code.constant(0)
    code.emit("texture_query", code.write(result, B32), *sources, immediates=[*_Geometry(), form.opcode == "suq", what])
