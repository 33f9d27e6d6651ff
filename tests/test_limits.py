"""The stated limits, and names that are only ever text."""

import json
import re
import struct

import numpy as np
import pytest
from support import kernels, toolkit
from support.standin import ROOT

import ricci
from ricci import cli
from ricci.ptx import demangling, limits


@pytest.mark.parametrize("read", [ricci.load, ricci.compile])
def test_a_huge_file_is_refused_unread(tmp_path, read):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(1 << 40)  # sparse, and too large to read
    with pytest.raises(ricci.ArgumentError, match="huge is over the limit of 1,073,741,824 bytes.*Split it"):
        read(tmp_path / "huge")


@pytest.mark.parametrize(
    "source", ["/dev/zero", "\n" * 4097, "é\n" * 1366, b"\n" * 4097, memoryview(np.zeros(1025, "int32"))]
)
def test_the_limit_holds_for_every_kind_of_source(monkeypatch, source):
    monkeypatch.setattr(limits, "MAX_SOURCE_BYTES", 4096)
    with pytest.raises(ricci.ArgumentError, match="over the limit of 4,096 bytes"):
        ricci.load(source)


@pytest.mark.parametrize("pattern", ["{<}>st.u32 [%d0], 5;", "(<)>mov.u32 %r1, @; st.u32 [%d0], %r1;"])
def test_nesting(device, pattern):
    opener, closer, statement = re.match("(.)<(.)>(.*)", pattern).groups()

    def nested(depth):
        inner = "5" if "@" in statement else statement
        wrapped = opener * depth + inner + closer * depth
        return kernels.from_ptx(statement.replace("@", wrapped) if "@" in statement else wrapped)

    out = ricci.zeros(1, "uint32")
    nested(63)[1, 1](out)  # inside the kernel's own braces
    assert out.numpy()[0] == 5
    for depth in (64, 1_000_000):
        with pytest.raises(ricci.PtxError, match="nested more than 64 deep"):
            nested(depth)


@pytest.mark.parametrize(
    "line", [".local .u32 v@<4096>;", "t@: .branchtargets l<9999>;", ".reg .u32 r; .local .u8 a@<70000>;"]
)
def test_numbered_names_on_the_reference_device(reference, line):
    with pytest.raises(ricci.PtxError, match="more than 65,536 variables and labels"):
        kernels.from_ptx("\n".join(line.replace("@", str(index)) for index in range(1000)))


def test_a_list_of_labels_may_be_as_long_as_the_limit_allows(reference):
    labels = "".join(f"l{index}: " for index in range(10_000))
    out = ricci.zeros(1, "uint32")
    body = f"t: .branchtargets l<10001>; mov.u32 %r1, 10000; brx.idx %r1, t; {labels} ret; l10000: st.u32 [%d0], 5;"
    kernels.from_ptx(body)[1, 1](out)
    assert out.numpy()[0] == 5


def test_numbered_registers_are_not_limited(reference):
    out = ricci.zeros(1, "uint32")
    kernels.from_ptx(".reg .u32 a<900000>, b<900000>; mov.u32 b899999, 5; st.u32 [%d0], b899999;")[1, 1](out)
    assert out.numpy()[0] == 5


@pytest.mark.parametrize("convention", [None, "cutile_python_v1"])
@pytest.mark.parametrize("signature", ["i8," * 40_000, "i8 " + "a" * (1 << 22)], ids=["entries", "characters"])
def test_signatures(reference, signature, convention):
    with pytest.raises(ricci.ArgumentError, match="at most 4,194,304 characters and 32,764 entries"):
        ricci.load(kernels.ptx("")).kernel("k", signature, convention)


@pytest.mark.parametrize("nbytes", [32_765, 2**31, 2**62])
def test_parameters_that_no_gpu_takes(any_device, nbytes):
    with pytest.raises(ricci.PtxError):
        ricci.load(f"{kernels.HEADER}.entry k(.param .b8 a[{nbytes}]) {{ ret; }}")["k"]


def test_padding_counts_towards_the_limit_on_parameters(device):
    def load(nbytes):
        code = f"{kernels.HEADER}.entry k(.param .u8 a, .param .align 16 .b8 b[{nbytes}]) {{ ret; }}"
        return ricci.load(code.replace(".version 8.0", ".version 8.1").replace("sm_90", "sm_75"))["k"]

    assert len(load(32_764 - 16).params) == 2
    with pytest.raises(ricci.PtxError):
        load(32_764 - 15)


def doubling_symbol(levels):
    """f(P<int, int>, P<that, that>, ...), whose text doubles with each parameter."""
    references = [f"S{np.base_repr(level, 36)}_" for level in range(levels)]
    return "_Z1f1PIiiE" + "".join(f"S_I{each}{each}E" for each in references)


def test_a_mangled_name_that_doubles_is_left_mangled():
    assert demangling.demangle(doubling_symbol(1)) == ("f", ["P<int, int>", "P<P<int, int>, P<int, int> >"])
    assert demangling.demangle(doubling_symbol(9)).parameters[-1].count("int") == 2**10
    assert demangling.readable(doubling_symbol(60)) == doubling_symbol(60)


def test_a_cubin_whose_sections_all_overlap():
    cubin = toolkit.ptxas(kernels.ptx(""))
    sections_at, count = struct.unpack_from("<Q", cubin, 40)[0], struct.unpack_from("<H", cubin, 60)[0]
    table = cubin[sections_at : sections_at + 64 * count]
    table += struct.pack("<IIQQQQII16x", 0, 1, 0, 0, 0, 64 * 60_000, 0, 0) * 60_000
    damaged = bytearray(cubin + table)
    struct.pack_into("<Q", damaged, 40, len(cubin))
    struct.pack_into("<H", damaged, 60, len(table) // 64)
    with pytest.raises(ricci.PtxError, match="overlap many times"):
        ricci.load(damaged)


HOSTILE = '"}\\\n\x1b[2J</b>%s{0}'


def test_a_kernels_name_is_text_on_a_terminal(tmp_path, capsys, standin):
    placeholder = "n" * len(HOSTILE)
    cubin = toolkit.ptxas(kernels.ptx("").replace(".entry k(", f".entry {placeholder}("))
    (tmp_path / "k.cubin").write_bytes(cubin.replace(placeholder.encode(), HOSTILE.encode()))
    assert cli.main(["inspect", str(tmp_path / "k.cubin")]) == 0
    shown = HOSTILE.replace("\n\x1b", "??")
    assert f"  {shown}(8 bytes)\n" in capsys.readouterr().out
    with pytest.raises(ricci.ArgumentError, match=re.escape(f"It has {shown}.")):
        ricci.load(tmp_path / "k.cubin")["other"]


@pytest.mark.parametrize("name", [HOSTILE, "", "a\0b", "\ud800", "é" * 100_000], ids=range(5))
def test_a_metrics_name_comes_back_as_it_went(device, name):
    with ricci.MetricRing() as ring:
        ring.record(name, ricci.zeros((), "int8"))
    assert [json.loads(json.dumps(record.name)) for record in ring.drain()] == [name]


def test_the_manual_states_the_limits():
    page = (ROOT / "docs/reference/limits.md").read_text()
    for figure in (limits.MAX_SOURCE_BYTES, limits.MAX_NESTING, limits.MAX_NUMBERED_NAMES):
        assert f"| {figure:,} " in page
