"""Barriers, fences, and operations across a warp."""

from __future__ import annotations

from ricci.ptx.syntax import Operand
from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, PRED, U32
from ricci.reference.engine.enums import (
    AtomicOp,
    BarrierMode,
    ShuffleMode,
    VoteMode,
)
from ricci.reference.instructions import clusters
from ricci.reference.instructions.memory_model import semantics_of_fence


@rule("bar barrier")
def barrier(code: Routine, form: Form) -> None:
    if form.opcode == "bar" and form.take("warp"):
        form.need("sync")
        code.emit("bar.warp.sync", code.read(form.operands(1)[0], B32), immediates=[0])
        return
    if form.opcode == "barrier" and form.take("cluster"):
        return clusters.barrier(code, form)
    form.take("cta")
    is_aligned = bool(form.take("aligned")) or form.opcode == "bar"
    action, extra = form.need("arrive", "sync", "red"), []
    if action == "red":
        mode = form.member((BarrierMode.POPC, BarrierMode.AND, BarrierMode.OR))
        type = form.type("u32" if mode == BarrierMode.POPC else "pred")
        result, *operands, vote = form.operands(3, 4)
        extra = [code.read(vote, PRED), code.write(result, type)]
    else:
        mode = BarrierMode[action.upper()]
        operands = list(form.operands(2) if mode == BarrierMode.ARRIVE else form.operands(1, 2))
    number, count, *_ = *operands, 0
    code.emit("barrier", code.read(number, U32), code.read(count, U32), *extra, immediates=[mode, is_aligned])


def _members(code: Routine, form: Form, count: int) -> tuple[Slot, tuple[Operand, ...]]:
    """The member mask, and the other operands. Without `.sync`, as before sm_70, the mask is the active lanes."""
    if not form.take("sync") and form.opcode in ("shfl", "vote"):
        operands = form.operands(count)
        return code.compute("active_mask"), operands
    operands = form.operands(count + 1)
    return code.read(operands[-1], B32), operands[:-1]


@rule("shfl")
def shuffle(code: Routine, form: Form) -> None:
    mode, type = form.member(ShuffleMode), form.type("b32")
    members, (results, *sources) = _members(code, form, 4)
    slots = [code.read(each, type) for each in sources]
    code.emit("shfl", members, *code.write_both(results, type, PRED), *slots, immediates=[mode])


@rule("vote")
def vote(code: Routine, form: Form) -> None:
    mode = form.member(VoteMode)
    type = form.type("b32" if mode == VoteMode.BALLOT else "pred")
    members, (result, predicate) = _members(code, form, 2)
    code.emit("vote", members, code.write(result, type), code.read(predicate, PRED), immediates=[mode])


@rule("match")
def match(code: Routine, form: Form) -> None:
    mode, type = form.mode("any", "all"), form.type("b32 b64")
    members, (results, value) = _members(code, form, 2)
    code.emit(
        "match", members, *code.write_both(results, B32, PRED), code.read(value, type), immediates=[mode, type.bits]
    )


@rule("redux")
def reduce(code: Routine, form: Form) -> None:
    mode, type = form.member(each for each in AtomicOp if each <= AtomicOp.XOR), form.type("u32 s32 b32")
    members, (result, value) = _members(code, form, 2)
    code.emit("redux", members, code.write(result, type), code.read(value, type), immediates=[mode, *type.integer])


@rule("elect")
def elect(code: Routine, form: Form) -> None:
    members, (results,) = _members(code, form, 1)
    code.emit("elect", members, *code.write_both(results, B32, PRED), immediates=[0])


@rule("activemask")
def active_mask(code: Routine, form: Form) -> None:
    type = form.type("b32")
    code.emit("active_mask", code.write(form.operands(1)[0], type))


@rule("membar fence")
def fence(code: Routine, form: Form) -> None:
    form.drop("cta|cluster|gl|gpu|sys|sc|acq_rel|acquire|release|mbarrier_init|sync_restrict::[\\w:]+")
    form.drop("proxy|alias|async(::generic)?|global|shared::(cta|cluster)")
    acquires_map = form.take("tensormap::generic") and "acquire" in form.name
    form.operands(2 if acquires_map else 0)
    code.emit("fence", semantics=semantics_of_fence(form.name))


@rule("nanosleep")
def sleep(code: Routine, form: Form) -> None:
    """PTX allows a sleep of no time."""
    type = form.type("u32")
    code.read(form.operands(1)[0], type)
    code.emit("nanosleep")


@rule("griddepcontrol")
def grid_dependency(code: Routine, form: Form) -> None:
    action = form.need("wait", "launch_dependents")
    form.operands(0)
    code.emit(f"grid.{action}")


@rule("pmevent")
def count_event(code: Routine, form: Form) -> None:
    """Does nothing: there are no performance monitors."""
    form.take("mask")
    form.operands(1)
