"""`mbarrier`, and the asynchronous copies: `cp.async`, bulk and tensor."""

from __future__ import annotations

from ricci.ptx.syntax import Address, Malformed, Name, Operand, Pair
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.symbols import Register
from ricci.reference.decoder.types import B16, B32, B64, PRED, U32
from ricci.reference.engine.enums import (
    NO_REDUCTION,
    Arrival,
    AsyncGroup,
    AtomicOp,
    MemoryOrder,
    Proxy,
    Space,
    ThreadScope,
)
from ricci.reference.engine.semantics import WEAK, Semantics
from ricci.reference.instructions.memory import (
    ATOMIC_OPERATIONS,
    CACHE_HINTS,
    SPACES,
    effective_address,
    reduction,
    take_space,
)
from ricci.reference.instructions.memory_model import ASYNC_PROXY, ATOMIC, semantics_of

_REDUCTIONS = [name for name, each in ATOMIC_OPERATIONS.items() if each <= AtomicOp.DEC]
_SHARED = ("shared", "shared::cta", "shared::cluster")
_ORDERING_OF_A_COPY = "weak|relaxed|cta|cluster|gpu|sys"
# The defaults of operations on an mbarrier.
_RELAXED = Semantics(MemoryOrder.RELAXED, ThreadScope.CTA)
_ACQUIRE = Semantics(MemoryOrder.ACQUIRE, ThreadScope.CTA)
_RELEASE = Semantics(MemoryOrder.RELEASE, ThreadScope.CTA)


@rule("mbarrier")
def mbarrier(code: Routine, form: Form) -> None:
    action = form.need(
        "init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait", "pending_count", *_BYTE_COUNTS
    )
    form.type("b64")
    if action == "pending_count":
        return code.apply("mbarrier.pending_count", form.operands(2), (B32, B64))
    form.take("release", "acquire", "relaxed")
    form.take("cta", "cluster")
    form.drop("layout::v0|phase_type::primary")  # the defaults
    space = take_space(form)
    _ACTIONS[action](code, form, action, space)


def _emit(
    code: Routine, name: str, default: Semantics, address: Operand, space: Space, *slots: Slot, mode: int = 0
) -> None:
    base, immediates = code.address(address, space)
    semantics = semantics_of(code.instruction.name, default)
    code.emit(f"mbarrier.{name}", base, *slots, immediates=[*immediates, 1, mode], semantics=semantics)


def _set_up(code: Routine, form: Form, action: str, space: Space) -> None:
    address, *count = form.operands(2 if action == "init" else 1)
    _emit(code, action, WEAK, address, space, *(code.read(each, U32) for each in count))


def _count_bytes(code: Routine, form: Form, action: str, space: Space) -> None:
    address, nbytes = form.operands(2)
    change = code.compute("neg" if action == "complete_tx" else "move", code.read(nbytes, U32))
    _emit(code, "arrive", _RELAXED, address, space, code.pool.sink, code.constant(0), change)


def _arrive(code: Routine, form: Form, action: str, space: Space) -> None:
    expects, mode = form.take("expect_tx"), form.flags(noComplete=Arrival.NO_COMPLETE)
    state, address, *given = form.operands(3) if expects or mode else form.operands(2, 3)
    number = code.read(given[0], U32) if given else code.constant(1)
    counts = (code.constant(1), number) if expects else (number, code.constant(0))
    if action == "arrive_drop":
        mode |= Arrival.DROP
    _emit(code, "arrive", _RELEASE, address, space, code.write(state, B64), *counts, mode=mode)


def _wait(code: Routine, form: Form, action: str, space: Space) -> None:
    """`try_wait` may give up at any time, so here it does not wait at all."""
    by_parity = bool(form.take("parity"))
    if form.given and isinstance(form.given[0], Pair):
        raise Unsupported(f"{form.name} with a report")
    result, address, phase, *_ = form.operands(3, 4) if action == "try_wait" else form.operands(3)
    slots = code.write(result, PRED), code.read(phase, B32 if by_parity else B64)
    _emit(code, "test", _ACQUIRE, address, space, *slots, mode=by_parity)


_BYTE_COUNTS = ("expect_tx", "complete_tx")
_ACTIONS = {
    **dict.fromkeys(("init", "inval"), _set_up),
    **dict.fromkeys(_BYTE_COUNTS, _count_bytes),
    **dict.fromkeys(("arrive", "arrive_drop"), _arrive),
    **dict.fromkeys(("test_wait", "try_wait"), _wait),
}


@rule("cp")
def copy(code: Routine, form: Form) -> None:
    operation = form.need(*_REDUCTIONS) if form.take("reduce") else None
    form.need("async")
    is_bulk = bool(form.need("bulk") if operation else form.take("bulk"))
    if action := form.take("commit_group", "wait_group", *(() if is_bulk else ("wait_all",))):
        _group(code, form, action, AsyncGroup.BULK if is_bulk else AsyncGroup.CP_ASYNC)
    elif is_bulk:
        _copy_in_bulk(code, form, operation)
    elif form.take("mbarrier"):
        form.need("arrive")
        form.type("b64")
        counts_itself, space = not form.take("noinc"), take_space(form)
        (address,) = form.operands(1)
        base = code.find(address.base.name) if isinstance(address, Address) and address.base else None
        if space == Space.GENERIC and isinstance(base, Register) and base.type.bits == 32:
            space = Space.SHARED  # cuda::ptx gives a shared address, and names no space
        _emit(code, "arrive_after_copies", _RELAXED, address, space, mode=counts_itself)
    else:
        _copy_for_thread(code, form)


def _group(code: Routine, form: Form, action: str, kind: AsyncGroup) -> None:
    is_bulk_wait = action == "wait_group" and kind == AsyncGroup.BULK
    reads_only = is_bulk_wait and form.take("read", "sync_restrict::proxy::async") == "read"
    pending, *_ = *form.operands(action == "wait_group"), 0
    if not isinstance(pending, int) or not 0 <= pending < 2**31:
        raise Malformed("the number of groups must be a constant, 0 or more.")
    if action != "wait_group":
        code.emit("commit_group", immediates=[kind])
    if action != "commit_group":
        code.emit("wait_group", immediates=[kind, pending, reads_only])


def _copy_for_thread(code: Routine, form: Form) -> None:
    for choices in (("ca", "cg"), _SHARED[:2], ("global",)):
        form.need(*choices)
    policies = bool(form.take("L2::cache_hint"))
    form.drop(CACHE_HINTS)
    target, source, size, *rest = form.operands(3 + policies, 4 + policies)
    if not isinstance(size, int) or size not in (4, 8, 16):
        raise Malformed("cp.async copies 4, 8 or 16 bytes.")
    limit = rest[0] if len(rest) > policies else size
    symbol = code.find(limit.name) if isinstance(limit, Name) else None
    if isinstance(symbol, Register) and symbol.type is PRED:
        read = code.compute("select", code.constant(0), code.constant(size), code.read(limit, PRED))
    else:
        read = code.read(limit, U32)
    ends = effective_address(code, target, Space.SHARED)[0], effective_address(code, source, Space.GLOBAL)[0]
    code.emit("cp.async", *ends, read, immediates=[Space.SHARED, Space.GLOBAL, size])


def _copy_in_bulk(code: Routine, form: Form, operation: str | None) -> None:
    if form.take("prefetch"):
        form.drop("tensor|[1-5]d|L2|L2::cache_hint|global|tile|im2col")
        form.operands(1, 2, 3)
        return
    target, source = (SPACES[form.need("global", *_SHARED)] for _ in range(2))
    loads, policies = target != Space.GLOBAL, bool(form.take("L2::cache_hint"))
    multicasts = loads and bool(form.take("multicast::cluster", "multicast::cluster::16b"))
    form.drop(_ORDERING_OF_A_COPY)
    form.need("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    if form.take("tensor"):
        if (source == Space.GLOBAL) != loads or (loads and operation):
            raise Unsupported(form.name)
        return _copy_tensor(code, form, target if loads else source, loads, multicasts, policies, operation)
    form.take("noftz")  # a bulk reduction keeps subnormals in any case
    if not operation and form.types:
        form.type("b128")  # the size of what a relaxed copy moves at once
    type = form.type("b32 u32 s32 b64 u64 s64 f16 bf16 f32 f64") if operation else B32
    to, origin, size, *rest = form.operands(3 + loads + multicasts + policies)
    slots = [effective_address(code, to, target)[0], effective_address(code, origin, source)[0], code.read(size, U32)]
    slots.append(effective_address(code, rest[0], Space.SHARED)[0] if loads else code.constant(0))
    slots.append(code.read(rest[1], B16) if multicasts else code.constant(0))
    immediates = [target, source, multicasts, *reduction(operation, type)]
    code.emit("cp.async.bulk", *slots, immediates=immediates, semantics=_bulk_semantics(form, operation))


def _copy_tensor(
    code: Routine, form: Form, tile_space: Space, loads: bool, multicasts: bool, policies: int, operation: str | None
) -> None:
    rank = 1 + form.mode("1d", "2d", "3d", "4d", "5d")
    is_im2col = form.take("tile", "im2col" if loads else "im2col_no_offs") not in (None, "tile")
    operands = form.operands(2 + loads + (loads and is_im2col) + multicasts + policies)
    tile, tensor = operands[:2] if loads else operands[1::-1]
    if not isinstance(tensor, Address) or len(tensor.coordinates) != 1 or (is_im2col and rank < 3):
        raise Malformed("expected [map, {coordinates}], of rank 3 or more for im2col.")
    address, space = effective_address(code, tensor._replace(coordinates=()), Space.GENERIC)
    slots = [code.plus(address, space.window), effective_address(code, tile, Space.SHARED)[0]]
    slots.append(effective_address(code, operands[2], Space.SHARED)[0] if loads else code.constant(0))
    slots.append(code.read(operands[3 + is_im2col], B16) if multicasts else code.constant(0))
    slots += code.elements(tensor.coordinates[0], rank, B32, written=False)
    if loads and is_im2col:
        slots += code.elements(operands[3], rank - 2, B16, written=False)
    reduces = ATOMIC_OPERATIONS[operation] if operation else NO_REDUCTION
    immediates = [rank, loads, is_im2col, multicasts, reduces, tile_space]
    code.emit("cp.async.bulk.tensor", *slots, immediates=immediates, semantics=_bulk_semantics(form, operation))


def _bulk_semantics(form: Form, operation: str | None) -> Semantics:
    return semantics_of(form.name, ATOMIC._replace(proxy=Proxy.ASYNC) if operation else ASYNC_PROXY)
