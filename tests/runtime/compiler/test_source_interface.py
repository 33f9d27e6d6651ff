"""Kernels and their parameters go by the names that the source gives them."""

import ml_dtypes
import numpy as np
import pytest
from support.compiling import require_nvrtc, write

import ricci

NAMES = """
template <class A, class B> struct Pair { A a; B b; };
#define MAKE(name, T) extern "C" __global__ void name(T* made, T by_macro) {}
#define BOTH int first, int second
MAKE(from_macro, float)
__global__ void __launch_bounds__(64) plain(const float* __restrict__ x /* (a, b) */, unsigned int, float rows[][4],
                                            Pair<int, float> *pair, // int other,
                                            unsigned long n) {}
__global__ void with_macro(BOTH) {}
__global__ void with_branches(
#if 0
    int unused,
#else
    int used,
#endif
    void (*callback)(int, int)) {}
#if 0
__global__ void swapped(int a, int b) {}
#else
__global__ void swapped(int b, int a) {}
#endif
__global__ void twice(int i) {}
__global__ void twice(float f) {}
template <class... Ts> __global__ void pack(int n, Ts... rest) {}
template <class T> __device__ T same(const T& x) { return x; }
template <float F(const float&), long N> __global__ void mapped(float* y) { *y = F(*y); }
template __global__ void mapped<same<float>, 2>(float*);
template __global__ void pack<int, int>(int, int, int);
"""
DEFAULTS = """
#include <cuda_fp16.h>
#include "declared.h"
#define TWO 2
enum class Mode { A, B };
struct Scale { float by; int times; };
template <int A, int B> struct Sum { static constexpr int value = A + B; };
namespace ops {
constexpr int WIDTH = 21;
__global__ void many(float eps = 1e-5f, int n = -WIDTH * TWO, unsigned all = ~0u, const float* bias = nullptr,
                     bool flag = 1 < 2, Mode mode = Mode::B, long big = 1L << 40, int sum = Sum<1, 2>::value,
                     double third = 1.0 / 3, char comma = ',', Scale s = {0.5f, 3}, int = 0) {}
template <class T, int N> __global__ void generic(T alpha = T(1.5), int n = N * sizeof(T)) {}
}
__global__ void declared(int renamed) {}
__device__ __host__ inline int at_run_time() { return 1; }
__global__ void partly(int unknown = at_run_time(), int known = 6) {}
"""
CUBE = """
template <class T, unsigned N, bool NEGATE = false> __global__ void cube(T* x) {
    T v = x[threadIdx.x];
    x[threadIdx.x] = NEGATE ? -(v * v * v) : v * v * v;
}
template __global__ void cube<long long, 2>(long long*);
"""


@pytest.fixture(autouse=True)
def nvrtc():
    return require_nvrtc()


def test_parameters_have_the_sources_names(reference):
    module = ricci.compile(NAMES)
    assert {name: [each.name for each in module[name].params] for name in module} == {
        "from_macro": ["made", "by_macro"],
        "plain": ["x", None, "rows", "pair", "n"],
        "with_macro": ["first", "second"],
        "with_branches": ["used", "callback"],
        "swapped": ["b", "a"],
        "twice(int)": ["i"],
        "twice(float)": ["f"],
        "mapped<&same<float>, 2>": ["y"],
        "pack<int, int>": ["n", None, None],
    }
    assert [each.name for each in module.kernel("swapped", "i32, i32 mine").params] == ["b", "mine"]
    with pytest.raises(KeyError, match=r"Pick one: twice\(int\), twice\(float\)"):
        module["twice"]


def test_defaults_are_what_the_compiler_makes_of_them(reference, tmp_path):
    write(tmp_path / "declared.h", "__global__ void declared(int n = 9);")
    module = ricci.compile(write(tmp_path / "k.cu", DEFAULTS))

    def defaults(name):
        return [each._default[0] if each._default else "none" for each in module[name].params]

    scale = bytes(ricci.pack("f32, i32", 0.5, 3))
    assert defaults("many") == [np.float32(1e-5), -42, 2**32 - 1, None, 1, 1, 2**40, 3, 1 / 3, ord(","), scale, 0]
    assert [defaults(("ops::generic", each, 4)) for each in ("float16", "float64", "int8")] == [
        [1.5, 8],
        [1.5, 32],
        [1, 4],
    ]
    assert (defaults("declared"), defaults("partly")) == ([9], ["none", 6])


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, np.int8, "int64", "complex64"])
def test_a_dtype_is_a_templates_argument(device, dtype):
    module, values = ricci.compile(CUBE), np.arange(4).astype(dtype)
    x = ricci.array(values)
    module["cube", dtype, np.int64(2), True][1, 4](x)
    np.testing.assert_array_equal(x.numpy(), -(values**3))
    assert module["cube", x.dtype, 2, "true"] is module["cube", dtype, 2, True]


def test_a_dtype_finds_the_instantiation_that_is_there(reference):
    torch = pytest.importorskip("torch")
    module = ricci.compile(CUBE)
    assert module["cube", torch.int64, 2, False] is module["cube<long long, 2, false>"]
    assert module["cube", torch.float32, 256] is module["cube<float, 256>"]
    assert module.kernel(("cube", "float", 256), "f32* mine").params[0].name == "mine"
    assert module.kernels == ["cube<long long, 2, false>", "cube<float, 256, false>"]
    assert ("cube", torch.float32, 256) in module and ("cube", 1.5) not in module
    loaded = ricci.load(module.ptx)
    assert loaded.kernels and sorted(loaded.kernels) == sorted(module.kernels)
    assert loaded["cube", np.int64, 2, False].name == loaded["cube<int64_t, 2u, false>"].name


@pytest.mark.parametrize("wrong", [1.0, float, None, np.float32(1), np.zeros(2), [1], np.dtype("U4"), 2**64])
def test_other_template_arguments_are_refused(reference, wrong):
    module = ricci.compile(CUBE)
    module["cube", "float", 1]
    with pytest.raises(ricci.ArgumentError, match="is a dtype, an int, a bool or C"):
        module["cube", "float", wrong]


def test_several_targets_run_as_the_best_that_suits(reference):
    assert ".target sm_90a\n" in ricci.compile(CUBE, arch=["sm_80", "sm_90a", "sm_100", "sm_90"]).ptx
    with pytest.raises(ricci.CompileError, match="only Hopper"):
        ricci.compile("#if __CUDA_ARCH__ < 900\n#error only Hopper\n#endif\n", arch=["sm_90", "sm_80"])


def test_messages_have_the_name_as_in_the_source(device):
    kernel = ricci.compile(CUBE)["cube"]
    name = "cube<long long, 2u, false>"
    assert kernel.name.startswith("_Z4cube") and repr(kernel).startswith(f"<ricci.Kernel {name}(")
    lines = str(kernel[1, 1].explain(None)).splitlines()
    assert lines[0].startswith(f"{name}: grid") and lines[-1].startswith("  argument 1")
    for wrong in kernel[1, 1], lambda: kernel[1, 1](y=0), lambda: kernel[1, 2000], kernel:
        with pytest.raises(ricci.ArgumentError, match=f"^{name}"):
            wrong()


def test_a_dict_fills_packed_bit_fields_and_standard_arrays(device):
    module = ricci.compile("""
    #include <cuda/std/array>
    #pragma pack(1)
    struct Tight { char a; int b; unsigned c : 3; unsigned d : 31; unsigned long e : 60; short f; };
    #pragma pack()
    struct Shape { cuda::std::array<int, 2> sizes; };
    __global__ void k(long* out, Tight t, Shape s, cuda::std::array<short, 3> whole) {
        out[0] = t.c, out[1] = t.d, out[2] = t.e, out[3] = t.f, out[4] = s.sizes[1], out[5] = whole[2];
    }""")
    out, tight = ricci.zeros(6, "int64"), {"a": 1, "b": 2, "c": 5, "d": 2**30 + 1, "e": 2**59 + 3, "f": -4}
    module["k"][1, 1](out, tight, {"sizes": (6, 7)}, [8, 9, 10])
    assert out.numpy().tolist() == [5, 2**30 + 1, 2**59 + 3, -4, 7, 10]
