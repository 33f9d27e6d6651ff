"""Code that Ricci compiled is checked by the compiler's own types, whatever its linkage."""

import pickle

import numpy as np
import pytest
from support.compiling import require_nvrtc
from support.foreign import InterfaceArray
from support.standin import run_script

import ricci
from ricci.runtime.compiler import dwarf

pytestmark = pytest.mark.usefixtures("nvrtc")

SPELLINGS = {
    "float": "f32", "real": "f64", "decltype(1 + 1L)": "i64", "size_t": "u64", "int8_t": "i8", "bool": "bool",
    "unsigned": "u32", "__half": "f16", "nv_bfloat16": "bf16", "Same<short>::type": "i16",
    "cuda::std::complex<float>": "c64", "std::complex<double>": "c128",
}  # fmt: skip
TYPED = """
#include <complex>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef double real;
template <class T> struct Same { using type = T; };
struct Unknown;
#define KERNEL(name, T) extern "C" __global__ void name(T* out, const T* __restrict__ in, T) {}
extern "C" {
__global__ void others(volatile int* a, float (*rows)[4], const float flat[], float** table, Unknown* b, char* c,
                       float3 v, half2 h, const __grid_constant__ CUtensorMap map) {}
}
template <class T> __global__ void dependent(typename Same<T>::type* x, typename Same<T>::type y) {}
template __global__ void dependent<double>(double*, double);
""" + "".join(f"KERNEL(k{at}, {spelling})\n" for at, spelling in enumerate(SPELLINGS))
SCALE = 'extern "C" __global__ void scale(float* x, int by) { x[threadIdx.x] *= by; }'
RECORDS = """
struct Particle { int id; double mass; };
template <class T> struct Tagged { int id; T mass; };
template <class P> __device__ void weigh(const P* p, double* y) {
    y[threadIdx.x] = p[threadIdx.x].id + p[threadIdx.x].mass;
}
extern "C" __global__ void plain(const Particle* p, double* y) { weigh(p, y); }
__global__ void mangled(const Particle* p, double* y) { weigh(p, y); }
template <class T> __global__ void generic(const Tagged<T>* p, double* y) { weigh(p, y); }
"""
COMPLEX = """
#include <cuComplex.h>
#include <cuda/std/complex>
using cuda::std::complex;
struct Own { float re, im; };
#define REVERSE(name, T) __global__ void name(const T* x, T* y) { y[1 - threadIdx.x] = x[threadIdx.x]; }
REVERSE(std64, complex<float>) REVERSE(std128, complex<double>)
REVERSE(cu64, cuComplex) REVERSE(cu128, cuDoubleComplex) REVERSE(own64, Own)
extern "C" __global__ void values(double* y, char, float3 a, uchar4 b, complex<double> c, cuComplex d) {
    double all[] = {a.x, a.y, a.z, (double)b.x, (double)b.w, c.real(), c.imag(), d.x, d.y};
    for (int i = 0; i < 9; i++) y[i] = all[i];
}
"""


@pytest.fixture
def nvrtc():
    return require_nvrtc()


def types(kernel):
    return [param.type for param in kernel.params]


def particles(align):
    records = np.zeros(4, np.dtype([("id", "i4"), ("mass", "f8")], align=align))
    records["id"], records["mass"] = range(4), 0.5
    return records


def test_types_are_found_behind_macros_typedefs_and_templates(reference):
    module = ricci.compile(TYPED)
    for at, name in enumerate(SPELLINGS.values()):
        assert types(module[f"k{at}"]) == [f"{name}*", f"const {name}*", name]
    pointers = ["i32*", "f32*", "const f32*", "f32**", "void*", "void*"]
    assert types(module["others"]) == [*pointers, "f32x3", "f16x2", "tensormap"]
    assert types(module["dependent<double>"]) == ["f64*", "f64"]


def test_extern_c_is_checked_on_every_route(device):
    scale = pickle.loads(pickle.dumps(ricci.compile(SCALE)))["scale"]
    right, wrong = ricci.array(np.arange(4, dtype="float32")), ricci.array(np.arange(4.0))
    scale[1, 4](right, 3)
    batch = ricci.Batch()
    for launch in scale[1, 4], scale.configure(1, 4, replay=True), lambda *args: batch.add(scale[1, 4], *args):
        with pytest.raises(ricci.ArgumentError, match="expected float32, got a float64"):
            launch(wrong, 2)
        with pytest.raises(ricci.ArgumentError, match="out of range"):
            launch(right, 3_000_000_000)
    assert (right.numpy().tolist(), wrong.numpy().tolist()) == ([0, 3, 6, 9], [0, 1, 2, 3])


def test_a_signature_is_checked_against_the_source(reference):
    module = ricci.compile(SCALE)
    with pytest.raises(ricci.ArgumentError, match=r"says f64\*, but the kernel takes f32\*"):
        module.kernel("scale", "f64*, i32")
    x = np.array([1.5], "float32").view("uint8")
    module.kernel("scale", "void*, i32")[1, 1](x, 2)
    assert x.view("float32") == 3


@pytest.mark.parametrize("options", [["-G"], ["-lineinfo"], ["-dopt", "on"], ["-G", "--dopt=on"], ["-rdc=true"]])
def test_no_option_hides_the_types(reference, options):
    assert types(ricci.compile(SCALE, options=options)["scale"]) == ["f32*", "i32"]


def test_the_types_are_those_of_the_code_that_runs(reference):
    source = "#ifdef __CUDACC_DEBUG__\n#define float double\n#endif\n" + SCALE
    assert types(ricci.compile(source)["scale"])[0] == "f32*"
    assert types(ricci.compile(source, options=["-G"])["scale"])[0] == "f64*"


def test_a_kernel_keeps_its_launch_rules(reference):
    module = ricci.compile('extern "C" __global__ void __launch_bounds__(64) k(int* x) { *x = 1; }')
    with pytest.raises(ricci.ArgumentError, match="64"):
        module["k"][1, 128](ricci.zeros(1, "int32"))


def test_types_that_cannot_be_learnt_must_be_declared(reference, monkeypatch):
    def fail(ptx):
        raise dwarf.Unreadable("it is DWARF 9")

    monkeypatch.setattr(dwarf, "read", fail)
    module = ricci.compile(SCALE + "// not in the cache")
    with pytest.raises(ricci.ArgumentError, match=r"Declare them with module.kernel.*DWARF 9"):
        module["scale"]
    assert types(module.kernel("scale", "f32*, i32")) == ["f32*", "i32"]


def test_a_kernel_that_the_compiler_does_not_describe_is_asked_for(reference, monkeypatch):
    def read_as_from_nvrtc_12_4(ptx):
        entries = real(ptx)
        for entry in entries:
            if entry.get(dwarf.Attribute.NAME) in ("plain", "mangled"):
                entry.children.clear()
        return entries

    real = dwarf.read
    monkeypatch.setattr(dwarf, "read", read_as_from_nvrtc_12_4)
    module = ricci.compile(RECORDS + "// not in the cache")
    for name in "plain", "mangled":
        assert types(module[name]) == ["const void*", "f64*"]
        with pytest.raises(ricci.ArgumentError, match="have 16 bytes"):
            module[name][1, 4](particles(False), None)


@pytest.mark.parametrize("signature", [None, "const void*, f64*"])
@pytest.mark.parametrize("name", ["plain", "mangled", "generic<double>"])
def test_records_must_have_the_structs_size(device, name, signature):
    launch, y = ricci.compile(RECORDS).kernel(name, signature)[1, 4], ricci.zeros(4, "float64")
    aligned, packed = ricci.array(particles(True)), ricci.array(particles(False))
    for right in aligned, aligned, ricci.array(particles(True).view("uint8")):
        launch(right, y.fill(0))
        assert y.numpy().tolist() == [0.5, 1.5, 2.5, 3.5]
        with pytest.raises(ricci.ArgumentError, match="have 16 bytes.*records of 12.*align=True"):
            launch(packed, y)
    batch = ricci.Batch()
    batch.add(launch, aligned, y)
    with batch.graph() as graph, pytest.raises(ricci.ArgumentError, match="records of 12"):
        graph.replace(aligned, packed)


@pytest.mark.parametrize("wrap", [lambda array: array, InterfaceArray], ids=["fast path", "interface"])
def test_records_are_checked_on_a_gpus_paths(standin, wrap):
    launch, y = ricci.compile(RECORDS)["plain"][1, 4], ricci.zeros(4, "float64")
    for _ in range(2):
        launch(wrap(ricci.array(particles(True))), y)
    with pytest.raises(ricci.ArgumentError, match="records of 12"):
        launch(wrap(ricci.array(particles(False))), y)
    assert len(standin.log("launch")) == 2


@pytest.mark.parametrize("name", ["std64", "std128", "cu64", "cu128", "own64"])
def test_complex_arrays_must_have_the_kernels_precision(device, name):
    right, wrong = ("complex64", "complex128") if name.endswith("64") else ("complex128", "complex64")
    launch, values, y = ricci.compile(COMPLEX)[name][1, 2], np.array([3 + 4j, 5 - 12j]), ricci.zeros(2, right)
    launch(ricci.array(values.astype(right)), y)
    with pytest.raises(ricci.ArgumentError, match=wrong):
        launch(ricci.array(values.astype(wrong) * 2), y)
    np.testing.assert_array_equal(y.numpy(), values[::-1])


@pytest.mark.parametrize("name", ["std64", "cu64", "own64"])
def test_a_signature_cannot_change_a_complex_kernels_precision(reference, name):
    module = ricci.compile(COMPLEX)
    assert types(module.kernel(name, "const f32*, c64*")) == ["const f32*", "c64*"]
    with pytest.raises(ricci.ArgumentError, match=r"says c128\*"):
        module.kernel(name, "const c64*, c128*")


def test_vectors_and_complex_numbers_arrive_by_value(device):
    y = ricci.zeros(9, "float64")
    ricci.compile(COMPLEX)["values"][1, 1](y, 0, (1, 2.5, -3), [4, 0, 0, 255], 6 - 7j, 8 + 9j)
    assert y.numpy().tolist() == [1, 2.5, -3, 4, 255, 6, -7, 8, 9]


def test_pack_lays_vectors_out_as_the_compiler_does(reference):
    lanes = {"char": "i8", "ushort": "u16", "int": "i32", "longlong": "i64", "float": "f32", "double": "f64"}
    known = {f"{name}{n}": (f"{lane}x{n}", (1,) * n) for name, lane in lanes.items() for n in (1, 2, 3, 4)}
    known |= {"half2": ("f16x2", (1, 1)), "std::complex<float>": ("c64", 1), "std::complex<double>": ("c128", 1)}
    source = "#include <cuda_fp16.h>\n#include <complex>\ntemplate <class T> struct S { char a; T b; char c; };\n"
    for cpp, (name, value) in known.items():
        packed = bytes(ricci.pack(f"i8, {name}, i8", 0, value, 77))
        source += f'static_assert(sizeof(S<{cpp}>) == {len(packed)}, "{name}");\n'
        source += f'static_assert(alignof({cpp}) + sizeof({cpp}) == {packed.index(77)}, "{name}");\n'
    assert ricci.compile(source + "__global__ void k() {}", options=["-w"]).kernels == ["k"]


def test_machine_code_for_an_old_driver_has_the_types_too():
    script = f"import ricci; print(*ricci.compile({SCALE!r})['scale'].params)"
    assert run_script(script, STANDIN_VERSION=12000).split() == ["f32*", "x", "i32", "by"]


def test_an_address_in_an_integer_may_be_declared_as_a_pointer(reference):
    module = ricci.compile('#include <stdint.h>\nextern "C" __global__ void k(uintptr_t p, float*) { *(float*)p = 2; }')
    x = np.zeros(1, "float32")
    module.kernel("k", "f32*, f32*")[1, 1](x, None)
    assert x == 2
    with pytest.raises(ricci.ArgumentError, match="parameter 2: the signature says u64"):
        module.kernel("k", "f32*, u64")  # in the wrong order


@pytest.mark.parametrize("linkage", ["", 'extern "C"'])
def test_pairs_of_halves_take_only_their_own_format(reference, linkage):
    source = f"#include <cuda_bf16.h>\n{linkage} __global__ void k(const half2* x, nv_bfloat162* y)"
    launch = ricci.compile(source + "{ *y = __float22bfloat162_rn(__half22float2(*x)); }")["k"][1, 1]
    x, y = ricci.array(np.array([1, 2, 3], "float16")), ricci.zeros(2, "bfloat16")
    for message, arguments in ("expected float16", (y, y)), ("expected bfloat16", (x, x)), ("of 4", (x[1:], y)):
        with pytest.raises(ricci.ArgumentError, match=message):
            launch(*arguments)
    launch(x, y)
    assert y.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("vector", "lane", "taken", "refused"),
    [
        ("float3", "float32", ["uint8"], ["float64", "float16", "int32"]),
        ("float4", "float32", ["float16", "int32"], ["float64", "int64"]),
        ("float2", "float32", ["complex64", "bfloat16"], ["float64"]),
        ("int3", "int32", [], ["int64", "float32"]),
        ("uchar4", "uint8", ["uint32"], ["int64"]),
        ("double2", "float64", ["complex128"], ["float32", "int64"]),
    ],
)
def test_a_vector_pointer_refuses_numbers_that_cannot_be_meant(any_device, vector, lane, taken, refused):
    module = ricci.compile(f'extern "C" __global__ void k({vector}* x) {{}}')
    for dtype in (lane, *taken):
        module["k"][1, 1](ricci.zeros(48, dtype))
    for dtype in refused:
        with pytest.raises(ricci.ArgumentError, match=f"expected {lane}, got .* {dtype}"):
            module["k"][1, 1](ricci.zeros(48, dtype))
        module.kernel("k", "void* x")[1, 1](ricci.zeros(48, dtype))
