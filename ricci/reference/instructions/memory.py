"""Loads, stores and atomics. Threads run one at a time here, so every access is already sequentially consistent."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed, Operand
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import SINK, Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B64, BITS, HALVES, INTEGERS, Type
from ricci.reference.engine.enums import NOT_A_FLOAT, AtomicOp, Flag, MemoryOrder, Space, ThreadScope
from ricci.reference.engine.semantics import WEAK, Semantics
from ricci.reference.instructions.memory_model import ATOMIC, semantics_of

SPACES = {
    "global": Space.GLOBAL,
    "local": Space.LOCAL,
    "const": Space.CONST,
    **dict.fromkeys(("shared", "shared::cta"), Space.SHARED),
    "shared::cluster": Space.CLUSTER,
    **dict.fromkeys(("param", "param::entry", "param::func"), Space.PARAM),
}
_TYPES = f"b8 u8 s8 {BITS} b128 {INTEGERS} f32 f64"
_ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
_SCOPES = ("cta", "cluster", "gpu", "sys")
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
CACHE_HINTS = r"L[12]::(evict_(first|normal|last|unchanged)|no_allocate)|L2::(64|128|256)B"
ATOMIC_OPERATIONS = {each.name.lower(): each for each in AtomicOp}
_ASYNC_REDUCTION = Semantics(MemoryOrder.RELAXED, ThreadScope.CLUSTER)
_ATOMIC_TYPES = {
    "add": f"u32 s32 u64 f32 f64 {HALVES}",
    **dict.fromkeys(("min", "max"), f"u32 s32 u64 s64 {HALVES}"),
    **dict.fromkeys(("and", "or", "xor"), "b32 b64"),
    **dict.fromkeys(("inc", "dec"), "u32"),
    "exch": "b32 b64 b128",
    "cas": "b16 b32 b64 b128",
}


def take_space(form: Form) -> Space:
    return SPACES.get(form.take(*SPACES) or "", Space.GENERIC)


def take_width(form: Form) -> int:
    return int((form.take("v2", "v4", "v8") or "v1")[1])


def _take_hints(form: Form) -> tuple[bool, int]:
    """Whether a loop on this access may be waiting for another thread, and how many operands its cache policy adds."""
    ordered = form.take(*_ORDERINGS) not in (None, "weak")
    ordered |= form.take(*_CACHE_OPERATORS) == "cv"
    policies = bool(form.take("L2::cache_hint"))
    for choices in (_SCOPES, ("mmio",), ("nc", "proxy::readonly")):
        form.take(*choices)
    form.drop(CACHE_HINTS)
    return ordered, policies


@rule("ld ldu st")
def load_or_store(code: Routine, form: Form) -> None:
    if form.opcode == "st" and form.take("async"):
        return _store_to_cluster(code, form, None)
    space, width, type, loads = take_space(form), take_width(form), form.type(_TYPES), form.opcode != "st"
    ordered, policies = _take_hints(form)
    first, second, *_ = form.operands(2 + policies)
    data, address = (first, second) if loads else (second, first)
    base, immediates = code.address(address, space)
    if not loads and immediates[0] == Space.CONST:
        raise Malformed("constant memory cannot be written. Use .global.")
    slots, bits = code.elements(data, width, type, written=loads), min(type.bits, 64)
    name = f"load.{'s' if type.kind == 's' else 'u'}{bits}" if loads else f"store.{bits}"
    code.emit(name, base, *slots, immediates=[*immediates, len(slots)], semantics=semantics_of(form.name))
    if loads and ordered:
        code.emit("poll")


@rule("atom red")
def atomic(code: Routine, form: Form) -> None:
    operation = form.need(*ATOMIC_OPERATIONS)
    if form.opcode == "red" and form.take("async"):
        return _store_to_cluster(code, form, operation)
    space, width, type = take_space(form), take_width(form), form.type(_ATOMIC_TYPES[operation])
    _, policies = _take_hints(form)
    flags = form.flags(noftz=Flag.NOFTZ)
    if width > 1 and (type.kind != "f" or width * type.bits > 128):
        raise Malformed("a vector atomic takes up to 16 bytes of floats.")
    returns, swaps = form.opcode == "atom", operation == "cas"
    operands = form.operands(2 + returns + swaps + policies)
    base, immediates = code.address(operands[returns], space)
    values = code.elements(operands[returns + 1], width, type, written=False)
    replacements = code.elements(operands[returns + 2], width, type, written=False) if swaps else values
    results = [code.pool.sink] * len(values)
    if returns and operands[0] != SINK:
        results = code.elements(operands[0], width, type, written=True)
    slots = [slot for triple in zip(results, values, replacements, strict=True) for slot in triple]
    immediates += len(values), *reduction(operation, type, flags)
    code.emit("atomic", base, *slots, immediates=immediates, semantics=semantics_of(form.name, ATOMIC))


def reduction(operation: str | None, type: Type, flags: int = 0) -> list[int]:
    """The engine's `Reduction`. With no operation, a value replaces what is there."""
    if operation is None:
        return [0] * 5
    format = NOT_A_FLOAT if type.format is None else type.format
    if type.is_pair:
        flags |= Flag.PAIR
    return [ATOMIC_OPERATIONS[operation], min(type.bits, 64), type.kind == "s", format, flags]


def effective_address(code: Routine, operand: Operand, space: Space) -> tuple[Slot, Space]:
    """The base plus the offset, in one slot, and the space that it is in."""
    base, (found, offset, mask) = code.address(operand, space)
    return code.compute("and", code.plus(base, offset), code.constant(mask)), Space(found)


def _store_to_cluster(code: Routine, form: Form, operation: str | None) -> None:
    form.need("mbarrier::complete_tx::bytes")
    form.drop("weak|relaxed|cluster")
    space, width = take_space(form), take_width(form)
    type = form.type(f"{_ATOMIC_TYPES[operation]} s64" if operation else "b32 u32 s32 f32 b64 u64 s64 f64")
    if width * type.bits > 128 or space not in (Space.GENERIC, Space.SHARED, Space.CLUSTER):
        raise Unsupported(form.name)
    target, data, barrier = form.operands(3)
    addresses = (effective_address(code, each, space)[0] for each in (target, barrier))
    values = code.elements(data, width, type, written=False)
    immediates = [type.bits // 8, *reduction(operation, type)]
    semantics = semantics_of(form.name, _ASYNC_REDUCTION if operation else WEAK)
    code.emit("st.async", *addresses, *values, immediates=immediates, semantics=semantics)


@rule("prefetch prefetchu applypriority discard")
def cache_hint(code: Routine, form: Form) -> None:
    """There is no cache, and on a GPU these never fault."""
    space = take_space(form)
    form.drop(f"L1|L1::32B|valid_addr|L2|tensormap|{CACHE_HINTS}")
    code.address(form.operands(1, 2)[0], space)


@rule("createpolicy")
def cache_policy(code: Routine, form: Form) -> None:
    """A policy is opaque, and only cache hints read it."""
    form.need("fractional", "range", "cvt")
    form.drop(f"L2|global|{CACHE_HINTS}")
    form.type("b64")
    code.emit("move", code.write(form.operands(1, 2, 4)[0], B64), code.constant(0))
