"""Code as old and new CUDA toolkits write it, with any path in it."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from support import toolkit
from support.kernels import from_cuda, ptx

import ricci
from ricci.ptx import source
from ricci.ptx.effects import Analysis

CUBINS = sorted(Path(__file__).parents[1].glob("data/cubins/*.cubin"))
OTHER = ".visible .entry other(.param .u64 x) { .reg .b64 p; ld.param.u64 p, [x]; st.global.u64 [p], 7; ret; }\n"
EMBEDDED = """.nv_intermediate_source_section {
  .code_block {
    .ir_name: "tile ir"
    .sourceFileName: 2
    .source_begin
entry @k(%a: tile<f32>) { "é /* // (((
.entry ghost() { ret; } .source_end .global .u32 nothing;
.file 1 "wrong.py"
    .source_end
  }
}
"""


def newest(body, before="", directives=""):
    return ptx(body, before, directives).replace(".version 8.0", ".version 9.5") + OTHER


@pytest.mark.parametrize("path", CUBINS, ids=lambda path: path.name)
def test_cubins_of_cuda_12_are_read(path):
    entry = source.read(path)[0].entries["count"]
    assert ([each.size for each in entry.parameters], entry.max_threads) == ([8, 4], 128)


@pytest.mark.gpu
@pytest.mark.parametrize("path", CUBINS, ids=lambda path: path.name)
def test_cubins_of_cuda_12_run(path):
    if ricci.device().compute_capability != (9, 0):
        pytest.skip("built for sm_90")
    module, out = ricci.load(path), ricci.zeros(1, "uint32")
    module.kernel("count", "u32* out, u32 step")[1, 1](out, 3)
    assert (out.numpy()[0], module.symbol("total", "uint32").numpy()[0]) == (5, 8)


def test_multiplication_without_carries(reference):
    body = """mad.wide.u32 %d0, %r0, 24, %d0; ld.u64 %d1, [%d0]; ld.u64 %d2, [%d0+8]; ld.u64 %d3, [%d0+16];
        clmad.lo.u64 %d4, %d1, %d2, %d3; clmad.hi.u64 %d5, %d1, %d2, %d3; st.u64 [%d0], %d4; st.u64 [%d0+8], %d5;"""
    words = np.random.default_rng(0).integers(0, 2**64, (32, 3), "uint64")
    words[:3] = [[3, 3, 0], [2**64 - 1] * 3, [2**63, 2**63, 1]]
    expected = []
    for a, b, c in words.tolist():
        coefficients = np.convolve(*([word >> bit & 1 for bit in range(64)] for word in (a, b))) % 2
        product = sum(int(each) << bit for bit, each in enumerate(coefficients))
        expected.append([product % 2**64 ^ c, product >> 64 ^ c, c])
    ricci.load(newest(body))["k"][1, 32](words)
    assert words.tolist() == expected


def test_noftz_keeps_subnormals(reference):
    body = """mov.b32 %f1, 1; atom.global.add.noftz.f32 %f0, [%d0], %f1; red.add.noftz.f32 [%d0+4], %f1;
        red.global.add.noftz.v2.f32 [%d0+8], {%f1, %f1}; red.global.add.f32 [%d0+16], %f1;"""
    bits = ricci.array(np.ones(5, "uint32"))
    ricci.load(newest(body))["k"][1, 1](bits)
    assert bits.numpy().tolist() == [2, 2, 2, 2, 0]


def test_new_hints_and_orderings_change_nothing(reference):
    body = """.shared .align 16 .b8 tile[16]; .shared .align 8 .b64 bar;
        prefetch.global.L1::32B.valid_addr [%d0]; fence.alias.sync_restrict::read.release.sys;
        mbarrier.init.layout::v0.shared.b64 [bar], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bar], 16;
        cp.async.bulk.weak.shared::cta.global.mbarrier::complete_tx::bytes [tile], [%d0], 16, [bar];
        W: mbarrier.try_wait.parity.phase_type::primary.shared.b64 %p0, [bar], 0; @!%p0 bra W;
        fence.proxy.async::generic.release.sync_restrict::shared::cluster::read.cluster;
        cp.async.bulk.relaxed.gpu.global.shared::cta.bulk_group.b128 [%d0+16], [tile], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.sync_restrict::proxy::async 0;
        ld.global.u32.proxy::readonly %r1, [%d0+4]; st.global.u32 [%d0+32], %r1;"""
    x = ricci.array(np.arange(9, dtype="int32"))
    ricci.load(newest(body))["k"][1, 1](x)
    assert x.numpy().tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 1]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("mov.u64 %d1, %perctamemoryoffset;", "%perctamemoryoffset"),
        ("sin.approx.ftz.2pi.f32 %f0, %f1;", "sin.approx.ftz.2pi.f32"),
        ("ldmatrix.sync.aligned.m8n16.x1.shared.s8.s4 {%r1}, [%r2];", "ldmatrix.sync.aligned.m8n16"),
        ("mbarrier.init.layout::v1.shared.b64 [%r1], 1;", "layout::v1"),
        ("mbarrier.test_wait.phase_type::primary.shared.b64 %p0|%p1, [%r1], %d1;", "with a report"),
    ],
)
def test_a_new_instruction_that_does_not_run_costs_only_its_kernel(reference, body, named):
    module, out = ricci.load(newest(body, directives=".minperctamemory 1024")), np.zeros(1, "uint64")
    with pytest.raises(ricci.PtxError, match=f"^k, .*does not implement .*{re.escape(named)}"):
        module["k"][1, 1](out)
    module["other"][1, 1](out)
    assert out[0] == 7


def test_debug_data_is_not_taken_for_code(reference):
    body = ".loc 1 12 3\n.loc_intermediate 2 40 5\nst.global.u32 [%d0+4], 9;"
    files = '.file 1 "k.py", 0x5F000000, 64\n.file 2 "0a1b"\n// .file 1 "old.py"\n'
    module = ricci.load(newest(body, files, '.language "cuda c++"').replace(OTHER, EMBEDDED + OTHER))
    out = np.zeros(2, "uint32")
    module["k"][1, 1](out)
    assert (module.kernels, out.tolist()) == (["k", "other"], [0, 9])
    with pytest.raises(ricci.CudaError, match=r"\(k\.py:12\)"):
        module["k"][1, 1](out[:1])


@pytest.mark.parametrize("directive", [".loc 1 2 3 ", ".loc 1 2 3\n.loc_intermediate 2 4 5\n", '#line 3 "a.cu"\n'])
def test_a_directive_hides_no_write(directive):
    image, _ = source.read(newest(f"{directive}st.global.u32 [%d0], 1;"))
    assert Analysis(image).of("k").written == {0}


NAMES = [
    "zoë 日本.cu",
    'say "hi".cu',
    "back\\slash\\",
    "a;{b}.entry *.cu",
    "two\nlines.cu",
    os.fsdecode(b"\xe9.cu"),
]


def as_nvcc_writes(path):
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n"}
    return "".join(escapes.get(byte, chr(byte) if byte < 128 else f"\\{byte:o}") for byte in os.fsencode(path))


@pytest.mark.parametrize(
    ("name", "spell"), [*((name, as_nvcc_writes) for name in NAMES), (NAMES[0], str)], ids=range(7)
)
def test_any_character_in_a_path(device, tmp_path, name, spell):
    path = tmp_path / name
    code = ptx(".loc 1 3 1\nst.global.u32 [%d0+4], 9;", f'.file 1 "{spell(path)}"\n').replace("sm_90", "sm_75")
    path.write_text(code, "utf-8")
    for given in (path, str(path)):
        kernel, out = ricci.load(given)["k"], ricci.zeros(2, "int32")
        kernel[1, 1](out)
        assert out.numpy().tolist() == [0, 9]
    if device.is_reference:
        with pytest.raises(ricci.CudaError) as fault:
            kernel[1, 1](ricci.zeros(1, "int32"))
        assert f"({path if name.isprintable() else repr(str(path))}:3)" in str(fault.value)
        path.write_bytes(toolkit.ptxas(source.read(path)[0].data.decode()))
        assert source.read(str(path))[0].format == "cubin"


def test_a_fault_names_no_file_or_line_that_does_not_exist(reference):
    with pytest.raises(ricci.CudaError, match=r"\(<source>:1\)"):
        from_cuda("KERNEL k(int* p) { p[9] = 1; }")[1, 1](np.zeros(1, "int32"))
    with pytest.raises(ricci.CudaError, match=r"\(made\.h:7\).* at made\.h:7"):
        from_cuda('#line 7 "made.h"\nKERNEL k(int* p) { assert(*p); }')[1, 1](np.zeros(1, "int32"))
    with pytest.raises(ricci.CudaError, match=r"\(a\.cu\)"):
        ricci.load(ptx(".loc 1 0 3\ntrap;", '.file 1 "a.cu"\n'))["k"][1, 1](None)


def test_a_missing_file_is_named_from_a_deleted_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with pytest.raises(ricci.RicciError, match="no file 'k.ptx'"):
        ricci.load("k.ptx")
