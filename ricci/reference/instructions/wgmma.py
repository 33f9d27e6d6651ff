"""`wgmma`, the asynchronous matrix product of four warps, and `setmaxnreg`."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed, Operand, Vector
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, B64, PRED
from ricci.reference.engine.enums import BarrierMode, Fence, Format, Sparsity
from ricci.reference.engine.semantics import WEAK, Semantics
from ricci.reference.instructions.fragments import accumulator, matmul_immediates, multiplicand
from ricci.reference.instructions.memory_model import ASYNC_PROXY
from ricci.reference.instructions.mma import take_arithmetic, take_shape, take_sparsity, take_types, with_selector

_THREADS, _ROWS_PER_WARP = 128, 16
_FP8_FRACTION_BITS = 13


@rule("wgmma")
def warpgroup(code: Routine, form: Form) -> None:
    action = form.need("mma_async", "fence", "commit_group", "wait_group")
    if action == "mma_async":
        return _multiply(code, form)
    form.need("sync")
    form.take("aligned")
    pending, *_ = *form.operands(action == "wait_group"), 0
    if not isinstance(pending, int) or not 0 <= pending < 2**31:
        raise Malformed("the number of groups must be a constant, 0 or more.")
    name = {"fence": "bar.warp.sync", "commit_group": "wgmma.commit", "wait_group": "wgmma.wait"}[action]
    semantics = Semantics(fence=Fence.WGMMA) if action == "fence" else WEAK
    code.emit(name, code.constant(-1), immediates=[pending], semantics=semantics)


def _choice(operand: Operand, choices: tuple[int, int], what: str) -> int:
    if not isinstance(operand, int) or operand not in choices:
        raise Malformed(f"{what} is the constant {choices[0]} or {choices[1]}.")
    return choices.index(operand)


def _multiply(code: Routine, form: Form) -> None:
    d_type, a_type, b_type, *_ = take_types(form, has_c=False)
    if a_type.bits in (4, 64):
        raise Unsupported(form.name)
    is_sparse = bool(take_sparsity(form, a_type))
    _, n, k = take_shape(
        form, " ".join(f"m64n{n}k{(256 << is_sparse) // a_type.bits}" for n in range(8, 257, 8)), a_type
    )
    a, b = multiplicand(a_type, _ROWS_PER_WARP, k >> is_sparse, is_tall=True), multiplicand(b_type, 8, k, is_tall=False)
    d = accumulator(d_type, _ROWS_PER_WARP, n)
    arithmetic = take_arithmetic(form, a, d, d)
    if a_type.format in (Format.E4M3, Format.E5M2):
        arithmetic = arithmetic._replace(kept_bits=_FP8_FRACTION_BITS, result_bits=_FP8_FRACTION_BITS)
    in_registers = len(form.given) > 1 and isinstance(form.given[1], Vector)
    # The trailing operands: imm-scale-a and -b for floats, then imm-trans for each 16-bit matrix in shared memory.
    signs = 2 if a_type.kind == "f" else 0
    transposes = (1 if in_registers else 2) if a_type.bits == 16 else 0
    sums, a_operand, b_descriptor, *rest = form.operands(4 + 2 * is_sparse + signs + transposes)
    uses_d, *constants = rest[2 * is_sparse :]
    arithmetic = arithmetic._replace(
        negates=sum(_choice(each, (1, -1), "a factor's sign") for each in constants[:signs]) == 1
    )
    *_, transposes_a, transposes_b = 0, 0, *(_choice(each, (0, 1), "a transposition") for each in constants[signs:])
    slots = [code.constant(0) if in_registers else code.read(a_operand, B64), code.read(b_descriptor, B64)]
    slots += code.read(uses_d, PRED), *d.slots(code, sums, written=True)
    slots += a.slots(code, a_operand, written=False) if in_registers else ()
    if is_sparse:
        slots.append(code.read(rest[0], B32))
        arithmetic = with_selector(arithmetic._replace(sparsity=Sparsity.SPARSE), a, rest[1])
    immediates = matmul_immediates(arithmetic, a if in_registers else a._replace(registers=0), b, d, d)
    code.emit(
        "wgmma", code.constant(-1), *slots, immediates=[transposes_a, transposes_b, *immediates], semantics=ASYNC_PROXY
    )
    # One warp's wait releases the shared operands of all four, so all must have issued before any goes on.
    code.emit("barrier", code.constant(0), code.constant(_THREADS), immediates=[BarrierMode.WARPGROUP, True])


@rule("setmaxnreg")
def set_register_count(code: Routine, form: Form) -> None:
    """Only synchronizes the warp, because this device has no limit on registers."""
    for choices in (("inc", "dec"), ("sync",), ("aligned",)):
        form.need(*choices)
    form.type("u32")
    (count,) = form.operands(1)
    if not isinstance(count, int) or count not in range(24, 257, 8):
        raise Malformed("the number of registers is a constant multiple of 8, from 24 to 256.")
    code.emit("bar.warp.sync", code.constant(-1), immediates=[0])
