"""`compiler="nvcc"`: files with host code, and their cache."""

import os
import pickle

import numpy as np
import pytest
from support.compiling import require_nvcc, write
from support.standin import run_script

import ricci
from ricci.runtime.compiler import dwarf, nvcc

PROGRAM = """
#include <cstdio>
#include <vector>
#include "factor.h"
namespace ops {
__device__ int calls;
template <class T, unsigned N> static __global__ void scale(T* x, T by = N) { x[threadIdx.x] *= by * FACTOR; }
}
namespace {
struct Range { int* out; int first; };
template <int STEP> __global__ void fill(Range r) { r.out[threadIdx.x] = r.first + STEP * threadIdx.x; }
}
static __global__ void count() { ops::calls++; }
int main() {
    std::vector<float> host(4);
    ops::scale<float, 3><<<1, 4>>>(host.data());
    fill<2><<<1, 4>>>({});
    printf("%d\\n", cudaDeviceSynchronize());
}
"""
STORE = 'extern "C" __global__ void store() { asm volatile("// value %0;" :: "n"(VALUE)); }\n'


@pytest.fixture(autouse=True)
def compiler():
    return require_nvcc()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    write(folder / "factor.h", "#define FACTOR 10\n")
    return write(folder / "main.cu", PROGRAM)


@pytest.fixture
def runs(monkeypatch, tmp_path, compiler):
    """Grows by one whenever nvcc runs."""
    calls, real = [], nvcc.Nvcc.run
    monkeypatch.setenv("RICCI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvcc.Nvcc, "run", lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def value(source, **keywords):
    return int(ricci.compile(source, compiler="nvcc", **keywords).ptx.partition("// value ")[2].partition(";")[0])


@pytest.mark.filterwarnings("error::ricci.CompileWarning")
def test_a_whole_program_gives_its_kernels(device, program):
    module = ricci.compile(program, compiler="nvcc")
    assert sorted(module.kernels) == ["count", "fill<2>", "ops::scale<float, 3>"]
    x, out = ricci.array(np.arange(4, dtype="float32")), ricci.zeros(4, "int32")
    module["ops::scale", x.dtype, 3][1, 4](x, 2)
    module["fill"][1, 4](ricci.pack("i32*, i32", out, 5))
    assert (x.numpy().tolist(), out.numpy().tolist()) == ([0, 20, 40, 60], [5, 7, 9, 11])
    assert repr(module["scale"]).endswith("(f32* x, f32 by = 3.0)>")
    assert [each.param.name for each in module["fill"].params[0]._members] == ["out", "first"]


def test_an_instantiation_that_is_there_is_found_without_compiling(reference, program, monkeypatch):
    module = ricci.compile(program, compiler="nvcc")
    monkeypatch.setattr(nvcc.Nvcc, "run", None)
    assert module["scale<float, 3>"] is module["scale", "float32", 3] is module["ops::scale<float, 3u>"]


def test_more_instantiations_share_the_variables(device, program):
    module = pickle.loads(pickle.dumps(ricci.compile(program, compiler="nvcc")))
    count, x = module["count"], ricci.array(np.ones(2, "int64"))
    count[1, 1]()
    module["ops::scale", x.dtype, 7][1, 2](x, 7)
    count[1, 1]()
    assert (x.numpy().tolist(), module.symbol("ops::calls", "int32").numpy().tolist()) == ([70, 70], [2])
    assert len(module.kernels) == 4
    with pytest.raises(KeyError, match="Did you mean 'fill'"):
        module["fil<3>"]


def test_types_are_learned_without_the_kernels_bodies(reference, runs, monkeypatch):
    read, real = [], dwarf.read
    monkeypatch.setattr(dwarf, "read", lambda ptx: read.append(ptx) or real(ptx))
    module = ricci.compile(
        """
        template <class T> struct Row { T cells[3]; };
        struct Unknown;
        template <class T> __device__ T in_a_body(T x) { return x; }
        extern "C" __global__ void __launch_bounds__(2 * 32) k(const Row<double>* __restrict__ rows, Unknown* u,
                                                              void* v, Row<short> row) {
            asm(R"(// } ")" "// '{' \\" }");
            *(float*)v = rows[1].cells[0] + '}' + 1'000 + in_a_body(0);
        }
        __global__ void after(Row<char> last) {}
        """,
        compiler="nvcc",
    )
    rows, _, _, row = module["k"].params
    assert (rows._record_bytes, row._members[0].param._length, module["after"].params[0].size) == (24, 3, 3)
    assert len(read) == 1 and "in_a_body" not in read[0]


def test_the_cache_follows_every_header(reference, runs, tmp_path):
    source = write(tmp_path / "src/k.cu", '#define NAME "v.h"\n#include NAME\n' + STORE)
    include = [tmp_path / "first", tmp_path / "second"]
    write(tmp_path / "first/deep/other.h", "")
    write(
        tmp_path / "second/v.h", "#if __has_include(<flag.h>)\n#define VALUE 4\n#else\n#include <deep/inner.h>\n#endif"
    )
    # A header that is edited, one that newly shadows it, and one that is only probed.
    for expected, path in (
        (1, "second/deep/inner.h"),
        (2, "second/deep/inner.h"),
        (3, "first/deep/inner.h"),
        (4, "first/flag.h"),
    ):
        write(tmp_path / path, f"#define VALUE {expected}\n")
        assert value(source, include=include) == expected
    before = len(runs)
    write(tmp_path / "src/notes.txt", "")
    assert (value(source, include=include), len(runs)) == (4, before)


def test_a_header_saved_during_compilation_is_not_cached(reference, runs, tmp_path, monkeypatch):
    header, real = write(tmp_path / "v.h", "#define VALUE 1\n"), nvcc.Nvcc.run
    with monkeypatch.context() as patch:
        save = lambda arguments: "-ptx" in arguments and header.write_text("#define VALUE 2\n")  # noqa: E731
        patch.setattr(nvcc.Nvcc, "run", lambda self, arguments: (save(arguments), real(self, arguments))[1])
        assert value("#include <v.h>\n" + STORE, include=[tmp_path]) == 2
    header.write_text("#define VALUE 1\n")
    assert value("#include <v.h>\n" + STORE, include=[tmp_path]) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_paths_and_macros_stay_text(reference, tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "é, $(mkdir b) `c` \\'"
    write(folder / "lib/a.h", "#define A 40\n")
    write(folder / "b.h", "#define B 2\n")
    text = '#include <a.h>\n#include "b.h"\n' + STORE
    (folder / "$k.cu").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert value(folder / "$k.cu", include=[folder / "lib"], options=['-DVALUE=(sizeof("$x, y") + A + B)']) == 48
    assert os.listdir(tmp_path) == [folder.name]


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ("\n__global__ void k() { oops = 1; }", [], ricci.CompileError, r'<source>\(2\): error: identifier "oops"'),
        ("#include <torch/all.h>", [], ricci.CompileError, r"torch/all.h in include=.*include_paths"),
        (STORE, ["--no-such-option"], ricci.CompileError, "Unknown option '--no-such-option'"),
        (STORE, ["-o", "k.o"], ricci.ArgumentError, "Ricci chooses what nvcc writes"),
    ],
)
def test_failures_name_their_cause(reference, source, options, error, message):
    with pytest.raises(error, match=message):
        ricci.compile(source, options=options, compiler="nvcc")


def test_a_missing_host_compiler_is_named(reference, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ricci.CompileError, match=r"Install g\+\+"):
        ricci.compile(STORE + "// with no gcc", compiler="nvcc")


def test_a_missing_nvcc_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CUDACXX", "/absent/nvcc")
    with pytest.raises(ricci.CompileError, match="/absent/nvcc cannot be started"):
        nvcc.load.__wrapped__()
    monkeypatch.delenv("CUDACXX")
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(ricci.CompileError, match=r"checkout\[nvcc\].*CUDACXX"):
        nvcc.load.__wrapped__()


def test_an_old_driver_gets_machine_code_and_the_warnings():
    script = """
import ricci
module = ricci.compile("__global__ void k(int* x) { int u; *x = u; }", compiler="nvcc")
print(module._code._image_for(ricci.device()._driver).format, *module["k"].params, "used before" in module.log)
"""
    assert run_script(script, STANDIN_VERSION=12000, PYTHONWARNINGS="ignore").split() == ["cubin", "i32*", "x", "True"]


def test_ctrl_c_stops_the_compiler_and_leaves_no_files(tmp_path):
    os.mkfifo(tmp_path / "endless.h")
    (tmp_path / "scratch").mkdir()
    script = f"""
import os, signal, threading, ricci
def interrupt():
    global pipe
    pipe = os.open({str(tmp_path / "endless.h")!r}, os.O_WRONLY)  # returns once the preprocessor reads it
    os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=interrupt).start()
try:
    ricci.compile("#include <endless.h>", include=[{str(tmp_path)!r}], compiler="nvcc")
except KeyboardInterrupt:
    try:
        while os.write(pipe, b" "):
            pass
    except BrokenPipeError:
        print("stopped")
"""
    assert run_script(script, RICCI_DEVICE="cpu", TMPDIR=tmp_path / "scratch").strip() == "stopped"
    assert os.listdir(tmp_path / "scratch") == []


def test_a_link_reads_the_headers_that_the_compilation_did(reference, tmp_path, monkeypatch):
    for number in 1, 2:
        write(tmp_path / f"{number}/v.h", f"#define VALUE {number}\n")
    monkeypatch.chdir(tmp_path / "1")
    module = ricci.compile('#include "v.h"\n__device__ int value = VALUE;', compiler="nvcc")
    monkeypatch.chdir(tmp_path / "2")
    assert ricci.link(module).symbol("value", "int32").numpy()[0] == 1
