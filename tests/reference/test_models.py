"""The reference device as other GPUs than an H100."""

import pickle
import re

import numpy as np
import pytest
from support import corpus, toolkit
from support.kernels import ptx

import ricci
from ricci.reference import assembler

# From the CUDA programming guide: threads on an SM, and KiB of shared memory for a block.
LIMITS = {"sm_75": (1024, 64), "sm_80": (2048, 163), "sm_86": (1536, 99), "sm_89": (1536, 99), "sm_120": (1536, 99)}


def code_for(target, body, version="8.7"):
    return ptx(body).replace(".target sm_90", f".target {target}").replace(".version 8.0", f".version {version}")


@pytest.mark.parametrize("target", LIMITS)
def test_each_has_its_own_limits(target):
    threads, shared = LIMITS[target]
    with ricci.device(f"cpu:{target}") as played:
        assert played.target == target and pickle.loads(pickle.dumps(played)) is played is not ricci.device("cpu")
        kernel, x = ricci.load(code_for(target, "mov.u32 %r1, %nsmid; st.u32 [%d0], %r1;"))["k"], np.zeros(1, "int32")
        with ricci.sanitize():
            kernel.configure(1, 1, shared=shared << 10)(x)
        assert x[0] == played.sm_count and kernel.occupancy(256) == threads // 256
        with pytest.raises(ricci.ArgumentError, match="too much"):
            kernel.configure(1, 1, shared=(shared << 10) + 1)(x)


def test_names(monkeypatch):
    assert ricci.device("cpu:sm_90") is ricci.device("cpu")
    with pytest.raises(ricci.ArgumentError, match="Use one of .*cpu:sm_86"):
        ricci.device("cpu:sm_61")
    monkeypatch.setenv("RICCI_DEVICE", "cpu:sm_86")
    assert ricci.zeros(1, "int32").device.compute_capability == (8, 6)


def test_newer_code_and_clusters_are_refused():
    with ricci.device("cpu:sm_86"):
        with pytest.raises(ricci.PtxError, match="is for sm_90, but the reference device is sm_86"):
            ricci.load(ptx(""))
        with pytest.raises(ricci.ArgumentError, match="cluster"):
            ricci.load(code_for("sm_86", ""))["k"].configure(2, 1, cluster=2)(np.zeros(1, "int32"))


@pytest.mark.parametrize(
    "instruction",
    [
        "redux.sync.add.u32 %r1, %r0, -1",
        "cp.async.commit_group",
        "elect.sync %r1|%p1, -1",
        "fence.proxy.async",
        "cvt.rn.satfinite.e4m3x2.f32 %h1, %f0, %f1",
        "add.rn.bf16 %h1, %h1, %h1",
        "tanh.approx.f32 %f1, %f1",
        "wgmma.fence.sync.aligned",
    ],
)
def test_instructions_are_refused_where_the_assembler_refuses_them(instruction):
    for target in LIMITS:
        text = code_for(target, f"{instruction};")
        try:
            toolkit.ptxas(text, target)
        except AssertionError:
            with ricci.device(f"cpu:{target}"), pytest.raises(ricci.PtxError, match=r"needs sm_\d+"):
                ricci.load(text)
        else:
            with ricci.device(f"cpu:{target}"):
                ricci.load(text)


def test_an_instruction_needs_its_isa_version():
    with ricci.device("cpu:sm_80"), pytest.raises(ricci.PtxError, match=r"needs PTX ISA 7\.8"):
        ricci.load(code_for("sm_80", "bar.cta.sync 0;", "7.0"))


def test_what_compilers_made_is_accepted():
    with ricci.device("cpu:sm_120"):
        for name in {case["ptx"] for case in corpus.CASES.values()}:
            if not re.search(r"\.target sm_90a", text := (corpus.DIRECTORY / name).read_text()):
                ricci.load(text)


# It keeps 100 values alive at once.
HUNGRY = ".reg .b32 %v<100>;" + "".join(
    form.format(index, 4 * index)
    for form in ("ld.volatile.global.u32 %v{}, [%d0+{}];", "st.volatile.global.u32 [%d0+{1}], %v{0};")
    for index in range(100)
)


def test_the_assembler_gives_the_registers_and_spills():
    toolkit.find("ptxas")
    with ricci.device("cpu:sm_86"):
        text = code_for("sm_80", HUNGRY)
        kernel, spilling = ricci.load(text)["k"], ricci.load(text.replace("out) ", "out) .maxnreg 32 "))["k"]
        assert 100 < kernel.attributes.registers <= 128 and kernel.attributes.local_bytes == 0
        assert (kernel.attributes.max_threads, kernel.occupancy(128), kernel.occupancy((32, 32))) == (512, 4, 0)
        assert spilling.attributes.registers <= 32 and spilling.attributes.local_bytes > 4 * (100 - 32)
        assert spilling.occupancy(128) == 12


def test_without_the_assembler_registers_are_left_out(reference, monkeypatch):
    monkeypatch.setattr(assembler, "_find_ptxas", lambda: None)
    kernel = ricci.load(ptx(HUNGRY))["k"]
    assert (kernel.attributes.registers, kernel.occupancy(128)) == (0, 16)


def test_code_that_the_assembler_refuses_gets_a_warning(reference):
    toolkit.find("ptxas")
    kernel = ricci.load(code_for("sm_75", "elect.sync %r1|%p1, -1;"))["k"]
    with pytest.warns(RuntimeWarning, match="registers of k are not counted.*elect"):
        assert kernel.attributes.registers == 0
