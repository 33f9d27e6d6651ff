"""Tensor maps that a kernel makes or changes."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed
from ricci.reference.decoder.forms import Form, rule
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.types import Space
from ricci.reference.instructions.memory import take_space, whole_address

# In the engine's order, each with the number of axes that it is given for.
_FIELDS = {
    **{"global_address": 0, "rank": 0, "box_dim": 5, "global_dim": 5, "global_stride": 5, "element_stride": 5},
    **dict.fromkeys(("elemtype", "interleave_layout", "swizzle_mode", "fill_mode"), 0),
}


@rule("tensormap")
def edit(code: Routine, form: Form) -> None:
    if form.need("replace", "cp_fenceproxy") != "replace":
        return _publish(code, form)
    for word in ("tile", "b1024"):
        form.need(word)
    field, space, type = form.need(*_FIELDS), take_space(form), form.type("b32 b64")
    address, *given, value = form.operands(3 if _FIELDS[field] else 2)
    axis = given[0] if given else 0
    if not isinstance(axis, int) or not 0 <= axis < max(_FIELDS[field], 1):
        raise Malformed(f"the axis of {field} is a constant below {_FIELDS[field]}.")
    base, facts = code.address(address, space)
    code.emit("tensormap.replace", base, code.read(value, type), facts=[*facts, 1, list(_FIELDS).index(field), axis])


def _publish(code: Routine, form: Form) -> None:
    form.drop("global|shared::cta|tensormap::generic|release|cta|cluster|gpu|sys|sync|aligned")
    target, source, size = form.operands(3)
    if size != 128:
        raise Malformed("a tensor map has 128 bytes.")
    code.emit("synchronize", code.constant(-1), facts=[0])
    code.emit(
        "tensormap.copy", whole_address(code, target, Space.GLOBAL)[0], whole_address(code, source, Space.SHARED)[0]
    )
