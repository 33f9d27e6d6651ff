"""Integer, logic and video instructions."""

from recorders.instructions.forms.form import expand, table
from recorders.instructions.values import columns

INTEGER = "{s,u}{16,32,64}"
WORD = "{s,u}{32,64}"
BITS = "b{16,32,64}"
SIGN = "{s32,u32}"

# How to set the carry flag from the last operand, and how to read it back.
SET_FLAG = {"add": "add.cc.u32 %flag, %flag, 0xffffffff;", "sub": "sub.cc.u32 %flag, 0, %flag;"}
GET_FLAG = {"add": "addc.u32 $d1, 0, 0;", "sub": "subc.u32 $d1, 0, 0;"}


def arithmetic():
    yield from table(f"{{add,sub,mul.lo,mul.hi,div,rem,min,max}}.{INTEGER} {{add,sub}}.sat.s32", "T = T T")
    yield from table("{add,min,max}.{s,u}16x2 {min,max}.relu.{s16x2,s32}", "T = T T")
    yield from table(f"mul24.{{lo,hi}}.{SIGN}", "T = T T")
    yield from table(f"{{mad.lo,mad.hi,sad}}.{INTEGER} mad24.{{lo,hi}}.{SIGN} mad{{24}}.hi.sat.s32", "T = T T T")
    yield from table("mul.wide.{s,u}{16,32}", "W = T T")
    yield from table("mad.wide.{s,u}{16,32}", "W = T T W")
    yield from table("{abs,neg}.s{16,32,64}", "T = T")
    yield from table(f"{{dp4a,dp2a.lo,dp2a.hi}}.{SIGN}.{SIGN}", "b32 = S T b32")


def bit_fields():
    yield from table(f"{{popc,clz}}.b{{32,64}} bfind{{.shiftamt}}.{WORD}", "u32 = T")
    yield from table("brev.b{32,64}", "T = T")
    yield from table("fns.b32", "T = T bit offset")
    yield from table(f"bfe.{WORD}", "T = T position position")
    yield from table("bfi.b{32,64}", "T = T T position position")
    yield from table(f"szext.{{clamp,wrap}}.{SIGN}", "T = T position")
    yield from table("bmsk.{clamp,wrap}.b32", "T = position position")


def _chained(instruction, setter, getter, note=""):
    operands = ["T"] * (3 if instruction.startswith("mad") else 2)
    syntax = ", ".join(["$d0", *(f"$a{index}" for index in range(len(operands)))])
    before = f"selp.u32 %flag, 1, 0, $a{len(operands)}; {SET_FLAG[setter]}"
    signature = f"T u32 = {' '.join(operands)} pred"
    return table(instruction, signature, syntax, note=note, before=before, after=GET_FLAG[getter])


def carries():
    """Each sets the flag first and reads it last, which also shows the forms that must ignore or keep it."""
    for instruction in expand(f"{{add.cc,addc,addc.cc,mad.{{lo,hi}}.cc,madc.{{lo,hi}}{{.cc}}}}.{WORD}"):
        yield from _chained(instruction, "add", "add")
    for instruction in expand(f"{{sub.cc,subc,subc.cc}}.{WORD}"):
        yield from _chained(instruction, "sub", "sub")
    for bits in (32, 64):
        yield from _chained(f"addc.cc.u{bits}", "sub", "add", "after sub.cc")
        yield from _chained(f"subc.cc.u{bits}", "add", "sub", "after add.cc")
        yield from _chained(f"add.cc.u{bits}", "add", "sub", "before subc")
        yield from _chained(f"sub.cc.u{bits}", "sub", "add", "before addc")


def logic():
    yield from table(f"{{and,or,xor}}.{{pred,{BITS}}}", "T = T T")
    yield from table(f"{{not,mov}}.{{pred,{BITS}}} cnot.{BITS}", "T = T")
    yield from table(f"shl.{BITS} shr.{{{BITS},{INTEGER}}}", "T = T position")
    yield from table("shf.{l,r}.{clamp,wrap}.b32", "T = T T position")
    yield from table("prmt.b32{,.f4e,.b4e,.rc8,.ecl,.ecr,.rc16}", "b32 = b32 b32 selector")
    for truth in [0x00, 0xFF, 0x96, 0xE8, 0xCA, 0x1A, *(1 << bit for bit in range(8))]:
        yield from table("lop3.b32", "T = T T T", f"$d0, $a0, $a1, $a2, {truth}", note=f"{truth:#04x}")
    for truth in (0x80, 0x1A):
        syntax = f"$d0|$d1, $a0, $a1, $a2, {truth}, $a3"
        yield from table("lop3.{and,or}.b32", "T pred = T T T pred", syntax, note=f"{truth:#04x}")


def moves():
    for bits, count in [(16, 2), (32, 2), (32, 4), (64, 2), (64, 4)]:
        parts = f" b{bits // count}" * count
        sources, targets = (", ".join(f"${role}{index}" for index in range(count)) for role in "ad")
        yield from table(f"mov.b{bits}", f"T = {parts}", f"$d0, {{{sources}}}", note=f"pack {count}")
        yield from table(f"mov.b{bits}", f"{parts} = T", f"{{{targets}}}, $a0", note=f"unpack {count}")
    yield from table("mov.b64", "b32 = T", "{_, $d0}, $a0", note="unpack high")
    yield from table("mov.b32", "b16 = T", "{$d0, _}, $a0", note="unpack low")
    yield from table("mov.b128", "b64 b64 = b64 b64", "{$d0, $d1}, %wide0", before="mov.b128 %wide0, {$a0, $a1};")
    yield from table("mov.f{32,64}", "T = T")


def video():
    for lanes, kind in [(2, "b16x2"), (4, "b8x4")]:
        signature = f"b32 = {kind} {kind} b32"
        # The third operand is only accumulated, so the first two get the whole cross.
        inputs = (*columns(kind, kind), columns("b32", "b32")[1])
        arithmetic = f"v{{add,sub,avrg,absdiff,min,max}}{lanes}.{SIGN}.{SIGN}.{SIGN}{{,.sat,.add}}"
        yield from table(arithmetic, signature, inputs=inputs)
        yield from table(f"vset{lanes}.{SIGN}.{SIGN}.{{eq,ne,lt,le,gt,ge}}{{.add}}", signature, inputs=inputs)
