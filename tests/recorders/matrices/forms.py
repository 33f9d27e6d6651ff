"""A kernel for each form of the matrix instructions. Each block is one trial, with a row of the input to itself."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recorders.matrices import values

TILES = ("m16n16k16", "m8n32k16", "m32n8k16")
# For factors of these types: those of their accumulators, the shapes of mma, and those of wmma.
TYPES = {
    "f16": ("f16 f32", ("m16n8k8", "m16n8k16"), TILES),
    "bf16": ("f32", ("m16n8k8", "m16n8k16"), TILES),
    "tf32": ("f32", ("m16n8k4", "m16n8k8"), ("m16n16k8",)),
    "f64": ("f64", ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"), ("m8n8k4",)),
    "e4m3 e5m2": ("f16 f32", ("m16n8k16", "m16n8k32"), ()),
    "s8 u8": ("s32", ("m8n8k16", "m16n8k16", "m16n8k32"), TILES),
    "s4 u4": ("s32", ("m8n8k32", "m16n8k32", "m16n8k64"), ("m8n8k32",)),
    "b1": ("s32", ("m8n8k128", "m16n8k128", "m16n8k256"), ("m8n8k128",)),
}
LAYOUTS = ("row", "col")
TILE_BYTES, STRIDE_BYTES = 8192, 160  # of the memory that wmma moves from or to
REGION = 20 << 10  # of shared memory, for each factor of a wgmma
SWIZZLES = {0: 0, 128: 1, 64: 2, 32: 3}


class Form(NamedTuple):
    name: str
    body: str  # reads from %in and writes to %out, which are this block's rows
    threads: int
    trials: tuple[str, ...]
    row: Callable[[str], list[np.ndarray]]  # the bytes of a trial's input
    output_bytes: int
    result: str


def bits(kind):
    return 8 if kind in ("e4m3", "e5m2") else int(re.search(r"\d+", kind)[0])


def extents(shape):
    return [int(each) for each in re.findall(r"\d+", shape)]


class Registers(NamedTuple):
    """Each is stored for all threads in turn."""

    role: str
    kind: str
    count: int
    threads: int = 32

    @property
    def size(self):
        return 8 if self.kind == "f64" else 4

    @property
    def nbytes(self):
        return self.count * self.threads * self.size

    def __str__(self):
        return "{" + ", ".join(f"%{self.role}{index}" for index in range(self.count)) + "}"

    def declared(self):
        return f".reg .{self.kind if self.kind in ('f32', 'f64') else 'b32'} %{self.role}<{self.count}>;\n"

    def moved(self, pattern, base, start):
        places = [f"[%at+{start + index * self.threads * self.size}]" for index in range(self.count)]
        lines = [pattern.format(8 * self.size, f"%{self.role}{index}", place) for index, place in enumerate(places)]
        return f"mad.wide.u32 %at, %thread, {self.size}, {base};\n" + "".join(lines)

    def loaded(self, start):
        return self.declared() + self.moved("ld.global.b{0} {1}, {2};\n", "%in", start)

    def stored(self):
        return self.moved("st.global.b{0} {2}, {1};\n", "%out", 0)


def held(role, kind, elements, threads=32):
    return Registers(role, kind, elements * min(bits(kind), 32) // 32 // threads, threads)


def product(name, d, a, b, c):
    starts = itertools.accumulate([0, a.nbytes, b.nbytes])
    body = "".join(each.loaded(start) for each, start in zip((a, b, c), starts, strict=True))
    body += f"{d.declared()}{name} {d}, {a}, {b}, {c};\n{d.stored()}"

    def row(style):
        return [values.operand(name, each.role, each.kind, style, each.nbytes) for each in (a, b, c)]

    return Form(name, body, 32, values.STYLES, row, d.nbytes, d.kind)


def options(kind):
    """What can follow the types."""
    if kind == "b1":
        return ".and.popc", ".xor.popc"
    return ("", ".rn", ".rz", ".rm", ".rp") if kind == "f64" else ("", ".satfinite") if kind[0] in "su" else ("",)


def mma():
    for kinds, (sums, shapes, _) in TYPES.items():
        for shape, a, b, d in itertools.product(shapes, kinds.split(), kinds.split(), sums.split()):
            m, n, k = extents(shape)
            operands = held("d", d, m * n), held("a", a, m * k), held("b", b, n * k), held("c", d, m * n)
            for option in options(a):
                yield product(f"mma.sync.aligned.{shape}.row.col.{d}.{a}.{b}.{d}{option}", *operands)
    for first, second, (d, c) in itertools.product(LAYOUTS, LAYOUTS, [("f16", "f16"), ("f32", "f16"), ("f32", "f32")]):
        operands = held("d", d, 256), held("a", "f16", 128), held("b", "f16", 128), held("c", c, 256)
        yield product(f"mma.sync.aligned.m8n8k4.{first}.{second}.{d}.f16.f16.{c}", *operands)


def tile(role, kind, shape):
    m, n, k = extents(shape)
    if role in "ab" and kind == "f16":
        return Registers(role, kind, 8)
    return held(role, kind, {"a": m * k, "b": n * k}.get(role, m * n))


def layouts(kind, role):
    return LAYOUTS if bits(kind) >= 8 else (LAYOUTS[role == "b"],)


def wmma():
    for kinds, (sums, _, shapes) in TYPES.items():
        for shape, a, d, c in itertools.product(shapes, kinds.split(), sums.split(), sums.split()):
            operands = tile("d", d, shape), tile("a", a, shape), tile("b", a, shape), tile("c", c, shape)
            types = f"{d}.{c}" if a == "f16" else f"{d}.{a}.{a}.{c}"
            for first, second, option in itertools.product(layouts(a, "a"), layouts(a, "b"), options(a)):
                yield product(f"wmma.mma.sync.aligned.{first}.{second}.{shape}.{types}{option}", *operands)


def random_row(name, nbytes, role="a"):
    return lambda style: [values.operand(name, role, "s32", style, nbytes)]


def wmma_move(role, kind, shape, layout, space, strided):
    registers = tile(role, kind, shape)
    name = f"wmma.{'store' if role == 'd' else 'load'}.{role}.sync.aligned.{layout}.{shape}{space}.{kind}"
    stride = f", {STRIDE_BYTES * 8 // bits(kind)}" * strided
    if role == "d":
        body, output_bytes = f"{registers.loaded(0)}{name} [%out], {registers}{stride};\n", TILE_BYTES
    else:
        body, source = (to_shared(TILE_BYTES, 32), "tiles") if space == ".shared" else ("", "%in")
        body += f"{registers.declared()}{name} {registers}, [{source}]{stride};\n{registers.stored()}"
        output_bytes = registers.nbytes
    row = random_row(name, TILE_BYTES, role)
    return Form(name + ", strided" * strided, body, 32, ("bits",), row, output_bytes, "bits")


def wmma_moves():
    moves = set()
    for kinds, (sums, _, shapes) in TYPES.items():
        moves |= {*itertools.product("ab", kinds.split(), shapes), *itertools.product("cd", sums.split(), shapes)}
    for role, kind, shape in sorted(moves):
        for layout in layouts(kind, role):
            yield wmma_move(role, kind, shape, layout, "", strided=False)
            yield wmma_move(role, kind, shape, layout, ".global" if role == "d" else ".shared", strided=True)


def square_move(opcode, count, turn, space):
    """`ldmatrix` or `stmatrix`, with the rows in a jumbled order."""
    name, registers = f"{opcode}.sync.aligned.m8n8.x{count}{turn}{space}.b16", Registers("a", "b32", count)
    body = f"""{to_shared(1024, 32)}{registers.loaded(1024)}
mul.lo.u32 %to, %thread, 37 * 16; and.b32 %to, %to, 1023; mov.u64 %at, tiles; mad.wide.u32 %at, %to, 1, %at;
{"" if space else "cvta.shared.u64 %at, %at;"}
{name} {f"{registers}, [%at]" if opcode == "ldmatrix" else f"[%at], {registers}"};
bar.sync 0; {registers.stored()}
mov.u32 %to, tiles; mad.lo.u32 %to, %thread, 32, %to; mad.wide.u32 %at, %thread, 32, %out;
"""
    for half in (0, 16):
        body += f"ld.shared.v4.b32 {{%word0, %word1, %word2, %word3}}, [%to+{half}];\n"
        body += f"st.global.v4.b32 [%at+{512 + half}], {{%word0, %word1, %word2, %word3}};\n"
    return Form(name, body, 32, ("bits",), random_row(name, 1536), 1536, "bits")


def square_moves():
    for how in itertools.product(("ldmatrix", "stmatrix"), (1, 2, 4), ("", ".trans"), ("", ".shared")):
        yield square_move(*how)
    name, registers = "movmatrix.sync.aligned.m8n8.trans.b16", Registers("a", "b32", 1)
    body = f"{registers.loaded(0)}{name} %a0, %a0;\n{registers.stored()}"
    yield Form(name, body, 32, ("bits",), random_row(name, 128), 128, "bits")


def to_shared(nbytes, threads):
    return f""".shared .align 1024 .b8 tiles[{nbytes}];
.reg .b32 %offset, %to, %word<4>; .reg .pred %more;
shl.b32 %offset, %thread, 4;
copy: mad.wide.u32 %at, %offset, 1, %in;
ld.global.v4.b32 {{%word0, %word1, %word2, %word3}}, [%at];
mov.u32 %to, tiles; add.u32 %to, %to, %offset;
st.shared.v4.b32 [%to], {{%word0, %word1, %word2, %word3}};
add.u32 %offset, %offset, {16 * threads}; setp.lt.u32 %more, %offset, {nbytes}; @%more bra copy;
fence.proxy.async; bar.sync 0;
"""


PLACES = tuple(f"{place} {span}" for span in SWIZZLES for place in ("aligned", "packed", "shifted", "based"))


def descriptor(name, trial, region, transposed):
    """Plain for a trial of the arithmetic, and otherwise in the way that the trial names."""
    start, leading, stride, span, base = 0, 128, 256, 0, 0
    if trial in PLACES:
        place, span = trial.split()[0], int(trial.split()[1])
        unit = 1024 if place != "packed" else 8 * (span or 16)
        start, leading, stride = map(int, values.pick(f"{name} {trial} {region}", 3, range(unit, 2049, unit)))
        start -= unit
        if not transposed:  # a later step along K
            start += int(values.pick(f"{name} {trial}", 1, range(0, span or 1, 32))[0])
        if place in ("shifted", "based"):
            start += int(values.pick(f"{name} {region}", 1, range(128, 1024, 128))[0])
            base = start >> 7 & 7 if place == "based" else 0
    word = region + start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | base << 49 | SWIZZLES[span] << 62
    return np.array([word], "<u8").view("u1")


def warpgroup_product(n, d_kind, a_kind, b_kind, option="", in_registers=False, turns=(0, 0), signs=(1, 1), adds=True):
    k = 256 // bits(a_kind)
    instruction = f"wgmma.mma_async.sync.aligned.m64n{n}k{k}.{d_kind}.{a_kind}.{b_kind}{option}"
    d, a = held("d", d_kind, 64 * n, 128), held("a", a_kind, 64 * k, 128)
    constants = [*signs * (d_kind != "s32"), *turns[in_registers:] * (bits(a_kind) == 16)]
    name = f"{instruction} {'registers' if in_registers else 'shared'} {int(adds)} {' '.join(map(str, constants))}"
    body = f"""{to_shared(2 * REGION, 128)}{d.loaded(2 * REGION + 16 + a.nbytes)}{a.loaded(2 * REGION + 16)}
.reg .b64 %first, %second; .reg .pred %adds;
ld.global.v2.b64 {{%first, %second}}, [%in+{2 * REGION}];
mov.u32 %to, tiles; shr.u32 %to, %to, 4; and.b32 %to, %to, 0x3FFF;
mad.wide.u32 %first, %to, 1, %first; mad.wide.u32 %second, %to, 1, %second;
setp.ne.u32 %adds, {int(adds)}, 0;
wgmma.fence.sync.aligned;
{instruction} {d}, {a if in_registers else "%first"}, %second, {", ".join(["%adds", *map(str, constants)])};
wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
{d.stored()}"""

    def row(trial):
        style = "whole" if trial in PLACES else trial
        return [
            values.operand(name, "a", a_kind, style, REGION),
            values.operand(name, "b", b_kind, style, REGION),
            descriptor(name, trial, 0, turns[0]),
            descriptor(name, trial, REGION, turns[1]),
            values.operand(name, "a", a_kind, style, a.nbytes),
            values.operand(name, "c", d_kind, style, d.nbytes),
        ]

    return Form(name.strip(), body, 128, values.STYLES + PLACES * (n in (48, 64)), row, d.nbytes, d_kind)


def wgmma():
    for kinds, (sums, _, _) in TYPES.items():
        if kinds in ("f64", "s4 u4"):
            continue
        for a, b, d, in_registers in itertools.product(kinds.split(), kinds.split(), sums.split(), (False, True)):
            for option in options(a)[: 1 if a == "b1" else 2]:
                yield warpgroup_product(16, d, a, b, option, in_registers)
                if a == b and not in_registers:
                    yield warpgroup_product(8, d, a, b, option, signs=(-1, 1), adds=False)
    for turns, in_registers in itertools.product(itertools.product((0, 1), (0, 1)), (False, True)):
        if not (in_registers and turns[0]):
            yield warpgroup_product(64, "f16", "f16", "f16", in_registers=in_registers, turns=turns)
    yield warpgroup_product(48, "f32", "bf16", "bf16", turns=(1, 1), signs=(1, -1))
    yield warpgroup_product(48, "f32", "tf32", "tf32", signs=(-1, -1))
    yield warpgroup_product(48, "s32", "s8", "u8")
    yield warpgroup_product(256, "f16", "f16", "f16", turns=(0, 1))
    yield warpgroup_product(136, "f32", "e4m3", "e4m3")


FAMILIES = {
    each.__name__: functools.cache(lambda each=each: tuple(each()))
    for each in (square_moves, mma, wmma, wmma_moves, wgmma)
}
