"""Tensor maps that a kernel makes or changes."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed
from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.engine.enums import Fence, MemoryOrder, Proxy, Space, TensorMapField
from ricci.reference.engine.semantics import Semantics
from ricci.reference.instructions.memory import effective_address, take_space
from ricci.reference.instructions.memory_model import semantics_of

_FIELDS_WITH_AXES = (
    TensorMapField.BOX_DIM,
    TensorMapField.GLOBAL_DIM,
    TensorMapField.GLOBAL_STRIDE,
    TensorMapField.ELEMENT_STRIDE,
)


@rule("tensormap")
def edit(code: Routine, form: Form) -> None:
    if form.need("replace", "cp_fenceproxy") != "replace":
        return _copy_and_fence(code, form)
    for word in ("tile", "b1024"):
        form.need(word)
    field, space, type = form.member(TensorMapField), take_space(form), form.type("b32 b64")
    axes = 5 if field in _FIELDS_WITH_AXES else 0
    address, *given, value = form.operands(3 if axes else 2)
    axis = given[0] if given else 0
    if not isinstance(axis, int) or not 0 <= axis < max(axes, 1):
        raise Malformed(f"the axis of {field.name.lower()} is a constant below {axes}.")
    base, immediates = code.address(address, space)
    code.emit("tensormap.replace", base, code.read(value, type), immediates=[*immediates, 1, field, axis])


def _copy_and_fence(code: Routine, form: Form) -> None:
    form.drop("global|shared::cta|tensormap::generic|release|cta|cluster|gpu|sys|sync|aligned")
    target, source, size = form.operands(3)
    if size != 128:
        raise Malformed("a tensor map has 128 bytes.")
    code.emit("bar.warp.sync", code.constant(-1), immediates=[0])
    addresses = effective_address(code, target, Space.GLOBAL)[0], effective_address(code, source, Space.SHARED)[0]
    semantics = semantics_of(form.name, Semantics(MemoryOrder.RELEASE, proxy=Proxy.TENSORMAP, fence=Fence.PROXY))
    code.emit("tensormap.copy", *addresses, semantics=semantics)
