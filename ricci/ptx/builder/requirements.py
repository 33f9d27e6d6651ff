"""The ISA version and the target that each instruction first appeared in."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from ricci.ptx import isa

OLDEST_TARGET = "sm_50"  # the oldest that a CUDA 12 driver runs


class Requirement(NamedTuple):
    version: isa.Version
    target: str


# A row is groups of alternatives. It applies to an opcode whose name is in the first group, and that has a modifier
# from each later group. An opcode without a row needs only `OLDEST_TARGET`.
_HALF_ARITHMETIC = "add|sub|mul|fma|neg|abs|min|max|setp|ex2|tanh"
_ACCESSES = "ld|st|atom|red"
_ROWS: dict[str, tuple[isa.Version, str]] = {
    "lop3": ((4, 3), "sm_50"),
    "addc|subc|madc u64|s64": ((4, 3), "sm_50"),
    "add|sub|mad cc u64|s64": ((4, 3), "sm_50"),
    "dp4a": ((5, 0), "sm_61"),
    "nanosleep": ((6, 2), "sm_70"),
    "setmaxnreg": ((8, 0), "sm_90a"),
    "griddepcontrol": ((7, 8), "sm_90"),
    # Floats
    f"{_HALF_ARITHMETIC} f16|f16x2": ((4, 2), "sm_53"),
    "neg f16|f16x2": ((6, 0), "sm_53"),
    "abs f16|f16x2": ((6, 5), "sm_53"),
    "ex2 f16|f16x2": ((7, 0), "sm_75"),
    "tanh": ((7, 0), "sm_75"),
    "min|max f16|f16x2|NaN": ((7, 0), "sm_80"),
    "min|max xorsign": ((7, 2), "sm_86"),
    f"{_HALF_ARITHMETIC}|cvt bf16|bf16x2|relu": ((7, 0), "sm_80"),
    "add|sub|mul|setp|ex2|tanh bf16|bf16x2": ((7, 8), "sm_90"),
    "cvt f16x2|tf32": ((7, 0), "sm_80"),
    "cvt f32<bf16": ((7, 1), "sm_80"),
    "cvt tf32 rn|rz": ((7, 8), "sm_90"),
    "cvt bf16 f16|f64|u8|s8|u16|s16|u32|s32|u64|s64": ((7, 8), "sm_90"),
    "cvt e4m3x2|e5m2x2": ((8, 1), "sm_89"),
    "cvt satfinite f16<f32|bf16<f32|f16x2<f32|bf16x2<f32|tf32": ((8, 1), "sm_70"),
    # Warps and barriers
    "shfl|vote sync": ((6, 0), "sm_50"),
    "bar warp": ((6, 0), "sm_50"),
    "barrier": ((6, 0), "sm_50"),
    "bar|barrier cta": ((7, 8), "sm_50"),
    "activemask": ((6, 2), "sm_50"),
    "match": ((6, 0), "sm_70"),
    "elect": ((8, 0), "sm_90"),
    "mapa|getctarank": ((7, 8), "sm_90"),
    "redux": ((7, 0), "sm_80"),
    "barrier|fence|mbarrier|cvta|ld|st|atom|red cluster|shared::cluster": ((7, 8), "sm_90"),
    "barrier cluster relaxed|acquire|release": ((8, 0), "sm_90"),
    "mbarrier": ((7, 0), "sm_80"),
    "mbarrier parity": ((7, 1), "sm_80"),
    "mbarrier try_wait": ((7, 8), "sm_90"),
    "mbarrier acquire|release|cta": ((8, 0), "sm_80"),
    "mbarrier expect_tx|complete_tx|cluster|shared::cluster": ((8, 0), "sm_90"),
    "fence": ((6, 0), "sm_70"),
    "fence async|mbarrier_init": ((8, 0), "sm_90"),
    # Memory
    f"{_ACCESSES} relaxed|acquire|release|acq_rel": ((6, 0), "sm_70"),
    f"{_ACCESSES}|cvta|cp|mbarrier|ldmatrix shared::cta": ((7, 8), "sm_50"),
    "ld|st L1::evict_normal|L1::evict_first|L1::evict_last|L1::no_allocate": ((7, 4), "sm_70"),
    "ld|cp L2::64B|L2::128B": ((7, 4), "sm_75"),
    f"{_ACCESSES}|cp L2::256B|L2::cache_hint": ((7, 4), "sm_80"),
    "ld|st v8": ((8, 8), "sm_100"),
    "atom|red cta|gpu|sys|f64": ((5, 0), "sm_60"),
    "atom|red f16x2": ((6, 2), "sm_60"),
    "atom|red f16|b16": ((6, 3), "sm_70"),
    "atom|red bf16|bf16x2": ((7, 8), "sm_90"),
    "atom|red v2|v4|v8": ((8, 1), "sm_90"),
    "cvta param": ((7, 7), "sm_70"),
    "prefetch tensormap": ((8, 0), "sm_90"),
    "st|red async": ((8, 1), "sm_90"),
    "tensormap": ((8, 3), "sm_90"),
    "createpolicy|applypriority|discard": ((7, 4), "sm_80"),
    "cp": ((7, 0), "sm_80"),
    "cp bulk": ((8, 0), "sm_90"),
    "cp bulk shared::cta<global": ((8, 6), "sm_90"),
    # Matrices
    "ldmatrix": ((6, 5), "sm_75"),
    "movmatrix": ((7, 8), "sm_75"),
    "stmatrix": ((7, 8), "sm_90"),
    "wmma": ((6, 0), "sm_70"),
    "wmma bf16|tf32|f64": ((7, 0), "sm_80"),
    "mma sp|sp::ordered_metadata": ((7, 1), "sm_80"),
    "mma": ((6, 4), "sm_70"),
    "mma m16n8k8|m8n8k16|m8n8k32": ((6, 5), "sm_75"),
    "mma m16n8k16|m16n8k32|m16n8k64|bf16|tf32|f64": ((7, 0), "sm_80"),
    "mma f64 m16n8k4|m16n8k8|m16n8k16": ((7, 8), "sm_90"),
    "mma e4m3|e5m2": ((8, 4), "sm_89"),
    "wgmma": ((8, 0), "sm_90a"),
}
_TABLE = [([set(group.split("|")) for group in row.split()], Requirement(*needs)) for row, needs in _ROWS.items()]


@functools.cache
def requirement(opcode: str) -> Requirement:
    name, *modifiers = opcode.split(".")
    # Destinations come before sources, and some instructions are newer in one direction.
    present = {*modifiers, *(f"{first}<{second}" for first, second in itertools.pairwise(modifiers))}
    rows = [needs for (names, *groups), needs in _TABLE if name in names and all(each & present for each in groups)]
    return Requirement(
        max((row.version for row in rows), default=(0, 0)),
        max((row.target for row in rows), key=_release_order, default=OLDEST_TARGET),
    )


def _release_order(target: str) -> tuple[int, bool]:
    """Orders targets from the oldest to the newest."""
    return int(target.removeprefix("sm_").rstrip("af")), target.endswith(("a", "f"))


def supports(target: str, needed: str) -> bool:
    """Whether code for `target` may use what `needed` introduced. An `a` target's additions are its alone."""
    return target == needed if needed.endswith("a") else _release_order(target) >= _release_order(needed)
