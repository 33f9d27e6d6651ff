"""Mistakes with clusters and tensor cores that the reference device reports."""

import runpy

import numpy as np
import pytest
from support.kernels import from_ptx
from support.standin import ROOT

import ricci

pytestmark = pytest.mark.usefixtures("reference")

EXAMPLE = runpy.run_path(str(ROOT / "examples/hopper_gemm.py"))
WAIT = 'asm volatile("wgmma.wait_group.sync.aligned 0;" : ALL(sums)::"memory");'


def gemm_with(*edits):
    """The example's product of ones, with each (old, new) made in its source."""
    source = EXAMPLE["SOURCE"].read_text()
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    a, c = np.ones((256, 512), "float16"), np.zeros((256, 256), "float16")
    EXAMPLE["gemm"](ricci.compile(source, arch="sm_90a")["hopper_gemm"], a, a, c)
    return c


MISTAKES = {
    "no wait": ([(WAIT, "")], "result of a wgmma that is still under way"),
    "no commit": ([("wgmma.commit_group.sync.aligned;", "")], "result of a wgmma that is still under way"),
    "a stage freed too early": (
        [
            (WAIT, ""),
            ("#pragma unroll\n    for (int i", f"{WAIT}\n    for (int i"),
            ("stage.a, a, {step * ", "stage.a, a, {step * 2 * "),
        ],
        "an operand in shared memory changed while this was under way",
    ),
    "a stage freed one product too early": (
        [(WAIT, WAIT.replace("aligned 0", "aligned 1")), ("#pragma unroll\n    for (int i", f"{WAIT}\n    for (int i")],
        "a copy into an operand was under way",
    ),
    "one block left out of a multicast": ([("0b11", "0b01")], "an mbarrier can never complete"),
    "a wrong count of consumers": ([("threadIdx.x], 4)", "threadIdx.x], 5)")], "lacks 1 arrival"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_the_example_gemm(name):
    edits, message = MISTAKES[name]
    with pytest.raises(ricci.CudaError, match=message) as caught:
        gemm_with(*edits)
    assert "PTX line" in str(caught.value)
    assert (gemm_with() == 512).all()


def test_a_product_of_tiles_that_were_not_waited_for_is_reported():
    steps = ("(k + DEPTH - 1) / DEPTH", "1")
    assert (gemm_with(steps) == 64).all()
    with pytest.raises(ricci.CudaError, match="a copy into an operand was under way"):
        gemm_with(steps, ("wait(&shared.full[step % STAGES], step / STAGES % 2);", ""))


SHARED = ".shared .align 1024 .b8 s[1024];\n"
OTHER = "mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1; mov.u32 %r2, s; mapa.shared::cluster.u32 %r3, %r2, %r1;"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r4, %r5}, %d1, %d1, 0, 1, 1, 0, 0;"
DESCRIBE = "mov.u64 %d1, s; bfe.u64 %d1, %d1, 4, 14;"
TILE = "wmma.load.c.sync.aligned.row.m16n16k16.f16 {%r4, %r5, %r6, %r7}"
MISUSES = {
    "a rank too large": (
        1,
        "mapa.shared::cluster.u32 %r3, s, 2; ld.shared::cluster.u32 %r4, [%r3];",
        "a block that the cluster does not have",
    ),
    "an overrun in another block": (
        1,
        f"{OTHER} st.shared::cluster.u32 [%r3+1024], 1;",
        "out-of-bounds write.* 0 bytes past the end of.* s",
    ),
    "a wait on another block's mbarrier": (
        1,
        f"mbarrier.init.shared.b64 [s], 1; {SYNC} {OTHER} mbarrier.try_wait.parity.shared.b64 %p0, [%r3], 0;",
        "may only arrive at an mbarrier of another block",
    ),
    "a store counted in the wrong block": (
        1,
        f"mbarrier.init.shared.b64 [s], 1; {SYNC} {OTHER}"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r3+8], 1, [s];",
        "not in the block that is written to",
    ),
    "a block that has exited": (1, f"{OTHER} ld.shared::cluster.u32 %r4, [%r3];", "a block that has exited"),
    "a block that exits under its own copy": (
        1,
        f"mbarrier.init.shared.b64 [s], 1; {SYNC} {OTHER} "
        f"cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%r3+16], [s+32], 16, [%r3]; {SYNC}",
        "exits while a copy from its shared memory",
    ),
    "an mbarrier that is not there yet": (
        1,
        f"mbarrier.init.shared.b64 [s], 1; {OTHER} mbarrier.arrive.shared::cluster.b64 _, [%r3]; {SYNC}",
        "mbarrier of another block is not initialized",
    ),
    "two arrivals": (1, f"barrier.cluster.arrive; {SYNC}", "arrives at the cluster's barrier twice"),
    "a wait with no arrival": (1, "barrier.cluster.wait;", "without arriving"),
    "a cluster barrier against a block's": (
        64,
        f"setp.lt.u32 %p0, %r0, 32; @%p0 bar.sync 0; {SYNC}",
        "deadlock.*32 threads at the cluster's barrier",
    ),
    "half a warpgroup": (64, DESCRIBE + PRODUCT, "needs a whole warpgroup"),
    "a warp that skips a product": (
        128,
        f"{DESCRIBE} setp.lt.u32 %p0, %r0, 96; @%p0 {PRODUCT} bar.sync 0;",
        "deadlock.*96 threads at wgmma.*rest of the warpgroup",
    ),
    "a descriptor that overruns": (
        128,
        f"{DESCRIBE} or.b64 %d1, %d1, {16 << 32}; {PRODUCT}",
        "out-of-bounds read.* past the end of.* s",
    ),
    "a descriptor for each lane": (
        128,
        f"{DESCRIBE} mad.wide.u32 %d1, %r0, 1, %d1; {PRODUCT}",
        "different descriptors",
    ),
    "half a warp": (16, f"{TILE}, [s];", "all 32"),
    "a tile for each lane": (32, f"mad.wide.u32 %d1, %r0, 32, %d0; {TILE}, [%d1];", "different addresses or strides"),
    "a tile that overruns": (32, f"{TILE}, [%d0], 32;", "out-of-bounds read.*past the end of argument 1"),
    "an odd stride": (32, f"{TILE}, [%d0], 9;", "misaligned"),
}


@pytest.mark.parametrize("name", MISUSES)
def test_misuse_is_reported(name):
    threads, body, message = MISUSES[name]
    with pytest.raises(ricci.CudaError, match=message):
        from_ptx(body, SHARED).configure(2, threads, cluster=2)(np.zeros(512, "uint8"))


@pytest.mark.parametrize(
    "instruction",
    [
        "mma.sync.aligned.m16n8k8.col.col.f16.f16.f16.f16 {%r1, %r2}, {%r1, %r2}, {%r1}, {%r1, %r2};",
        PRODUCT.replace("n8", "n12"),
    ],
)
def test_other_forms_are_refused_by_name(instruction):
    with pytest.raises(ricci.PtxError, match=instruction.split()[0]):
        from_ptx(instruction)[1, 128](None)


def test_fp8_products_may_be_added_up_before_their_commit():
    """As Triton does for `max_num_imprecise_acc`."""
    ones = "mov.u32 %r2, s; mad.lo.u32 %r1, %r0, 4, %r2; st.shared.u32 [%r1], 0x38383838;"
    product = "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%f0, %f1, %f2, %f3}, %d1, %d1, 0, 1, 1;"
    start, add = f"{ones} bar.sync 0; {DESCRIBE} {product}", "add.f32 %f4, %f0, %f1;"
    commit, end = "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0; st.global.f32 [%d0], %f4;"
    out = np.zeros(1, "float32")
    from_ptx(start + add + commit + end, SHARED)[1, 128](out)
    assert out[0] == 64
    with pytest.raises(ricci.CudaError, match="still under way"):
        from_ptx(start + commit + add + end, SHARED)[1, 128](out)


def test_an_arrival_after_copies_takes_the_address_that_libcudacxx_gives():
    body = """mov.u32 %r1, s; mbarrier.init.shared.b64 [s], 1; cp.async.ca.shared.global [s+8], [%d0], 4;
        cp.async.mbarrier.arrive.noinc.b64 [%r1]; mbarrier.test_wait.parity.shared.b64 %p0, [s], 0;
        ld.shared.u32 %r2, [s+8]; @%p0 st.global.u32 [%d0+4], %r2;"""
    out = np.array([7, 0], "uint32")
    from_ptx(body, SHARED)[1, 1](out)
    assert out[1] == 7


@pytest.mark.parametrize(
    "body",
    [
        "wgmma.fence.sync; wgmma.commit_group.sync; wgmma.wait_group.sync 0;",
        "tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [s], 4, 0;",
        "mbarrier.init.shared.b64 [s], 1;"
        "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.s64 [s+8], -1, [s];",
    ],
)
def test_rare_spellings_run(body):
    from_ptx(body, SHARED)[1, 128](None)


def store_through_own_map(box, element_stride=1, swizzle=0):
    fields = [("rank", len(box) - 1), ("swizzle_mode", swizzle)]
    for axis, extent in enumerate(box):
        fields += ("box_dim", f"{axis}, {extent}"), ("element_stride", f"{axis}, {element_stride}")
    body = "add.u64 %d1, %d0, 128; tensormap.replace.tile.global_address.global.b1024.b64 [%d0], %d1;"
    body += "".join(f"tensormap.replace.tile.{name}.global.b1024.b32 [%d0], {value};" for name, value in fields)
    body += (
        f"cp.async.bulk.tensor.{len(box)}d.global.shared::cta.bulk_group [%d0, {{{', '.join('0' * len(box))}}}], [s];"
    )
    out = ricci.zeros(256, "uint8")
    from_ptx(body + "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;", SHARED)[1, 1](out)
    return out.numpy()[128:]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([(0, 60000, 60000, 60000, 60000)], "box must be from 1 to 256"),
        ([(2**16 + 16,)], "box must be from 1 to 256"),
        ([(3,)], "multiple of 16 bytes"),
        ([(64,), 1, 1], "no wider than its swizzle"),
        ([(16,), 0], "element strides must be from 1 to 8"),
        ([(16,), 257], "element strides must be from 1 to 8"),
        ([(16,), 1, 4], "swizzle that sm_90 lacks"),
    ],
)
def test_a_map_that_a_kernel_makes_must_keep_the_rules(fields, message):
    with pytest.raises(ricci.CudaError, match=message):
        store_through_own_map(*fields)
    assert store_through_own_map((16,))[0] == 0xFF
