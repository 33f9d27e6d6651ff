"""The kernels that measuring itself launches. Profiles leave them out."""

from __future__ import annotations

from ricci.profiler import _activity
from ricci.runtime.module import Module, load

CHECK, DELAY = _activity.INTERNAL_KERNELS

PTX = f"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry {CHECK}() {{
    ret;
}}

.visible .entry {DELAY}(.param .u64 nanoseconds) {{
    .reg .u64 %limit, %start, %passed;
    .reg .pred %early;
    ld.param.u64 %limit, [nanoseconds];
    mov.u64 %start, %globaltimer;
AGAIN:
    mov.u64 %passed, %globaltimer;
    sub.u64 %passed, %passed, %start;
    setp.lt.u64 %early, %passed, %limit;
    @%early bra AGAIN;
    ret;
}}
"""


def module() -> Module:
    return load(PTX)
