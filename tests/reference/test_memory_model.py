"""Each access keeps its ordering and scope, and each fence its kind. The defaults are those of the PTX ISA."""

import pytest
from support import toolkit
from support.kernels import FIRST_LINE, ptx

from ricci.reference.driver.library import Library
from ricci.reference.engine.semantics import WEAK

BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
TO_CLUSTER = "shared::cluster.mbarrier::complete_tx::bytes"

# Each with the fields that differ from a weak, generic access.
CASES = {
    "ld.global.b32 %r1, [%d0]": "",
    "ld.global.cv.b32 %r1, [%d0]": "",
    "ld.global.nc.b32 %r1, [%d0]": "proxy=READONLY",
    "ld.volatile.shared.b32 %r1, [%r0]": "order=VOLATILE scope=SYS",
    "ld.relaxed.cta.b32 %r1, [%d0]": "order=RELAXED scope=CTA",
    "ld.acquire.gpu.global.b32 %r1, [%d0]": "order=ACQUIRE scope=GPU",
    "st.weak.global.b32 [%d0], 1": "",
    "st.release.cluster.shared::cluster.b32 [%r0], 1": "order=RELEASE scope=CLUSTER",
    "st.mmio.relaxed.sys.global.b32 [%d0], 1": "order=RELAXED scope=SYS",
    "atom.global.add.u32 %r1, [%d0], 1": "order=RELAXED scope=GPU",
    "atom.shared::cta.add.u32 %r1, [%r0], 1": "order=RELAXED scope=GPU",
    "atom.acq_rel.cta.cas.b32 %r1, [%d0], 0, 1": "order=ACQ_REL scope=CTA",
    "red.release.global.add.u32 [%d0], 1": "order=RELEASE scope=GPU",
    "red.sys.global.add.u32 [%d0], 1": "order=RELAXED scope=SYS",
    "mbarrier.init.shared.b64 [%r0], 1": "",
    "mbarrier.arrive.shared.b64 %d1, [%r0]": "order=RELEASE scope=CTA",
    "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%r0]": "order=RELAXED scope=CLUSTER",
    "mbarrier.expect_tx.shared.b64 [%r0], 16": "order=RELAXED scope=CTA",
    "mbarrier.try_wait.parity.shared.b64 %p0, [%r0], 0": "order=ACQUIRE scope=CTA",
    "mbarrier.test_wait.acquire.cluster.shared.b64 %p0, [%r0], %d1": "order=ACQUIRE scope=CLUSTER",
    "barrier.cluster.arrive": "order=RELEASE scope=CLUSTER",
    "barrier.cluster.arrive.relaxed": "order=RELAXED scope=CLUSTER",
    "barrier.cluster.wait": "order=ACQUIRE scope=CLUSTER",
    "cp.async.ca.shared.global [%r0], [%d0], 4": "",
    f"{BULK_LOAD} [%r0], [%d0], 16, [%r1]": "proxy=ASYNC",
    "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%d0, {%r1}], [%r0]": "proxy=ASYNC",
    "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%d0], [%r0], 16": (
        "order=RELAXED scope=GPU proxy=ASYNC"
    ),
    f"st.async.{TO_CLUSTER}.b32 [%r0], %r2, [%r1]": "",
    f"red.async.relaxed.cluster.{TO_CLUSTER}.add.u32 [%r0], %r2, [%r1]": "order=RELAXED scope=CLUSTER",
    "nanosleep.u32 1": "",
    "membar.cta": "order=SC scope=CTA fence=THREAD",
    "membar.gl": "order=SC scope=GPU fence=THREAD",
    "fence.gpu": "order=ACQ_REL scope=GPU fence=THREAD",
    "fence.sc.sys": "order=SC scope=SYS fence=THREAD",
    "fence.acquire.sync_restrict::shared::cluster.cluster": (
        "order=ACQUIRE scope=CLUSTER fence=THREAD fenced_space=CLUSTER"
    ),
    "fence.mbarrier_init.release.cluster": "order=RELEASE scope=CLUSTER fence=MBARRIER_INIT",
    "membar.proxy.alias": "proxy=ALIAS fence=PROXY",
    "fence.proxy.async": "proxy=ASYNC fence=PROXY",
    "fence.proxy.async.global": "proxy=ASYNC fence=PROXY fenced_space=GLOBAL",
    "fence.proxy.async.shared::cta": "proxy=ASYNC fence=PROXY fenced_space=SHARED",
    "fence.proxy.async::generic.release.sync_restrict::shared::cta.cluster": (
        "order=RELEASE scope=CLUSTER proxy=ASYNC fence=PROXY fenced_space=SHARED"
    ),
    "fence.proxy.tensormap::generic.acquire.gpu [%d0], 128": "order=ACQUIRE scope=GPU proxy=TENSORMAP fence=PROXY",
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%d0], [%r0], 128": (
        "order=RELEASE scope=GPU proxy=TENSORMAP fence=PROXY"
    ),
    "wgmma.fence.sync.aligned": "fence=WGMMA",
}


def hopper_ptx(body):
    return ptx(body).replace(".version 8.0\n.target sm_90", ".version 8.6\n.target sm_90a")


def described(semantics):
    return " ".join(f"{name}={value.name}" for name, value in semantics._asdict().items() if value)


@pytest.mark.parametrize("instruction", CASES)
def test_one_operation_keeps_the_semantics(instruction):
    linked = Library(hopper_ptx(f"{instruction};").encode()).kernel("k").linked
    ops = [op for op in linked.ops if op.origin.line == FIRST_LINE]
    assert ops and not linked.unsupported
    kept = [described(op.semantics) for op in ops if op.semantics != WEAK]
    assert kept == ([CASES[instruction]] if CASES[instruction] else [])


def test_ptxas_accepts_every_case():
    assert toolkit.ptxas(hopper_ptx("".join(f"{each};\n" for each in CASES)), "sm_90a").startswith(b"\x7fELF")
