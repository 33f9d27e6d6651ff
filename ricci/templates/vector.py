"""Elementwise kernels."""

from __future__ import annotations

import functools

from ricci.templates.template import Template

# An old ISA and target, so that every supported driver compiles it for every GPU.
_VECTOR_ADD = """\
.version 6.0
.target sm_50
.address_size 64

// out[i] = a[i] + b[i] for i < n. Any grid is correct; four elements a thread is fastest.
.visible .entry vector_add(.param .u64 a, .param .u64 b, .param .u64 out, .param .u64 n)
{
    .reg .pred %done, %unaligned;
    .reg .u32 %block, %width, %thread, %blocks;
    .reg .u64 %a, %b, %out, %n, %first, %step, %i, %quads, %offset, %at, %bits;
    .reg .f32 %x<4>, %y<4>;

    ld.param.u64 %a, [a];
    ld.param.u64 %b, [b];
    ld.param.u64 %out, [out];
    ld.param.u64 %n, [n];
    cvta.to.global.u64 %a, %a;
    cvta.to.global.u64 %b, %b;
    cvta.to.global.u64 %out, %out;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %blocks, %nctaid.x;
    cvt.u64.u32 %first, %thread;
    mad.wide.u32 %first, %block, %width, %first;
    mul.wide.u32 %step, %blocks, %width;

    // 16-byte accesses need all three arrays aligned.
    or.b64 %bits, %a, %b;
    or.b64 %bits, %bits, %out;
    and.b64 %bits, %bits, 15;
    setp.ne.u64 %unaligned, %bits, 0;
    shr.u64 %quads, %n, 2;
    selp.u64 %quads, 0, %quads, %unaligned;
    mov.u64 %i, %first;
QUADS:
    .pragma "nounroll";
    setp.ge.u64 %done, %i, %quads;
    @%done bra REST;
    shl.b64 %offset, %i, 4;
    add.u64 %at, %a, %offset;
    ld.global.v4.f32 {%x0, %x1, %x2, %x3}, [%at];
    add.u64 %at, %b, %offset;
    ld.global.v4.f32 {%y0, %y1, %y2, %y3}, [%at];
    add.rn.f32 %x0, %x0, %y0;
    add.rn.f32 %x1, %x1, %y1;
    add.rn.f32 %x2, %x2, %y2;
    add.rn.f32 %x3, %x3, %y3;
    add.u64 %at, %out, %offset;
    st.global.v4.f32 [%at], {%x0, %x1, %x2, %x3};
    add.u64 %i, %i, %step;
    bra QUADS;
REST:
    mad.lo.u64 %i, %quads, 4, %first;
SINGLES:
    .pragma "nounroll";
    setp.ge.u64 %done, %i, %n;
    @%done ret;
    shl.b64 %offset, %i, 2;
    add.u64 %at, %a, %offset;
    ld.global.f32 %x0, [%at];
    add.u64 %at, %b, %offset;
    ld.global.f32 %y0, [%at];
    add.rn.f32 %x0, %x0, %y0;
    add.u64 %at, %out, %offset;
    st.global.f32 [%at], %x0;
    add.u64 %i, %i, %step;
    bra SINGLES;
}
"""


@functools.cache
def vector_add() -> Template:
    """`out = a + b` for float32, at any length and alignment: `vector_add().over(n)(a, b, out, n)`."""
    return Template("vector_add", "const f32* a, const f32* b, f32* out, u64 n", _VECTOR_ADD, items_per_thread=4)
