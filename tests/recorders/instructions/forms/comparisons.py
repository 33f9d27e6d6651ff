"""Comparison and selection. Every test meets every type in setp; the other crosses are sampled."""

from recorders.instructions.forms.form import table

ORDERED = "{eq,ne,lt,le,gt,ge}"
FLOAT_TESTS = f"{{{ORDERED}{{u}},num,nan}}"
SCALAR = "{{b,s,u}{16,32,64},f32,f64}"
BOOLEAN = "{and,or,xor}"


def comparisons():
    yield from table(f"setp.{ORDERED}.{{s,u}}{{16,32,64}} setp.{{eq,ne}}.b{{16,32,64}}", "pred = T T")
    yield from table("setp.{lo,ls,hi,hs}.u{16,32,64}", "pred = T T")
    yield from table(f"setp.{FLOAT_TESTS}{{{{.ftz}}.f32,.f64,{{.ftz}}.f16,.bf16}}", "pred = T T")
    both, pair = "pred pred = T T", "$d0|$d1, $a0, $a1"
    yield from table(f"setp.{FLOAT_TESTS}{{{{.ftz}}.f16x2,.bf16x2}}", both, pair)
    yield from table("setp.{eq,lt}.{s32,u64,f32,f64} setp.geu.f32", both, pair, note="p|q")
    yield from table(f"setp.lt.{BOOLEAN}.{{s16,u32,f32,f16,bf16}}", "pred = T T pred")
    combined = f"setp.{{ge.{BOOLEAN}.{{s32,u64,f64}},ltu.{BOOLEAN}.{{f32,f16x2,bf16x2}}}}"
    yield from table(combined, f"{both} pred", f"{pair}, $a2", note="p|q")
    yield from table(combined, f"{both} pred", f"{pair}, !$a2", note="p|q, !c")

    yield from table(f"set.eq.{{u32,s32,f32,f16,bf16}}.{SCALAR} set.{FLOAT_TESTS}.u32.f32", "S = T T")
    yield from table("set.{lt,ge}.f32.{s,u}{32,64}", "S = T T")
    yield from table("set.{lt,neu}.ftz.{u32,f32,f16}.f32", "S = T T")
    yield from table("set.{lt,neu}{{.ftz}.{f16,u16,s16,u32,s32}.f16,.{u16,s16,u32,s32}.bf16,.bf16.f16}", "S = T T")
    yield from table("set.{lt,neu}{{.ftz}.{f16x2,u32,s32}.f16x2,.{bf16x2,u32,s32}.bf16x2}", "S = T T")
    combined = f"set.le.{BOOLEAN}.{{u32.s32,f32.f64,f16.f16,f16x2.f16x2,u32.bf16x2}}"
    yield from table(combined, "S = T T pred")
    yield from table(combined, "S = T T pred", "$d0, $a0, $a1, !$a2", note="!c")

    yield from table(f"selp.{SCALAR}", "T = T T pred")
    yield from table("slct.{b16,u32,s64,f32,f64}.{s32,f32} slct.ftz.{b16,u32,s64,f32,f64}.f32", "S = S S T")
