"""The PTX builder: its checks, its constants, and its choice of version and target."""

import math
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from support import toolkit
from support.versions import with_older_target, with_older_version

import ricci
from ricci.ptx.builder import SINK, Address, Builder
from ricci.ptx.builder.values import TYPES, float_bits

# An opcode and its operands: a type is a register, `4*type` a vector, @ a global address and & a shared one.
INSTRUCTIONS = """
lop3.b32 b32 b32 b32 b32 150
add.cc.u64 u64 u64 u64
dp4a.u32.u32 u32 u32 u32 u32
nanosleep.u32 u32
griddepcontrol.wait
add.f16x2 f16x2 f16x2 f16x2
neg.f16 f16 f16
abs.f16 f16 f16
ex2.approx.f16 f16 f16
tanh.approx.f32 f32 f32
max.NaN.f32 f32 f32 f32
max.xorsign.abs.f32 f32 f32 f32
fma.rn.bf16 bf16 bf16 bf16 bf16
add.bf16 bf16 bf16 bf16
cvt.rn.f16.f64 f16 f64
cvt.rn.bf16.f32 bf16 f32
cvt.f32.bf16 f32 bf16
cvt.rn.f16x2.f32 f16x2 f32 f32
cvt.rna.tf32.f32 tf32 f32
cvt.rn.tf32.f32 tf32 f32
cvt.rn.bf16.s32 bf16 s32
cvt.rn.satfinite.e4m3x2.f32 e4m3x2 f32 f32
cvt.rn.satfinite.f16.f32 f16 f32
shfl.sync.bfly.b32 b32 b32 1 31 -1
bar.warp.sync -1
barrier.sync 0
barrier.cta.sync 0
activemask.b32 b32
redux.sync.add.u32 u32 u32 -1
barrier.cluster.arrive
barrier.cluster.arrive.relaxed
mbarrier.init.shared.b64 & 1
mbarrier.test_wait.parity.shared.b64 pred & 0
mbarrier.try_wait.parity.shared.b64 pred & 0
mbarrier.arrive.release.cta.shared.b64 b64 &
mbarrier.arrive.expect_tx.shared.b64 _ & 16
fence.acq_rel.gpu
fence.proxy.async
ld.global.nc.v4.f32 4*f32 @
ld.acquire.gpu.global.u32 u32 @
ld.shared::cta.u32 u32 &
ld.shared::cluster.u32 u32 &
ld.global.L1::no_allocate.u32 u32 @
ld.global.L2::128B.u32 u32 @
ld.global.L2::cache_hint.u32 u32 @ b64
atom.global.cas.b64 b64 @ b64 b64
atom.global.add.f64 f64 @ f64
red.global.add.noftz.f16x2 @ f16x2
red.global.add.noftz.f16 @ f16
red.global.add.noftz.bf16 @ bf16
red.global.add.v2.f32 @ 2*f32
cvta.param.u64 u64 u64
prefetch.tensormap @
cp.async.cg.shared.global & @ 16
cp.async.bulk.global.shared::cta.bulk_group @ & 16
cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes & @ 16 &
ldmatrix.sync.aligned.m8n8.x4.shared.b16 4*b32 &
movmatrix.sync.aligned.m8n8.trans.b16 b32 b32
stmatrix.sync.aligned.m8n8.x4.shared.b16 & 4*b32
mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 8*f32 2*b32 2*b32 8*f32
mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 4*f32 2*b32 1*b32 4*f32
mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 4*f32 4*b32 2*b32 4*f32
mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 4*f64 2*f64 1*f64 4*f64
mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 4*f32 4*b32 2*b32 4*f32
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 4*f32 b64 b64 pred 1 1 0 0
""".strip().splitlines()


def operand(k, word):
    count, star, type = word.rpartition("*")
    if star:
        return [k.register(type) for _ in range(int(count))]
    if word in "@&":
        return Address(k.register("u64" if word == "@" else "u32"))
    return SINK if word == "_" else k.register(word) if word in TYPES else int(word)


@pytest.mark.parametrize("line", INSTRUCTIONS, ids=lambda line: line.split()[0])
def test_ptxas_agrees_on_the_lowest_version_and_target(line):
    k = Builder("k")
    opcode, *words = line.split()
    k.emit(opcode, *(operand(k, word) for word in words))
    machine = "sm_90a" if k.target == "sm_90a" else "sm_90"
    assert toolkit.ptxas(k.text(), machine).startswith(b"\x7fELF")
    for older in filter(None, (with_older_version(k.text()), with_older_target(k.text()))):
        with pytest.raises(AssertionError, match="requires|not support"):
            toolkit.ptxas(older, machine)


def test_a_fixed_target_sets_the_least_version_and_refuses_what_it_lacks():
    k = Builder("k", "sm_86")
    assert k.text().startswith(".version 7.1\n.target sm_86\n")
    with pytest.raises(ricci.ArgumentError, match="fence.proxy.async needs sm_90 or newer, but k is for sm_86"):
        k.emit("fence.proxy.async")
    with pytest.raises(ricci.ArgumentError, match="needs sm_90a, but k is for sm_100"):
        Builder("k", "sm_100").emit("wgmma.fence.sync.aligned")
    assert "fence" not in k.text()


MISTAKES = {
    "operand 3: expected a .f32, but %count is a .u32": lambda k, x, n: k.compute("add.f32", x, n),
    "expected a .u64, but %count is a .u32": lambda k, x, n: k.compute("mad.wide.u32", n, n, n),
    "takes 3 operands": lambda k, x, n: k.compute("add.f32", x),
    "expected an integer": lambda k, x, n: k.compute("add.u32", n, 1.5),
    "does not fit": lambda k, x, n: k.compute("add.u32", n, 2**32),
    "too large for a .f32": lambda k, x, n: k.compute("add.f32", x, 1e39),
    "no .f16 literals": lambda k, x, n: k.compute("neg.f16", 1.0),
    "operand 1: got the int 1. Pass a register": lambda k, x, n: k.emit("mov.u32", 1, n),
    "Pass a ricci.ptx.builder.Address": lambda k, x, n: k.compute("ld.global.f32", n),
    "Hold an address": lambda k, x, n: k.compute("ld.global.f32", Address(x)),
    "got 2 values. Pass 4": lambda k, x, n: k.emit("st.shared.v4.f32", Address(n), [x, x]),
    "does not give one register": lambda k, x, n: k.compute("ld.shared.v2.f32", Address(n)),
    "must be a predicate": lambda k, x, n: k.emit("ret", when=n),
    "negates only predicates": lambda k, x, n: ~n,
    "Did you mean 'sqrt'": lambda k, x, n: k.compute("sqr.f32", x),
    "has no type": lambda k, x, n: k.compute("add", x, x),
    "not a PTX type": lambda k, x, n: k.register("i32"),
    "not a PTX name": lambda k, x, n: k.register("u32", "two words"),
    "not a known special": lambda k, x, n: k.special("tid"),
    "not a known target": lambda k, x, n: Builder("k", "hopper"),
    "labels that are nowhere: LOST": lambda k, x, n: (k.label("lost"), k.text()),
    "placed already": lambda k, x, n: [k.place(label) for label in [k.label("twice")] * 2],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    k = Builder("k")
    with pytest.raises(ricci.ArgumentError, match=message):
        MISTAKES[message](k, k.register("f32", "x"), k.register("u32", "count"))


@pytest.mark.parametrize(("type", "dtype"), [("f16", "float16"), ("f32", "float32"), ("f64", "float64")])
def test_constants_round_as_numpy_does(type, dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    tiny = float(limits.smallest_subnormal)
    values = [0.0, -0.0, 0.1, math.inf, -math.inf, float(limits.max), tiny, tiny / 2, -tiny / 4, 1.5 * tiny]
    values += np.ldexp(rng.uniform(-1, 1, 2000), rng.integers(limits.minexp - 12, limits.maxexp, 2000)).tolist()
    expected = np.array(values).astype(dtype).view(f"u{limits.bits // 8}")
    assert [float_bits(value, TYPES[type]) for value in values] == expected.tolist()


def test_bfloat16_constants_round_once():
    assert float_bits(-0.1, TYPES["bf16"]) == np.array(-0.1, ml_dtypes.bfloat16).view("uint16")
    assert float_bits(1 + 2**-8, TYPES["bf16"]) == 0x3F80
    assert float_bits(1 + 2**-8 + 2**-40, TYPES["bf16"]) == 0x3F81


def test_a_built_kernel_runs(device):
    k = Builder("odd_sums", threads=8)
    out = k.compute("ld.param.u64", Address(k.parameter("out", "u64")), name="out")
    k.comment("Names that clash are changed, and so is this: é")
    thread, total = k.special("tid.x", "tid"), k.constant("f32", 0.1, "f0")
    with k.for_("u32", 0, thread) as index:
        even = k.compute("setp.eq.b32", k.compute("and.b32", index, 1), 0, name="out")
        with k.if_(~even):
            k.emit("add.rn.f32", total, total, k.compute("cvt.rn.f32.u32", index))
        k.emit("add.rn.f32", total, total, k.compute("cvt.f32.f16", k.constant("f16", 0.5)), when=even)
    slot = k.compute("mad.lo.u32", thread, 4, k.compute("mov.u32", k.shared("staged", None)))
    k.emit("st.shared.f32", Address(slot), total)
    k.emit("st.f32", Address(k.compute("mad.wide.u32", thread, 4, out)), k.compute("ld.shared.f32", Address(slot)))
    assert "0f3DCCCCCD" in k.text()
    assert toolkit.ptxas(k.text()).startswith(b"\x7fELF")
    result = ricci.empty(8, "float32")
    ricci.load(k.text())["odd_sums"].configure(1, shared=32)(result)
    assert result.numpy().tolist() == np.cumsum([0.1, 0.5, 1, 0.5, 3, 0.5, 5, 0.5], dtype="float32").tolist()


def test_ptx_is_written_without_numpy_or_a_driver(monkeypatch):
    monkeypatch.setenv("RICCI_LIBCUDA", "/no/such/driver.so")
    code = "import sys, ricci; print(ricci.templates.adam('bfloat16').ptx[:8], 'numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == ".version False\n"
