"""The barrier of a cluster, and addresses in its other blocks."""

from __future__ import annotations

from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import U32
from ricci.reference.engine.enums import MemoryOrder, ThreadScope
from ricci.reference.engine.semantics import Semantics
from ricci.reference.instructions.memory_model import semantics_of


def barrier(code: Routine, form: Form) -> None:
    action = form.need("arrive", "wait")
    form.drop("aligned|release|relaxed" if action == "arrive" else "aligned|acquire")
    form.operands(0)
    order = MemoryOrder.RELEASE if action == "arrive" else MemoryOrder.ACQUIRE
    code.emit(f"cluster.{action}", semantics=semantics_of(form.name, Semantics(order, ThreadScope.CLUSTER)))


@rule("mapa")
def map_address(code: Routine, form: Form) -> None:
    form.take("shared::cluster")
    type = form.type("u32 u64")
    result, address, rank = form.operands(3)
    sources = code.read_any(address, type), code.read(rank, U32)
    code.emit("mapa", code.write(result, type), *sources)


@rule("getctarank")
def rank_of_address(code: Routine, form: Form) -> None:
    form.take("shared::cluster")
    type = form.type("u32 u64")
    result, address = form.operands(2)
    code.emit("getctarank", code.write(result, U32), code.read_any(address, type))
