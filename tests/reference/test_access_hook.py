"""The engine's one hook hears of every access, once."""

import collections

import numpy as np
import pytest
from support import tiles
from support.kernels import from_cuda, from_ptx

import ricci
from ricci.reference.engine.enums import AccessKind, Fence, MemoryOrder, Proxy, Space, ThreadScope
from ricci.reference.engine.semantics import Semantics
from ricci.reference.run import launch

pytestmark = pytest.mark.usefixtures("reference")

SHARED = ".shared .align 128 .b8 s[512];"
START = "mov.u32 %r1, s; mad.lo.u32 %r2, %r0, 16, %r1; mad.wide.u32 %d1, %r0, 16, %d0;"
MBARRIER = "mbarrier.init.shared.b64 [s+504], 1;"
SIGNALS = "mbarrier::complete_tx::bytes"
WMMA = "sync.aligned.row.m16n16k16.global.f16"
TO_MBARRIER = "MBARRIER_SIGNAL SHARED 8"

# Threads, code, and the accesses of its last instruction: kind, space and total bytes.
CASES = {
    "ld": (32, "ld.global.v2.b32 {%r3, %r4}, [%d1];", "LOAD GLOBAL 256"),
    "ld.param": (5, "ld.param.u64 %d2, [out];", "LOAD PARAM 40"),
    "ld.const": (3, "ld.const.u32 %r3, [c];", "LOAD CONST 12"),
    "st": (40, "st.shared.u8 [%r1], 1;", "STORE SHARED 40"),
    "st.local": (2, ".local .u32 l; st.local.u32 [l], 1;", "STORE LOCAL 8"),
    "predicated": (32, "setp.lt.u32 %p0, %r0, 3; @%p0 st.u32 [%d1], 1;", "STORE GLOBAL 12"),
    "two spaces at once": (
        4,
        "setp.eq.u32 %p0, %r0, 1; cvta.shared.u64 %d2, s; selp.b64 %d2, %d2, %d1, %p0; ld.u32 %r3, [%d2];",
        "LOAD GLOBAL 12, LOAD SHARED 4",
    ),
    "atom": (32, "atom.global.add.u32 %r3, [%d0], 1;", "ATOMIC GLOBAL 128"),
    "red": (7, "red.shared.add.u64 [s], 1;", "ATOMIC SHARED 56"),
    "ldmatrix": (32, "ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r3, %r4}, [%r2];", "LOAD SHARED 256"),
    "stmatrix": (32, "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r2], {%r0};", "STORE SHARED 128"),
    "wmma.load": (32, f"wmma.load.c.{WMMA} {{%r3, %r4, %r5, %r6}}, [%d0];", "LOAD GLOBAL 512"),
    "wmma.store": (32, f"wmma.store.d.{WMMA} [%d0], {{%r0, %r0, %r0, %r0}};", "STORE GLOBAL 512"),
    "cp.async": (4, "cp.async.ca.shared.global [%r2], [%d1], 16, 4;", "COPY_READ GLOBAL 16, COPY_WRITE SHARED 64"),
    "bulk load": (
        1,
        f"{MBARRIER} cp.async.bulk.shared::cluster.global.{SIGNALS} [s], [%d0], 48, [s+504];",
        f"COPY_READ GLOBAL 48, COPY_WRITE SHARED 48, {TO_MBARRIER}",
    ),
    "bulk store": (
        1,
        "cp.async.bulk.global.shared::cta.bulk_group [%d0], [s], 32;",
        "COPY_READ SHARED 32, COPY_WRITE GLOBAL 32",
    ),
    "bulk reduction": (
        1,
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%d0], [s], 32;",
        "COPY_READ SHARED 32, COPY_REDUCE GLOBAL 32",
    ),
    "st.async": (1, f"{MBARRIER} st.async.{SIGNALS}.b32 [s], %r0, [s+504];", f"COPY_WRITE SHARED 4, {TO_MBARRIER}"),
    "red.async": (
        1,
        f"{MBARRIER} red.async.relaxed.cluster.{SIGNALS}.add.u32 [s], %r0, [s+504];",
        f"COPY_REDUCE SHARED 4, {TO_MBARRIER}",
    ),
    "mbarrier.init": (1, MBARRIER, "STORE SHARED 8"),
    "mbarrier.inval": (1, f"{MBARRIER} mbarrier.inval.shared.b64 [s+504];", "STORE SHARED 8"),
    "mbarrier.arrive": (1, f"{MBARRIER} mbarrier.arrive.shared.b64 _, [s+504];", "MBARRIER_ARRIVE SHARED 8"),
    "cp.async.mbarrier": (1, f"{MBARRIER} cp.async.mbarrier.arrive.shared.b64 [s+504];", "MBARRIER_ARRIVE SHARED 8"),
    "mbarrier.test_wait": (
        1,
        f"{MBARRIER} mbarrier.test_wait.parity.shared.b64 %p0, [s+504], 0;",
        "MBARRIER_TEST SHARED 8",
    ),
    "tensormap.replace": (1, "tensormap.replace.tile.rank.shared::cta.b1024.b32 [s], 1;", "STORE SHARED 128"),
    "tensormap.cp_fenceproxy": (
        32,
        "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%d0], [s], 128;",
        "LOAD SHARED 128, STORE GLOBAL 128",
    ),
}


@pytest.fixture
def heard(monkeypatch):
    """(instruction, access) for every access of the test's launches."""
    found = []
    monkeypatch.setattr(launch, "watch", lambda linked, each: found.append((linked.ops[each.op_index].origin, each)))
    return found


def made_by(heard, prefix):
    return [access for instruction, access in heard if instruction.name.startswith(prefix)]


def totals(accesses):
    nbytes = collections.Counter()
    for access in accesses:
        for location in access.locations:
            nbytes[f"{access.kind.name} {location.space.name}"] += access.nbytes
    return ", ".join(f"{what} {count}" for what, count in sorted(nbytes.items()))


def run_case(heard, name):
    threads, body, _ = CASES[name]
    from_ptx(f"{SHARED} {START} {body}", ".const .u32 c; ")[1, threads](ricci.zeros(512, "uint8"))
    return [access for instruction, access in heard if instruction is heard[-1][0]]


@pytest.mark.parametrize("name", CASES)
def test_an_instruction_is_heard(heard, name):
    assert totals(run_case(heard, name)) == CASES[name][2]


def test_these_tests_cover_every_kind():
    in_cases = {part.split()[0] for *_, expected in CASES.values() for part in expected.split(", ")}
    assert {*in_cases, "TENSOR_MAP_READ", "WGMMA_READ"} == set(AccessKind.__members__)


def test_a_load_is_one_event_for_each_warp_with_its_lanes_addresses(heard):
    array = np.zeros(200, "int32")
    from_ptx("mad.wide.u32 %d1, %r0, 8, %d0; ld.acquire.cta.u32 %r1, [%d1+4];")[2, 40](array)
    loads = made_by(heard, "ld.acquire")
    assert [(each.block, len(each.locations)) for each in loads] == [((x, 0, 0), n) for x in (0, 1) for n in (32, 8)]
    assert loads[1].locations == [(n, Space.GLOBAL, 0, array.ctypes.data + 8 * n + 4) for n in range(32, 40)]
    assert {each.semantics for each in loads} == {Semantics(MemoryOrder.ACQUIRE, ThreadScope.CTA)}


def test_a_shared_location_is_the_same_from_any_block_and_by_any_kind_of_address(heard):
    body = f"""{SHARED} st.shared.u32 [s+8], 1; barrier.cluster.arrive; barrier.cluster.wait;
        cvta.shared.u64 %d1, s; mapa.u64 %d1, %d1, 1; ld.u32 %r1, [%d1+8];
        barrier.cluster.arrive; barrier.cluster.wait;"""
    from_ptx(body, directives=".reqnctapercluster 2")[2, 1](ricci.zeros(1, "int32"))
    first, second = (each.locations[0] for each in made_by(heard, "st.shared"))
    assert (first.rank, second.rank, first.address) == (0, 1, second.address)
    assert [each.locations for each in made_by(heard, "ld.u32")] == [[second], [second]]


def test_each_access_of_a_copy_has_its_own_semantics(heard):
    assert {each.kind.name: each.semantics for each in run_case(heard, "bulk reduction")} == {
        "COPY_READ": Semantics(proxy=Proxy.ASYNC),
        "COPY_REDUCE": Semantics(MemoryOrder.RELAXED, ThreadScope.GPU, Proxy.ASYNC),
    }
    assert run_case(heard, "bulk load")[-1].semantics == (MemoryOrder.RELEASE, ThreadScope.CLUSTER, Proxy.GENERIC, 0, 0)
    assert run_case(heard, "tensormap.cp_fenceproxy")[-1].semantics.fence == Fence.PROXY


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("tile", f"COPY_READ GLOBAL 64, COPY_WRITE SHARED 128, {TO_MBARRIER}"),  # half of the box is filled
        ("store", "COPY_READ SHARED 128, COPY_WRITE GLOBAL 64"),
    ],
)
def test_a_tensor_copy_is_heard(heard, mode, expected):
    tensor = ricci.zeros((6, 16), "int32")
    tiles.move(mode, ricci.TensorMap(tensor, (4, 8)), (4, 8), 128)
    accesses = made_by(heard, "cp.async.bulk.tensor")
    assert totals(accesses) == f"{expected}, TENSOR_MAP_READ PARAM 128"
    assert accesses[0].semantics == Semantics(proxy=Proxy.TENSORMAP)
    start, touched = np.asarray(tensor).ctypes.data, np.zeros((6, 64), int)
    for each in accesses:
        if (at := each.locations[0]).space == Space.GLOBAL:
            touched.ravel()[at.address - start :][: each.nbytes] += 1
    assert touched[4:, 32:].all() and touched.sum() == 64


def test_wgmma_operands_are_heard_once_though_the_wait_checks_them_again(heard):
    body = """.shared .align 128 .b8 s[2048]; mov.u32 %r1, s; shr.u32 %r1, %r1, 4; cvt.u64.u32 %d1, %r1;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%f0, %f1, %f2, %f3}, %d1, %d1, 0, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    from_ptx(body)[1, 128](ricci.zeros(1, "int32"))
    a_bytes, b_bytes = 64 * 16 * 2, 8 * 16 * 2
    assert totals(made_by(heard, "wgmma")) == f"WGMMA_READ SHARED {a_bytes + 4 * b_bytes}"  # each warp reads all of B


def test_what_printf_reads_is_heard(heard, capfd):
    from_cuda('KERNEL k(const char* text) { printf("%s", text); }')[1, 1](text := np.frombuffer(b"hi\0", "uint8"))
    read = {at.address for access in made_by(heard, "call") for at in access.locations}
    assert capfd.readouterr().out == "hi"
    assert read >= {text.ctypes.data + index for index in range(3)}


def test_the_frames_of_a_recursive_call_are_heard(heard):
    function = """.func f(.param .align 4 .b8 a[12]) { .reg .pred %q; .reg .u32 %n; ld.param.u32 %n, [a];
        setp.eq.u32 %q, %n, 7; @%q call f, (a); } """
    body = ".param .align 4 .b8 b[12]; st.param.u32 [b], 0; call f, (b);"
    from_ptx(body, function)[1, 1](ricci.zeros(1, "int32"))
    assert totals(made_by(heard, "call")[:3]) == "LOAD LOCAL 12, STORE LOCAL 20"  # the argument and the return address
    saves = [(each.kind.name, each.locations) for _, each in heard if each.nbytes == 16]  # of %q and %n
    assert saves == [("STORE", saves[0][1]), ("LOAD", saves[0][1])]


def test_watching_changes_no_result(heard):
    array = np.arange(6 * 16, dtype="int32").reshape(6, 16)
    shared = tiles.move("tile", ricci.TensorMap(ricci.array(array), (4, 8), swizzle=32), (1, 4), 128)
    assert heard and (shared == tiles.in_shared(array[1:5, 4:12], swizzle=32)).all()


def test_a_hook_that_raises_stops_the_kernel_before_the_access(monkeypatch):
    def refuse_stores(linked, access):
        if access.kind == AccessKind.STORE:
            raise KeyboardInterrupt

    kernel, array = from_ptx("st.global.u32 [%d0], 1;"), np.zeros(1, "int32")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launch, "watch", refuse_stores)
        kernel[1, 32](array)
    assert array[0] == 0
    kernel[1, 32](array)
    assert array[0] == 1


def test_a_refused_access_is_a_fault_and_is_not_heard(heard):
    with pytest.raises(ricci.CudaError, match="out-of-bounds write"):
        from_ptx("st.global.u32 [%d0+4], 1;")[1, 1](np.zeros(1, "int32"))
    assert totals(access for _, access in heard) == "LOAD PARAM 8"
