"""Bundles: `module.save`, `ricci build`, and loading them with no compiler."""

import contextlib
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.compiling import require_nvjitlink, require_nvrtc, write
from support.standin import ROOT, run_script

import ricci
from ricci.cli import main
from ricci.ptx import limits
from ricci.runtime.compiler import nvrtc

SOURCE = """
namespace stats { __device__ int launches; }
struct Shift { float by; int* flags[2]; };
template <class T> __global__ void cube(T* x, int n = 4) {
    if (threadIdx.x < n) x[threadIdx.x] *= x[threadIdx.x] * x[threadIdx.x];
}
extern "C" __global__ void shift(float* x, Shift s) { x[threadIdx.x] += s.by + OFFSET; atomicAdd(&stats::launches, 1); }
"""
STORED = Path(ROOT, "tests/data/bundles/version1.ricci")
WITHOUT_A_COMPILER = """
import sys, numpy as np, ricci
sys.modules["cuda.pathfinder"] = sys.modules["subprocess"] = sys.modules["ricci.runtime.compiler"] = None
module, x = ricci.load({path!r}), ricci.array(np.arange(4, dtype="float32"))
module["cube", x.dtype][1, 4](x, 3)
print(module._code._image_for(ricci.device()._driver).format, *x.numpy())
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    require_nvrtc()
    folder = tmp_path_factory.mktemp("bundle")
    names = ["--kernel", "cube<float>", "--kernel", "cube<decltype(1.0)>", "--kernel", "shift"]
    arguments = [str(write(folder / "k.cu", SOURCE)), "--arch", "sm_75,sm_80", "--arch=90a", "-DOFFSET=10", *names]
    assert main(["build", *arguments, "-o", str(folder / "k.ricci")]) == 0
    return folder / "k.ricci"


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(contents, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", method) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return stream.getvalue()


def edited(change):
    contents = members(STORED)
    manifest = json.loads(contents["manifest.json"])
    change(manifest)
    return zipped(contents | {"manifest.json": json.dumps(manifest)})


def check(module):
    x = ricci.array(np.arange(4, dtype="float32"))
    module["cube", x.dtype][1, 4](x, 3)
    module["shift"][1, 4](x, ricci.pack("f32, i32*[2]", 0.5, [None, None]))
    assert x.numpy().tolist() == [10.5, 11.5, 18.5, 13.5]
    assert module.symbol("stats::launches", "int32").numpy()[0] == 4
    assert repr(module["cube<float>"]).endswith("(f32* x, i32 n = 4)>")
    with pytest.raises(ricci.ArgumentError, match="expected float32"):
        module["shift"][1, 4](ricci.zeros(4, "float64"), bytes(24))


def test_a_bundle_has_ptx_and_machine_code_for_each_target(built):
    code = {f"sm_{arch}.{form}" for arch in ("75", "80", "90a") for form in ("ptx", "cubin")}
    assert members(built).keys() == {"manifest.json", *code}


def test_a_bundle_runs_with_its_signatures(device, built):
    for source in built, str(built), built.read_bytes(), memoryview(built.read_bytes()):
        check(ricci.load(source))
    module = pickle.loads(pickle.dumps(ricci.load(built)))
    assert module["cube<decltype(1.0)>"] is module["cube<double>"]
    with pytest.raises(KeyError, match="add this one with --kernel"):
        module["cube<int>"]


def test_a_bundle_of_version_1_still_loads(device):
    check(ricci.load(STORED))


def test_inspect_lists_each_target(capsys):
    assert main(["inspect", str(STORED)]) == 0
    printed = capsys.readouterr().out
    assert printed.count("shift(f32* x, bytes[24] s)") == 2 and "Target: sm_80" in printed


def test_a_bundle_runs_with_no_compiler(built):
    output = run_script(WITHOUT_A_COMPILER.format(path=str(built)), RICCI_DEVICE="cpu")
    assert output.split() == ["PTX", "0.0", "1.0", "8.0", "3.0"]


@pytest.mark.gpu
def test_a_bundle_built_elsewhere_runs_on_a_gpu_with_no_compiler():
    # The driver may not compile PTX either, so this is the machine code.
    output = run_script(WITHOUT_A_COMPILER.format(path=str(STORED)), library=None, CUDA_DISABLE_PTX_JIT=1)
    assert output.split() == ["cubin", "0.0", "1.0", "8.0", "3.0"]


@pytest.mark.parametrize(
    ("capability", "version", "expected"),
    [
        (90, 13000, "cubin sm_90a"),
        (86, 13000, "cubin sm_80"),
        (120, 13000, "PTX sm_80"),
        (70, 13000, "Build it with sm_70"),
    ],
)
def test_each_gpu_gets_the_code_that_suits_it(built, capability, version, expected):
    script = f"""
import ricci
try:
    code = ricci.load({str(built)!r})._code
    print(code._image_for(ricci.device()._driver).format, *code.image.ptx_targets)
except ricci.PtxError as error:
    print(error)
"""
    assert expected in run_script(script, STANDIN_CAPABILITY=capability, STANDIN_VERSION=version)


def test_code_for_one_gpu_alone_is_refused_on_the_next_of_its_family(reference, tmp_path):
    require_nvrtc()
    if 100 not in nvrtc.load().architectures:
        pytest.skip("this NVRTC does not know sm_100")
    ricci.compile("__global__ void k() {}", arch="sm_100a").save(tmp_path / "k.ricci")
    script = f"""
import ricci
try:
    ricci.load({str(tmp_path / "k.ricci")!r})
except ricci.PtxError as error:
    print(error)
"""
    assert "is for sm_100a, but" in run_script(script, STANDIN_CAPABILITY=103, STANDIN_VERSION=13000)


def test_a_pointer_to_pointers_still_takes_a_list(device, tmp_path):
    require_nvrtc()
    source = """
    struct Rows { float* const* each; };
    __global__ void mangled(const float* const* x, Rows y) { y.each[1][0] += x[1][0]; }
    extern "C" __global__ void plain(const float** x, Rows y) { y.each[1][0] += x[1][0]; }
    """
    ricci.compile(source).save(tmp_path / "k.ricci")
    module, (x, y) = ricci.load(tmp_path / "k.ricci"), [ricci.array(np.full(1, each, "float32")) for each in (2, 10)]
    for name in module:
        module[name][1, 1]([y, x], {"each": [x, y]})
        with pytest.raises(ricci.ArgumentError, match="an item: expected float32"):
            module[name][1, 1]([x, ricci.zeros(1, "int32")], {"each": [x, y]})
    assert y.numpy().tolist() == [14]


def test_save_writes_what_was_looked_up(device, tmp_path):
    require_nvrtc()
    module = ricci.compile(SOURCE, options=["-DOFFSET=10"])
    module["cube<float>"]
    module.save(tmp_path / "a.ricci")
    ricci.load(tmp_path / "a.ricci").save(str(tmp_path / "b.ricci"))
    assert (tmp_path / "a.ricci").read_bytes() == (tmp_path / "b.ricci").read_bytes()
    check(ricci.load(tmp_path / "b.ricci"))
    ricci.load(module.ptx).save(tmp_path / "c.ricci")
    assert sorted(ricci.load(tmp_path / "c.ricci")) == ["cube<float>", "shift"]
    for path, message in (
        (tmp_path / "absent/k.ricci", "does not exist"),
        (3, "got the int 3"),
        ("/dev/full", "No space"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            module.save(path)


def test_build_links_several_files(device, tmp_path, monkeypatch, capsys):
    require_nvrtc(), require_nvjitlink()
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.cu", "#include <get.h>\ntemplate <int N> __global__ void k(int* x) { int u; *x = get(N); }")
    write(tmp_path / "lib/get.h", "__device__ int get(int);")
    write(tmp_path / "b.cu", "__device__ int get(int x) { return x + 7; }")
    assert main(["build", "a.cu", "b.cu", "-Ilib", "--kernel", "k<2>"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"a.ricci: 1 kernel for {device.target}\n" and '"u" was declared' in printed.err
    module, x = ricci.load("a.ricci"), ricci.zeros(1, "int32")
    module["k", 2][1, 1](x)
    assert x.numpy()[0] == 9 and '"u"' in module.log and f"{device.target}.cubin" in members("a.ricci")


def test_build_makes_machine_code_of_ptx(device, tmp_path):
    require_nvjitlink()
    assert main(["build", f"{ROOT}/examples/saxpy.ptx", "--arch=sm_80,sm_90", "-o", str(tmp_path / "k.ricci")]) == 0
    assert {"sm_80.cubin", "sm_90.cubin"} < members(tmp_path / "k.ricci").keys()
    x = ricci.array(np.float32([1, 2]))
    ricci.load(tmp_path / "k.ricci")["saxpy"][1, 2](2.0, x, x, 2)
    assert x.numpy().tolist() == [3, 6]


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("template <int N> __global__ void t() {}", [], 'as in --kernel "t<...>"'),
        ("template <int N> __global__ void t() {}", ["--kernel", "t"], "needs its arguments"),
        ("__global__ void k() {}", ["--kernel", "u<1>"], 'identifier "u" is undefined'),
        ("__global__ void k() {}", ["--arch", "hopper"], "such as 'sm_90'"),
        ("__global__ void k() {}", ["-o", "k.cu"], "would replace its input"),
        ("__device__ int f(); __global__ void k() { f(); }", [], "uses f(), but nothing defines"),
        ("int main() {}", [], "Pass --compiler nvcc"),
    ],
)
def test_a_failed_build_says_why_and_keeps_the_old_bundle(tmp_path, monkeypatch, capsys, source, arguments, message):
    require_nvrtc()
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "k.cu", source), write(tmp_path / "k.ricci", "old")
    assert main(["build", "k.cu", "--arch=sm_90", *arguments]) == 1
    assert message in capsys.readouterr().err
    assert [(tmp_path / each).read_text() for each in ("k.cu", "k.ricci")] == [source, "old"]


def _move_a_field(manifest):
    manifest["targets"][0]["kernels"]["shift"][1]["type"]["fields"][0]["offset"] = 21


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: STORED.read_bytes()[:-30], "damaged bundle"),
        (lambda: STORED.read_bytes().replace(b"\n", b"\r\n"), "damaged bundle.*binary mode"),
        (lambda: zipped({"a.txt": "text"}), "is a ZIP file, but no bundle"),
        (lambda: zipped(members(STORED), zipfile.ZIP_BZIP2), "neither stored nor deflated"),
        (lambda: zipped(members(STORED) | {"manifest.json": "[" * 100_000}), "damaged bundle"),
        (lambda: zipped(members(STORED) | {"sm_80.cubin": members(STORED)["sm_80.cubin"][:999]}), "cut short"),
        (lambda: edited(lambda each: each.update(version=2, targets=None)), "version 2, but this Ricci reads up to 1"),
        (lambda: edited(lambda each: each["targets"][0].update(code="absent.ptx")), "lacks 'absent.ptx'"),
        (lambda: edited(lambda each: each["targets"][0]["kernels"]["shift"].pop()), "disagree about shift"),
        (lambda: edited(_move_a_field), "a field lies outside Shift"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(reference, data, message):
    with pytest.raises(ricci.PtxError, match=message):
        ricci.load(data())


def test_a_bundle_that_unpacks_to_too_much_is_refused(reference, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SOURCE_BYTES", STORED.stat().st_size)
    with pytest.raises(ricci.ArgumentError, match="unpacked, is over the limit"):
        ricci.load(STORED)


def test_any_value_in_a_manifest_is_taken_or_refused(reference):
    def places(node):
        for key, child in enumerate(node) if isinstance(node, list) else node.items():
            yield node, key
            yield from places(child) if isinstance(child, list | dict) else ()

    @given(st.integers(0, 999), st.sampled_from([None, -1, 0, 3, 2**70, 1.5, "", "00", "float", [], [{}], {}, True]))
    def attempt(choice, value):
        def change(manifest):
            everywhere = list(places(manifest))
            node, key = everywhere[choice % len(everywhere)]
            node[key] = value

        with contextlib.suppress(ricci.RicciError):
            module = ricci.load(edited(change))
            assert all(module[name].params for name in module)

    attempt()


def test_a_bundle_is_not_taken_for_source(reference):
    with pytest.raises(ricci.ArgumentError, match="compiled already. Use ricci.load"):
        ricci.compile(STORED)
