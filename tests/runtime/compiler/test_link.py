"""`ricci.link`."""

import pickle

import numpy as np
import pytest
from support import toolkit
from support.compiling import require_nvcc, require_nvjitlink, require_nvrtc, write
from support.standin import run_script

import ricci
from ricci.runtime.compiler import nvjitlink

pytestmark = pytest.mark.filterwarnings("ignore::ricci.CompileWarning")

# Both have private symbols of the same names, an inline function, and dynamic shared memory.
COMMON = """
static __device__ int own = OWN;
static __device__ __noinline__ int mine() { return own; }
inline __device__ __noinline__ float half_of(float x) { return x / 2; }
extern __shared__ float staged[];
"""
LIBRARY = f"""#define OWN 100{COMMON}
namespace lib {{ __device__ int calls = 5; }}
__device__ float activate(float x) {{
    atomicAdd(&lib::calls, 1);
    if (x < 0) printf("negative");
    return half_of(x * x) + mine() + staged[threadIdx.x];
}}
template <int N> __global__ void reset() {{ lib::calls = N; }}
"""
MAIN = f"""#define OWN 1000{COMMON}
namespace lib {{ extern __device__ int calls; }}
__device__ int* counter = &lib::calls;
__device__ float activate(float);
template <class T> __global__ void apply(T* x, int* seen) {{
    if (!x) printf("null");
    staged[threadIdx.x] = half_of(20000);
    x[threadIdx.x] = activate(x[threadIdx.x]) + mine();
    __syncthreads();
    *seen = *counter;
}}
"""
CALLER = '__device__ int get(int); extern "C" __global__ void k(int* x) { *x = get(*x); }'
CALLEE = "__device__ int get(int x) { return x + 7; }"


@pytest.fixture(autouse=True)
def nvrtc():
    return require_nvrtc()


def result_of(module):
    x = ricci.array(np.array([1], "int32"))
    module["k"][1, 1](x)
    return x.numpy()[0]


def relocatable(source, form="-ptx", arch="sm_75"):
    return toolkit.nvcc(source, form, "-rdc=true", f"-arch={arch}")


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_modules_use_each_others_functions_and_variables(device, compiler):
    require_nvcc()
    main = ricci.compile(MAIN)
    main["apply<float>"]
    module = ricci.link(main, ricci.compile("#include <stdio.h>\n" + LIBRARY, compiler=compiler))
    module = pickle.loads(pickle.dumps(module))
    x, seen = ricci.array(np.arange(4, dtype="float32")), ricci.zeros(1, "int32")
    module["reset<20>"][1, 1]()
    module["apply<float>"].configure(1, 4, shared=16)(x, seen)
    assert x.numpy().tolist() == (np.arange(4) ** 2 / 2 + 11100).tolist()
    assert seen.numpy()[0] == module.symbol("lib::calls", "int32").numpy()[0] == 24
    assert [str(each) for each in module["apply"].params] == ["f32* x", "i32* seen"]
    assert toolkit.ptxas(module.ptx, device.target)


def test_loaded_ptx_links_in_any_order_and_again(device):
    caller, callee = ricci.load(relocatable(CALLER)), relocatable(CALLEE, arch=device.target)
    once = ricci.link(callee, caller)
    assert result_of(once) == result_of(ricci.link(caller, callee)) == 8
    assert result_of(ricci.link(once, ricci.compile("__global__ void more() {}"))) == 8


def test_a_fault_names_the_line_of_the_other_file(reference, tmp_path):
    callee = write(tmp_path / "callee.cu", "\n\n__device__ int get(int x) { return *(volatile int*)(long)(8 * x); }")
    with pytest.raises(ricci.CudaError, match=r"callee\.cu:3"):
        result_of(ricci.link(ricci.compile(CALLER), ricci.compile(callee)))


def test_a_module_that_lacks_a_symbol_names_it_when_used(any_device):
    with pytest.raises(ricci.PtxError, match=r"uses get\(int\), but nothing defines.*ricci.link"):
        result_of(ricci.compile(CALLER))


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (["__device__ int get(long x) { return x; }"], r"<source> uses get\(int\), but nothing defines"),
        ([CALLEE, CALLEE], r"get\(int\) is defined twice, in modules 2 and 3"),
        ([CALLEE + 'extern "C" __global__ void k(int*) {}'], "k is defined twice"),
        (["__device__ double get(int x) { return x; }"], r"get\(int\) has different types"),
        ([CALLEE + "__device__ int n;", "extern __device__ double n; __global__ void j() { n++; }"], "n has different"),
    ],
)
def test_a_wrong_symbol_is_named(reference, others, message):
    with pytest.raises(ricci.PtxError, match=message):
        ricci.link(*map(ricci.compile, (CALLER, *others)))


def test_wrong_modules_are_refused(reference):
    caller = ricci.compile(CALLER, arch="sm_90a")
    with pytest.raises(ricci.PtxError, match="is for sm_100, but this link is for sm_90a"):
        ricci.link(caller, ricci.compile(CALLEE, arch="sm_100"))
    with pytest.raises(ricci.PtxError, match="is machine code"):
        ricci.link(caller, relocatable(CALLEE, "-cubin", "sm_90"))
    caller.close()
    for arguments, message in (
        ((), "needs the modules"),
        ([[caller]], "one by one"),
        ([3], "got the int"),
        ([caller], "closed"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            ricci.link(*arguments)


def test_a_gpu_gets_nvjitlinks_machine_code_or_else_the_ptx(standin, monkeypatch):
    def loaded():
        code = ricci.link(ricci.compile(CALLER), relocatable(CALLEE))._code
        return code._image_for(ricci.device()._driver)

    require_nvjitlink()
    assert (loaded().format, list(loaded().entries)) == ("cubin", ["k"])
    monkeypatch.setattr(nvjitlink, "find", lambda: None)
    assert loaded().format == "PTX"
    with pytest.raises(ricci.CompileError, match=r"checkout\[nvjitlink\]"):
        ricci.link(ricci.compile(CALLER), relocatable(CALLEE, "-cubin", "sm_90"))


def test_machine_code_is_linked_and_its_symbols_are_named(standin):
    require_nvjitlink()
    caller, callee = ricci.compile(CALLER), relocatable(CALLEE, "-cubin", "sm_90")
    module = ricci.link(caller, callee)
    assert (module.ptx, str(module["k"].params[0])) == (None, "i32* x")
    with pytest.raises(ricci.PtxError, match=r"get\(int\) is defined twice"):
        ricci.link(caller, callee, relocatable(CALLEE))
    with pytest.raises(ricci.PtxError, match=r"Undefined reference to 'get\(int\)'"):
        ricci.link(relocatable(CALLER, "-cubin", "sm_90"))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["-cubin", "-fatbin"])
def test_linked_machine_code_runs(form):
    require_nvjitlink()
    assert result_of(ricci.link(ricci.compile(CALLER), relocatable(CALLEE, form, ricci.device().target))) == 8


def test_code_that_lacks_a_function_compiles_where_machine_code_is_needed(reference, tmp_path):
    source = "__device__ int far(int); __global__ void k(int* x) { *x = far(*x); }"
    with pytest.raises(ricci.PtxError, match=r"uses far\(int\), but nothing defines"):
        ricci.compile(source).save(tmp_path / "k.ricci")
    script = f"import ricci; print(ricci.compile({source!r}).kernels)"
    assert "['k']" in run_script(script, STANDIN_VERSION=12040)  # a driver that is too old for the PTX
