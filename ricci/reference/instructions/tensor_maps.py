"""Tensor maps that a kernel makes or changes."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed
from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import Space
from ricci.reference.instructions.memory import effective_address, take_space

# In the engine's order, each with the number of axes that it is given for.
_FIELDS = {
    **{"global_address": 0, "rank": 0, "box_dim": 5, "global_dim": 5, "global_stride": 5, "element_stride": 5},
    **dict.fromkeys(("elemtype", "interleave_layout", "swizzle_mode", "fill_mode"), 0),
}


@rule("tensormap")
def edit(code: Routine, form: Form) -> None:
    if form.need("replace", "cp_fenceproxy") != "replace":
        return _copy_and_fence(code, form)
    for word in ("tile", "b1024"):
        form.need(word)
    field, space, type = form.need(*_FIELDS), take_space(form), form.type("b32 b64")
    address, *given, value = form.operands(3 if _FIELDS[field] else 2)
    axis = given[0] if given else 0
    if not isinstance(axis, int) or not 0 <= axis < max(_FIELDS[field], 1):
        raise Malformed(f"the axis of {field} is a constant below {_FIELDS[field]}.")
    base, immediates = code.address(address, space)
    code.emit(
        "tensormap.replace", base, code.read(value, type), immediates=[*immediates, 1, list(_FIELDS).index(field), axis]
    )


def _copy_and_fence(code: Routine, form: Form) -> None:
    form.drop("global|shared::cta|tensormap::generic|release|cta|cluster|gpu|sys|sync|aligned")
    target, source, size = form.operands(3)
    if size != 128:
        raise Malformed("a tensor map has 128 bytes.")
    code.emit("bar.warp.sync", code.constant(-1), immediates=[0])
    code.emit(
        "tensormap.copy",
        effective_address(code, target, Space.GLOBAL)[0],
        effective_address(code, source, Space.SHARED)[0],
    )
