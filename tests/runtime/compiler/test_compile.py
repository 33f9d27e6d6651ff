"""`ricci.compile`: sources, headers, errors, templates and variables."""

import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import corpus
from support.compiling import isolate_cache, ptx_of, write
from support.standin import run_script

import ricci
from ricci.runtime.compiler import nvrtc, standard_headers

SAXPY = """// für Café
__global__ void saxpy(float a, const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
TEMPLATES = """
[[maybe_unused]] constexpr int UNUSED = 7;
template <typename T, int FACTOR> __global__ void scale(T* x) {
    static_assert(FACTOR > 0, "the factor must be positive");
    x[threadIdx.x] *= FACTOR;
}
namespace ops { template <typename T> __global__ void negate(T* x) { x[threadIdx.x] = -x[threadIdx.x]; } }
extern "C" __global__ void clear(int* x) { *x = 0; }
"""
COUNTING = """
__device__ int tally[5];
template <int STEP> __global__ void add() { tally[threadIdx.x] += STEP; }
__global__ void twice() { tally[threadIdx.x] *= 2; }
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    return isolate_cache(tmp_path, monkeypatch)


def types(kernel):
    return [param.type for param in kernel.params]


def test_importing_ricci_loads_no_compiler_and_no_library():
    libraries = {"numpy", "cuda.pathfinder", "filelock", "platformdirs"}
    heavy = {*libraries, "ctypes", "json", "ricci.runtime.compiler.nvrtc"}
    script = f"import sys; before = set(sys.modules); import ricci; print(set(sys.modules) - before & {heavy})"
    assert run_script(script).strip() == "set()"


def test_text_becomes_a_module_with_typed_kernels(any_device):
    module = ricci.compile(SAXPY)
    assert isinstance(module, ricci.Module)
    assert types(module["saxpy"]) == ["f32", "const f32*", "f32*", "i32"]
    assert repr(module) == "<ricci.Module <source>: 1 kernel>"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_files_and_headers_as_people_save_them(any_device, tmp_path, encoding):
    folder = tmp_path / "mes données"
    write(folder / "lib/plain.h", "#define WIDTH 4\n")
    header = '#pragma once\n// é\n#include "plain.h"\nstruct Row { int cells[WIDTH]; };\n'
    source = '#include "lib/row.h"\n#include <row.h>\nstatic_assert(sizeof(Row) == 16, "");\n' + SAXPY
    for name, text in ("lib/row.h", header), ("é.cu", source):
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert "saxpy" in ricci.compile(folder / "é.cu", include=[folder / "lib"])
    assert "saxpy" in ricci.compile(str(folder / "é.cu"), include=[str(folder / "lib")])


def test_the_ptx_names_source_lines(any_device, tmp_path):
    ptx = ptx_of(ricci.compile(write(tmp_path / "k.cu", SAXPY)))
    assert re.search(r'\.file\s+1 ".*k\.cu"', ptx)
    assert set(re.findall(r"\.loc\s+1 (\d+)", ptx)) == {"2", "3", "4", "5"}


@pytest.mark.parametrize("arch", ["sm_75", "compute_75", "75"])
def test_arch_chooses_the_target(any_device, arch):
    assert ricci.compile(SAXPY, arch=arch)._code.image.ptx_targets == ("sm_75",)


def test_the_default_target_is_the_devices(standin):
    assert ".target sm_90\n" in ptx_of(ricci.compile(SAXPY))
    assert ".target sm_90a\n" in ptx_of(ricci.compile(SAXPY, arch="sm_90a"))


@pytest.mark.parametrize("spelling", [["-I{}"], ["-I", "{}"], ["-I {}"], ["--include-path={}"]])
def test_options_reach_the_compiler(any_device, tmp_path, spelling):
    write(tmp_path / "a.h", "#define A 3\n")
    write(tmp_path / "b.h", "#define B 4\n")
    options = [*(each.format(tmp_path) for each in spelling), "--pre-include=b.h", "-DC=12"]
    assert "saxpy" in ricci.compile('#include <a.h>\nstatic_assert(A * B == C, "");\n' + SAXPY, options=options)


@pytest.mark.parametrize("ours_first", [True, False])
def test_cudas_headers_mix_with_the_standard_ones(any_device, ours_first):
    cuda = "cuda/barrier cuda_runtime.h cuda_fp16.h cuda_bf16.h cuda_fp8.h mma.h cooperative_groups.h cuda/std/cmath"
    groups = [sorted(standard_headers.HEADERS.keys() - {standard_headers.PRELUDE_NAME}), cuda.split()]
    names = [name for group in (groups if ours_first else groups[::-1]) for name in group]
    source = "".join(f"#include <{name}>\n" for name in names) + (
        "__global__ void k(__half* h, __nv_bfloat16* b, __nv_fp8_e4m3* e, uint64_t n, std::int32_t m,\n"
        "                  const __grid_constant__ CUtensorMap map) {\n"
        '    static_assert(std::is_same<int32_t, int>::value && UINT32_MAX > INT_MAX, "");\n'
        "    *h = std::sqrt(2.0f) + std::numeric_limits<float>::epsilon() + INFINITY;\n"
        "}"
    )
    assert types(ricci.compile(source)["k"]) == ["f16*", "bf16*", "f8e4m3*", "u64", "i32", "tensormap"]


def test_the_standard_constants_are_right(any_device):
    single, double = np.finfo("float32"), np.finfo("float64")
    expected = {"M_PI": math.pi, "M_E": math.e, "M_LN2": math.log(2), "M_SQRT2": math.sqrt(2), "CHAR_BIT": 8}
    for prefix, info in ("FLT", single), ("DBL", double):
        values = {"MAX": info.max, "MIN": info.tiny, "EPSILON": info.eps, "TRUE_MIN": info.smallest_subnormal}
        expected |= {f"{prefix}_{name}": float(value) for name, value in values.items()}
    for prefix, bits in {"INT8": 8, "INT16": 16, "SHRT": 16, "INT32": 32, "INT": 32, "INT64": 64, "LONG": 64}.items():
        signed, unsigned = np.iinfo(f"int{bits}"), np.iinfo(f"uint{bits}")
        expected |= {f"{prefix}_MIN + 1": signed.min + 1, f"{prefix}_MAX": signed.max}
        expected[f"U{prefix}_MAX"] = f"{unsigned.max}ULL"
    claims = [f"{name} == {value}" for name, value in expected.items()]
    claims += ["INFINITY > DBL_MAX", "NAN != NAN", "offsetof(int2, y) == 4", "sizeof(uintptr_t) == 8"]
    source = "".join(f"#include <{name}.h>\n" for name in ("math", "float", "limits", "stdint", "stddef"))
    source += "".join(f'static_assert({claim}, "");\n' for claim in claims)
    assert "saxpy" in ricci.compile(source + SAXPY)


def test_the_c_headers_that_device_code_opens_with(device):
    names = "assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg"
    names += " stdbool stddef stdint stdio stdlib string time wchar wctype malloc memory unistd sys/time sys/types"
    source = "".join(f"#include <{name}.h>\n" for name in names.split()) + "#include <algorithm>\n#include <cctype>\n"
    tests = ["isalnum", "isalpha", "isdigit", "islower", "isspace", "isupper"]
    results = [*(f"std::{name}(c) != 0" for name in tests), "toupper(c)", "tolower(c)", "std::clamp(c, 5, 9)"]
    source += f"__global__ void k(int (*out)[9]) {{ int c = threadIdx.x, all[] = {{{', '.join(results)}}};"
    out = ricci.zeros((128, 9), "int32")
    ricci.compile(source + "for (uint i = 0; i < 9; i++) out[c][i] = all[i]; }")["k"][1, 128](out)
    assert out.numpy().tolist() == [
        [*(getattr(letter, name)() for name in tests), *letter.upper(), *letter.lower(), min(max(letter[0], 5), 9)]
        for letter in map(int.to_bytes, range(128), [1] * 128, ["big"] * 128)
    ]


def test_curands_generators_run(device):
    if "curand_kernel.h" not in nvrtc.load().header_names:
        with pytest.raises(ricci.CompileError, match="pip install nvidia-curand"):
            ricci.compile("#include <curand_kernel.h>")
        pytest.skip("needs cuRAND's headers, which the nvrtc extra installs")
    module = ricci.compile("""
        #include <curand_kernel.h>
        __global__ void k(float* uniform, float* normal) {
            curandStatePhilox4_32_10_t state;
            curand_init(7, threadIdx.x, 0, &state);
            uniform[threadIdx.x] = curand_uniform(&state);
            normal[threadIdx.x] = curand_normal(&state);
        }""")
    uniform, normal = ricci.zeros(1024, "float32"), ricci.zeros(1024, "float32")
    module["k"][1, 1024](uniform, normal)
    moments = [each(array.numpy()) for array in (uniform, normal) for each in (np.mean, np.std)]
    np.testing.assert_allclose(moments, [0.5, 12**-0.5, 0, 1], atol=0.1)


@pytest.mark.parametrize("source", ["template <int N> __global__ void add() {}", COUNTING])
def test_code_for_a_newer_gpu_compiles_and_is_refused_only_at_launch(any_device, source):
    if any_device.compute_capability >= (10, 0) or 100 not in nvrtc.load().architectures:
        pytest.skip("needs a compiler that is newer than the device")
    module = pickle.loads(pickle.dumps(ricci.compile(source, arch="sm_100")))
    kernel = pickle.loads(pickle.dumps(module["add<2>"]))
    assert ".target sm_100" in ptx_of(module)
    with pytest.raises(ricci.PtxError, match="sm_100"):
        kernel[1, 1]()


def test_a_file_written_for_nvcc_has_the_same_kernels(any_device):
    compiled, recorded = ricci.compile(corpus.DIRECTORY / "nvcc.cu"), ricci.load(corpus.DIRECTORY / "nvcc.ptx")
    assert sorted(compiled) == sorted(recorded)


def test_a_users_header_replaces_the_supplied_one(any_device, tmp_path):
    write(tmp_path / "lib/stdint.h", "#define MINE 1\n")
    write(tmp_path / "math.h", "#define BESIDE 1\n")
    source = write(tmp_path / "k.cu", '#include <stdint.h>\n#include "math.h"\nenum { A = MINE + BESIDE };\n' + SAXPY)
    assert "saxpy" in ricci.compile(source, include=[tmp_path / "lib"])


def test_supplied_headers_do_not_replace_those_inside_an_older_libcudacxx(reference, tmp_path, monkeypatch):
    write(tmp_path / "cuda/std/detail/libcxx/include/cmath", "#define INNER 1\n")
    write(tmp_path / "cuda/std/detail/libcxx/include/complex", '#include "cmath"\n')
    older = nvrtc.Nvrtc(nvrtc.load()._path, [str(tmp_path)])
    monkeypatch.setattr(nvrtc, "load", lambda: older)
    source = "#include <cuda/std/detail/libcxx/include/complex>\n#include <cmath>\n"
    assert "k" in ricci.compile(source + "__global__ void k(float* x) { *x = std::sqrt(*x) + INNER; }")


def test_an_error_has_the_log_and_the_line(any_device, tmp_path):
    with pytest.raises(ricci.CompileError) as caught:
        ricci.compile(write(tmp_path / "k.cu", "\n\n__global__ void k() { oops = 1; }\n"))
    log = caught.value.log
    assert 'k.cu(3): error: identifier "oops" is undefined' in log
    assert log in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).log == log


def test_a_long_log_is_quoted_from_its_first_error(any_device):
    source = "#warning noise\n" * 50 + "".join(f"__device__ int a{index} = oops{index};\n" for index in range(50))
    with pytest.raises(ricci.CompileError, match='"oops0" is undefined') as caught:
        ricci.compile(source)
    assert "oops49" in caught.value.log
    assert "oops49" not in str(caught.value)


def test_warnings_are_shown_once_for_each_module_and_from_the_cache(reference, capfd):
    source = "__global__ void k(int* x) { int u; *x = u; }\ntemplate <int N> __global__ void t(int* x) { *x = 1 / N; }"
    for _ in range(2):
        with pytest.warns(ricci.CompileWarning, match=r'<source>\(1\).*"u" is used before its value') as caught:
            module = ricci.compile(source)
        assert caught[0].filename == __file__
        with pytest.warns(ricci.CompileWarning, match="division by zero") as caught:
            module["t<0>"], module["t<1>"]
        assert len(caught) == 1 and '"u"' not in str(caught[0].message)
        assert [module.log.count(each) for each in ("used before", "by zero")] == [1, 1]
    assert pickle.loads(pickle.dumps(module)).log == module.log
    assert capfd.readouterr() == ("", "")


@pytest.mark.filterwarnings("error::ricci.CompileWarning")
def test_a_static_kernel_is_not_called_unused(reference):
    module = ricci.compile("static __global__ void k() {}\nnamespace { __global__ void j() {} }")
    assert (module.kernels, module.log) == (["k", "j"], "")


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (None, {}, "Expected CUDA C"),
        (SAXPY.encode(), {}, "as a string"),
        ("absent.cu", {}, "There is no file 'absent.cu'"),
        (".", {}, "Cannot read"),
        ("int a;\nint\0b;", {}, "NUL character in line 2"),
        ("// made by nvcc\n.version 8.0\n.target sm_90\n", {}, "ricci.load"),
        (SAXPY, {"options": "-DN=1"}, r"Write options=\["),
        (SAXPY, {"options": None}, "list or tuple"),
        (SAXPY, {"options": {"N": 1}}, "list or tuple"),
        (SAXPY, {"options": [3]}, "got the int 3"),
        (SAXPY, {"options": ["-DN\0"]}, "without NUL"),
        (SAXPY, {"options": ["-arch=sm_90"]}, "arch='sm_90'"),
        (SAXPY, {"options": ["-I"]}, "needs a path"),
        (SAXPY, {"options": ["-Iabsent"]}, "'absent', which is no directory"),
        (SAXPY, {"include": "."}, r"Write include=\["),
        (SAXPY, {"include": [3]}, "got the int 3"),
        (SAXPY, {"include": ["absent"]}, "'absent', which is no directory"),
        (SAXPY, {"include": ["a\0b"]}, "no directory"),
        (SAXPY, {"arch": "hopper"}, "such as 'sm_90'"),
        (SAXPY, {"arch": []}, "such as 'sm_90'"),
        (SAXPY, {"arch": ["sm_80", "sm_11"]}, "Choose from"),
        (SAXPY, {"compiler": "clang"}, "'nvrtc' or 'nvcc'"),
        (SAXPY, {"arch": 9.0}, "such as 'sm_90'"),
        (SAXPY, {"arch": "sm_11"}, "Choose from .*sm_90"),
    ],
)
def test_bad_arguments_are_refused(any_device, source, keywords, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.compile(source, **keywords)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (SAXPY, ["--no-such-option"], "(?s)refuses an option.*--no-such-option"),
        (SAXPY, ["-dlto"], "made no PTX"),
        ("#include <vector>\n", [], r"(?s)include=\[.*compiler='nvcc'.*vector"),
        ("int main() { return 0; }", [], "compiler='nvcc'.*__CUDACC_RTC__"),
        ("void run(float* x) { cudaFree(x); }", [], "compiler='nvcc'"),
        ("float table[4];", [], "compiler='nvcc'"),
    ],
)
def test_failures_name_a_remedy(any_device, source, options, message):
    with pytest.raises(ricci.CompileError, match=message):
        ricci.compile(source, options=options)


def test_a_missing_compiler_says_what_to_install(any_device, monkeypatch):
    def fail(name):
        raise RuntimeError(f"no {name}")

    nvrtc.load.cache_clear()
    monkeypatch.setattr("cuda.pathfinder.load_nvidia_dynamic_lib", fail)
    with pytest.raises(ricci.CompileError, match=r"needs NVRTC.*checkout\[nvrtc\]"):
        ricci.compile(SAXPY)


def test_an_old_driver_gets_machine_code_with_the_ptxs_types():
    script = """
import ricci
module = ricci.compile('extern "C" __global__ void k(float a) {} template <class T> __global__ void t(T) {}')
loaded = module._code._image_for(ricci.device()._driver)
print(loaded.format, module["k"].params[0].type, module["t<double>"].params[0].type)
"""
    assert run_script(script, STANDIN_VERSION=12000).split() == ["cubin", "f32", "f64"]


def test_a_gpu_newer_than_the_compiler_gets_its_newest_target():
    script = f"import ricci; print(*ricci.compile({SAXPY!r})._code.image.ptx_targets)"
    output = run_script(script, STANDIN_CAPABILITY=200, STANDIN_VERSION=13090)
    assert output.strip() == f"sm_{nvrtc.load().architectures[-1]}"


def test_templates_are_instantiated_by_name(any_device):
    module = ricci.compile(TEMPLATES)
    assert module.kernels == ["clear"]
    kernel = module["scale<float, 3>"]
    assert types(kernel) == ["f32*"]
    for spelling in "scale< float,3 >", "scale<float, 1 + 2>", kernel.name:
        assert module[spelling].name == kernel.name
    assert types(module["ops::negate<unsigned int>"]) == ["u32*"]
    assert module.kernel("scale<double, 2>", "f64* values").params[0].name == "values"
    assert len(module.kernels) == 4
    assert repr(module).endswith("4 kernels>")


def test_a_namespace_does_not_hide_a_template_of_the_same_name(any_device):
    module = ricci.compile(TEMPLATES + "template <typename T> __global__ void negate(T* x, T y) {}")
    assert types(module["ops::negate<int>"]) == ["i32*"]
    assert types(module["negate<int>"]) == ["i32*", "i32"]


def test_a_short_name_that_has_become_ambiguous_is_refused(any_device):
    module = ricci.compile(TEMPLATES + "namespace other { template <typename T> __global__ void negate(T*) {} }")
    first = module["ops::negate<int>"]
    assert module["negate"] is module["negate<int>"] is first
    module["other::negate<int>"]
    for name in "negate", "negate<int>":
        assert name not in module
        with pytest.raises(KeyError, match="names 2 kernels|namespace in full"):
            module[name]
    assert module["ops::negate<int>"] is first


def test_membership_adds_nothing(any_device):
    module = ricci.compile(TEMPLATES)
    assert "scale<int, 2>" in module
    for name in "scale<int, 0>", "scael<int, 2>", "scale", "scale<", "scale<int, 2>\0", "scale<\ud800>", "", 3:
        assert name not in module
    assert module.kernels == ["clear"]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("scael<int, 2>", KeyError, "Did you mean 'scale'"),
        ("ops::negat<int>", KeyError, "Did you mean 'negate'"),
        ("negate<int>", KeyError, "namespace"),
        ("claer", KeyError, "Did you mean 'clear'"),
        ("scale", KeyError, r"needs its arguments: scale<\.\.\.>"),
        ("scale<int, 0>", ricci.CompileError, "the factor must be positive"),
        ("scale<flaot, 1>", ricci.CompileError, '"flaot" is undefined'),
    ],
)
def test_wrong_names_are_explained(any_device, name, error, message):
    module = ricci.compile(TEMPLATES)
    with pytest.raises(error, match=message):
        module[name]
    assert types(module["scale<int, 1>"]) == ["i32*"]


def test_a_header_edited_after_compiling_is_not_mixed_in(any_device, tmp_path):
    write(tmp_path / "t.h", TEMPLATES)
    module = ricci.compile("#include <t.h>", include=[tmp_path])
    write(tmp_path / "t.h", TEMPLATES.replace("*=", "+="))
    with pytest.raises(ricci.CompileError, match="Call ricci.compile again"):
        module["scale<int, 2>"]


def test_relative_paths_survive_a_change_of_directory(any_device, tmp_path, monkeypatch):
    write(tmp_path / "lib/t.h", TEMPLATES)
    write(tmp_path / "k.cu", "#include <t.h>\n")
    monkeypatch.chdir(tmp_path)
    module = ricci.compile("k.cu", options=["-Ilib"])
    monkeypatch.chdir(tmp_path / "lib")
    assert types(module["scale<int, 2>"]) == ["i32*"]


def test_closing_reaches_the_instantiations(any_device):
    with ricci.compile(TEMPLATES) as module:
        kernel = module["scale<int, 2>"]
    for use in lambda: kernel[1, 1](None), lambda: module["scale<int, 2>"], lambda: module["scale<int, 3>"]:
        with pytest.raises(ricci.ArgumentError, match="closed"):
            use()
    assert repr(module).endswith("closed>")


def test_a_module_leaves_no_handle_behind(standin):
    module = ricci.compile(COUNTING)
    module["twice"][1, 1]()
    module.symbol("tally", "int32")
    module["add<1>"][1, 1]()
    assert len(standin.log("launch")) == 2


def test_modules_and_kernels_pickle(any_device):
    module = ricci.compile(COUNTING)
    copy, kernel = pickle.loads(pickle.dumps((module, module["add<1>"])))
    assert kernel.name == module["add<1>"].name
    assert copy["add<2>"]._source is kernel._source
    assert len(copy.kernels) == 3
    assert len(module.kernels) == 2


@pytest.mark.parametrize(("source", "pattern"), [(TEMPLATES, "scale<int, {}>"), (COUNTING, "add<{}>")])
def test_threads_instantiate_together(any_device, source, pattern):
    module = ricci.compile(source)

    def look_up(step):
        with any_device:
            kernel = module[pattern.format(step % 3 + 1)]
            return kernel.attributes and kernel.name

    with ThreadPoolExecutor(6) as pool:
        names = set(pool.map(look_up, range(12)))
    assert len(names) == 3
    assert len(module.kernels) == 4


def test_variables_keep_their_contents_through_instantiations(any_device):
    module = ricci.compile(COUNTING)
    module.symbol("tally", "int32").copy_from([1, 2, 3, 4, 5])
    kernels = [module["twice"], module["add<1>"], module["add<2>"]]
    assert len({kernel._source for kernel in kernels}) == 1
    assert module.symbol("tally", "int32").numpy().tolist() == [1, 2, 3, 4, 5]


def test_each_gpu_gets_its_variables_carried_over(standin):
    module = ricci.compile(COUNTING)
    with ricci.device(1):
        module.symbol("tally", "int32").fill(9)
    module["add<1>"]
    with ricci.device(1):
        assert module.symbol("tally", "int32").numpy().tolist() == [9] * 5


@pytest.mark.parametrize("keep", [lambda array: array, lambda array: array[1:], lambda array: array.__dlpack__()])
def test_a_live_symbol_stops_an_instantiation(any_device, keep):
    module = ricci.compile(COUNTING)
    module["add<1>"]
    kept = keep(module.symbol("tally", "int32").fill(4))
    assert module["add<0 + 1>"].name == module["add<1>"].name
    with pytest.raises(ricci.ArgumentError, match="still points to tally. Look the template up first"):
        module["add<2>"]
    del kept
    module["add<2>"]
    assert module.symbol("tally", "int32").numpy().tolist() == [4] * 5


def test_a_variable_that_holds_a_module_address_stops_an_instantiation(any_device):
    module = ricci.compile(COUNTING + "__device__ int* cursor;")
    address = module.symbol("tally", "int32").ptr
    module.symbol("cursor", "uint8")[:8].copy_from(np.array([address], "uint64").view("uint8"))
    with pytest.raises(ricci.ArgumentError, match="holds an address"):
        module["add<1>"]


def test_an_address_initializer_allows_instantiation_only_before_use(any_device):
    module = ricci.compile(COUNTING + "__device__ int* cursor = tally; __global__ void bump() { ++*cursor++; }")
    module["add<1>"][1, 1]()
    with pytest.raises(ricci.ArgumentError, match="cursor holds an address"):
        module["add<2>"]


def test_constants_and_literals_do_not_force_a_reload(any_device):
    module = ricci.compile(TEMPLATES + 'template <int N> __global__ void say(float x) { printf("%f", sinf(x)); }')
    assert module["say<1>"]._source is not module["clear"]._source


def test_symbols_have_cpp_names(any_device):
    module = ricci.compile(
        "namespace stats { __device__ int total[5]; static __device__ int hidden[5]; }\n"
        "template <typename T> __device__ T table[5];"
    )
    for name in "stats::total", "stats::hidden", "table<int>":
        assert module.symbol(name, "int32").shape == (5,)
    with pytest.raises(KeyError, match="Did you mean 'stats::total'"):
        module.symbol("stats::totl", "int32")


def test_private_names_are_the_same_in_every_process(any_device):
    source = "namespace { __device__ int n[5]; template <int N> __global__ void add() { n[0] += N; } }"
    script = f"import ricci; print(ricci.compile({source!r})['add<1>'].name)"
    module = ricci.compile(source)
    module["add<2>"]
    assert run_script(script, RICCI_CACHE_DIR="/dev/null").strip() == module["add<1>"].name


def test_saxpy_runs(device):
    x, y = np.arange(100, dtype="float32"), np.ones(100, "float32")
    result = ricci.array(y)
    ricci.compile(SAXPY)["saxpy"].over(100, 64)(2.0, ricci.array(x), result, 100)
    np.testing.assert_array_equal(result.numpy(), 2 * x + y)


@pytest.mark.parametrize(("cpp", "dtype"), [("float", "float32"), ("double", "float64"), ("int", "int32")])
def test_instantiations_run(device, cpp, dtype):
    module, values = ricci.compile(TEMPLATES), np.arange(32, dtype=dtype)
    x = ricci.array(values)
    module[f"scale<{cpp}, 3>"][1, 32](x)
    module[f"ops::negate<{cpp}>"][1, 32](x)
    np.testing.assert_array_equal(x.numpy(), -3 * values)


def test_halves_and_standard_constants_run(device):
    module = ricci.compile("""
        #include <cuda_fp16.h>
        #include <math.h>
        __global__ void mask(const __half* x, float* y) {
            float value = __half2float(x[threadIdx.x]);
            y[threadIdx.x] = value < 0 ? -INFINITY : value * (float)M_PI;
        }""")
    x, y = np.arange(-4, 4, dtype="float16"), ricci.zeros(8, "float32")
    module["mask"][1, 8](ricci.array(x), y)
    np.testing.assert_allclose(y.numpy(), np.where(x < 0, -np.inf, x.astype("float64") * np.pi), rtol=1e-6)


def test_all_kernels_share_the_variables(device):
    module, start = ricci.compile(COUNTING), np.arange(5, dtype="int32")
    module.symbol("tally", "int32").copy_from(start)
    twice = module["twice"][1, 5]
    twice()
    add_one = module["add<1>"][1, 5]
    add_one()
    module["add<10>"][1, 5]()
    twice()
    add_one()
    np.testing.assert_array_equal(module.symbol("tally", "int32").numpy(), (start * 2 + 11) * 2 + 1)


def test_constant_memory_and_static_locals_survive_an_instantiation(device):
    module = ricci.compile("""
        __constant__ int steps[2];
        __device__ int next(int step) { static int sum; return sum += step; }
        template <int I> __global__ void advance(int* out) { *out = next(steps[I]); }""")
    out = ricci.zeros(1, "int32")
    module.symbol("steps", "int32").copy_from([3, 40])
    module["advance<0>"][1, 1](out)
    module["advance<1>"][1, 1](out)
    assert out.numpy().tolist() == [43]
