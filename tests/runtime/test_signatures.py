import contextlib
import os
import struct
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toolkit
from support.echo import HEADER, address, echo_ptx
from support.standin import run_script

import ricci
from ricci.ptx import demangling, source
from ricci.runtime import param_types, signature

CPP = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
struct Pair { int count; double scale; };
namespace ops {
template <class T, int N> __global__ void norm(const T* __restrict__ x, T* y, unsigned n) { y[n] = x[N]; }
template __global__ void norm<float, 256>(const float*, float*, unsigned);
template __global__ void norm<__nv_bfloat16, 1>(const __nv_bfloat16*, __nv_bfloat16*, unsigned);
}
namespace { __global__ void hidden(long) {} }
void* keep = (void*)hidden;
__global__ void mixed(bool, __half, Pair, float4*, const float**, float* const*, const char*, short,
                      void (*)(int, int)) {}
"""
MIXED = ["bool", "f16", "bytes[16]", "void*", "const f32**", "f32* const*", "const void*", "i16", ".u64"]


def types(kernel):
    return [param.type for param in kernel.params]


@pytest.fixture
def cpp(any_device):
    return ricci.load(toolkit.nvcc(CPP, "-ptx", "-arch=sm_75"))


def test_params_show_what_is_known(echo):
    ptx = ["f32", "u32", "u64", "b32", "b8[24]", "u64 .ptr .global .align 1"]
    assert types(echo(ptx).kernel) == ["f32", ".u32", ".u64", ".b32", "bytes[24]", ".u64 .ptr"]
    kernel = echo(ptx, "f32 a,i32 n , const  f32 *x,\n f32, bytes[ 24 ] s, const f8e4m3* q,").kernel
    assert repr(kernel) == "<ricci.Kernel echo(f32 a, i32 n, const f32* x, f32, bytes[24] s, const f8e4m3* q)>"
    assert [(each.name, each.size, each.dtype) for each in kernel.params[1:3]] == [
        ("n", 4, "int32"),
        ("x", 8, "float32"),
    ]


@pytest.mark.parametrize(
    ("ptx", "declared", "message"),
    [
        (["f32"], "f64 a", r"says f64 a, but the kernel takes f32 \(8 bytes against 4\)"),
        (["f32"], "i32", "takes f32"),
        (["u32"], "f32", r"takes \.u32"),
        (["f64"], "f32*", "takes f64"),
        (["u64"], "f64", r"takes \.u64"),
        (["u32"], "f32*", "8 bytes against 4"),
        (["b8[24]"], "bytes[16]", "16 bytes against 24"),
        (["u32", "u32"], "i32", "has 1 parameter, but the kernel has 2"),
        (["u32"], "", "has 0 parameters"),
        (["u32"], "int n", "Write i32"),
        (["f32"], "float32", "Write f32"),
        (["u64"], "e4m3* x", "Write f8e4m3"),
        (["u64"], "float8_e5m2* x", "Write f8e5m2"),
        (["u64"], "f32 const* x", r"such as 'const f32\* x'"),
        (["u32"], "i32 const", "expected a type"),
        (["u32"], "i33", "Did you mean"),
        (["u32"], "i32 n m", "expected a type"),
        (["u32"], "i32,,", "entry 2"),
        (["u64"], "f32*** x", "expected a type"),
        (["u8"], "f8e4m3", "only be pointed to"),
        (["u8"], "void", "only be pointed to"),
        (["u8"], "bytes", "needs a size"),
        (["u8"], "bytes[0]", "1 or more"),
        (["b8[16]"], "f32[4]", r"Declare bytes\[16\]"),
        (["u32"], 5, "A signature is text"),
    ],
)
def test_wrong_signatures_are_refused(echo, ptx, declared, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        echo(ptx, declared)


@given(st.lists(st.sampled_from(["const", "f32", "bytes", "void", "*", "[", "]", "4", ",", " ", "x", "é", "\0"])))
def test_any_text_parses_or_is_refused(pieces):
    with contextlib.suppress(ricci.ArgumentError):
        assert all(param.size > 0 for param in signature.parse("".join(pieces)))


def test_a_mangled_name_refines_the_types(cpp):
    assert types(cpp["ops::norm<float, 256>"]) == ["const f32*", "f32*", "u32"]
    assert types(cpp["norm<__nv_bfloat16,1>"]) == ["const bf16*", "bf16*", "u32"]
    assert types(cpp["hidden"]) == ["i64"]
    assert types(cpp["mixed"]) == MIXED


def test_a_mangled_name_types_a_cubin_too():
    image, _ = source.read(toolkit.nvcc(CPP, "-cubin", "-arch=sm_90"))
    entry = next(entry for name, entry in image.entries.items() if "mixed" in name)
    assert [param.type for param in param_types.resolve(entry, None)] == [
        *MIXED[:2],
        "16 bytes",
        *MIXED[3:8],
        "8 bytes",
    ]


def test_mangled_types_are_enforced(echo):
    kernel = echo(["u64", "u64", "u32"], name="_Z5scalePKfP6float4j")
    floats = ricci.zeros(8, "float32")
    assert kernel(floats, floats, 3)[2] == struct.pack("I", 3)
    kernel.refuses(r"scale, argument 1 \(const f32\*\): expected float32", ricci.zeros(8, "float64"), floats, 3)
    kernel.refuses("multiple of 16", floats, floats[1:], 3)
    kernel.refuses("out of range", floats, floats, -1)


def test_a_signature_is_checked_against_the_mangled_name(cpp):
    with pytest.raises(ricci.ArgumentError, match=r"says const f64\*, but the kernel takes const f32\*"):
        cpp.kernel("norm<float, 256>", "const f64*, f32*, u32")
    assert types(cpp.kernel("norm<float, 256>", "const void*, f32*, i32")) == ["const void*", "f32*", "i32"]


def test_an_ambiguous_name_lists_the_choices(cpp):
    with pytest.raises(ricci.ArgumentError, match=r"names 2 kernels.*norm<float, 256>"):
        cpp["norm"]


def test_a_name_that_only_looks_mangled_is_harmless(echo):
    assert types(echo(["u32"], name="_Zoo").kernel) == types(echo(["u32"], name="_Z1fd").kernel) == [".u32"]


@pytest.mark.parametrize("signature", ["i64 n, f32* x", "f32* x, f32* y", "u64 x, i64 n"])
def test_pointers_and_integers_cannot_be_swapped_where_the_name_tells_them_apart(any_device, signature):
    module = ricci.load(echo_ptx(["u64", "u64"], "_Z1kPfl"))
    with pytest.raises(ricci.ArgumentError, match="Correct the signature"):
        module.kernel("k", signature)


def test_a_demangled_name_is_freed_through_a_preloaded_allocator(tmp_path):
    if "LD_PRELOAD" in os.environ:
        pytest.skip("another allocator is preloaded")
    (tmp_path / "free.c").write_text(
        "#include <string.h>\nint seen; void __libc_free(void*);\n"
        'void free(void* block) { seen += block && !strncmp(block, "needle(int)", 12); __libc_free(block); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "free.so", "free.c"], cwd=tmp_path, check=True)
    script = "import ctypes; from ricci.ptx import demangling; demangling.demangle('_Z6needlei')\n"
    script += "print(ctypes.c_int.in_dll(ctypes.CDLL(None), 'seen').value)"
    assert run_script(script, LD_PRELOAD=tmp_path / "free.so") == "1\n"


@pytest.mark.parametrize(
    ("declared", "value", "expected"),
    [
        ("f32x2", (1.5, -2), np.array([1.5, -2], "float32")),
        ("f32x2", np.complex64(1 + 2j), np.array([1, 2], "float32")),
        ("i32x4", [1, -2, True, np.int8(4)], np.array([1, -2, 1, 4], "int32")),
        ("u32x3", (1, 2, 2**32 - 1), np.array([1, 2, 2**32 - 1], "uint32")),
        ("f16x2", (0.1, 2), np.array([0.1, 2], "float16")),
        ("u8x4", b"abcd", np.frombuffer(b"abcd", "uint8")),
        ("u8x4", np.uint32(0x04030201), np.array([1, 2, 3, 4], "uint8")),
        ("f32x2", np.array((1, 2), "f4, f4")[()], np.array([1, 2], "float32")),
        ("c64", 0.1 - 2j, np.complex64(0.1 - 2j)),
        ("c64", np.complex128(0.1 - 2j), np.complex64(0.1 - 2j)),
        ("c64", np.int64(3), np.complex64(3)),
        ("c128", np.complex64(1 + 2j), np.complex128(1 + 2j)),
        ("c128", 2.5, np.complex128(2.5)),
    ],
)
def test_vector_and_complex_values(echo, declared, value, expected):
    assert echo([f"b8[{expected.nbytes}]"], declared)(value) == [expected.tobytes()]
    assert bytes(ricci.pack(declared, value)) == expected.tobytes()


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        ("f32x2", (1, 2, 3), "list of 2 numbers, got 3 items"),
        ("f32x2", 1.0, "list of 2 numbers, got the float"),
        ("f32x2", np.float64(1), "list of 2 numbers"),
        ("f32x2", np.int64(1), "list of 2 numbers"),
        ("c64", np.str_("ab"), "expected a complex number"),
        ("f32x2", (1, 1e39), "overflows|infinite|too large"),
        ("f32x2", (1, 2j), "expected a"),
        ("f32x2", np.ones(2, "float32"), r"\.tolist\(\)"),
        ("i32x2", (1, 2**31), "out of range"),
        ("i32x2", (1, 2.0), "expected an integer"),
        ("i32x2", (1, None), "expected an integer"),
        ("i32x2", (1, np.ones(1, "int32")), "expected an integer"),
        ("i32x2", (1, (2,)), "expected an integer"),
        ("i32x2", 1 + 2j, "list of 2 numbers"),
        ("c64", "1j", "expected a complex number"),
        ("c64", 1e39j, "overflows|infinite|too large"),
        ("f64", np.complex128(1 + 2j), "expected a"),
    ],
)
def test_wrong_vector_and_complex_values(echo, declared, value, message):
    echo(["f64" if declared == "f64" else "b8[8]"], declared).refuses(message, value)


@pytest.mark.parametrize(
    ("declared", "message"),
    [("f32x8", "no such vector"), ("f16x4", "no such vector"), ("c64x2", "no such vector"), ("float2", "Write f32x2")],
)
def test_vectors_that_cuda_lacks_are_refused(declared, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.pack(declared, ())


def test_vector_and_complex_pointers(echo):
    kernel, floats, pairs = echo(["u64", "u64"], "f32x4*, c64*"), ricci.zeros(8, "float32"), ricci.zeros(2, "complex64")
    assert kernel(floats, pairs) == [address(floats.ptr), address(pairs.ptr)]
    kernel.refuses("multiple of 16", floats[2:], pairs)
    kernel.refuses("expected float32", pairs, pairs)
    kernel.refuses("expected complex64, got a complex128", floats, ricci.zeros(2, "complex128"))


@pytest.mark.parametrize("lost", ["name", "all"])
def test_a_missing_cpp_runtime_turns_no_check_off(lost):
    script = f"""
import ctypes, numpy, ricci
class Without(ctypes.CDLL):
    def __init__(self, name, *rest, **more):
        if "stdc++" in str(name) or ({lost == "all"} and "numpy" in str(name)):
            raise OSError("no such file")
        super().__init__(name, *rest, **more)
ctypes.CDLL = Without
module = ricci.load({echo_ptx(["u64"], "_Z1kPf")!r})
for name in "k", "_Z1kPf":
    try:
        module[name][1, 1](ricci.zeros(1, "float64"))
    except ricci.RicciError as error:
        print(error)
"""
    assert run_script(script).count("expected float32" if lost == "name" else "libstdc++.so.6") == 2


def test_looking_up_every_name_demangles_each_only_a_few_times(reference, monkeypatch):
    count, real, calls = 200, demangling.spelled_out, []
    monkeypatch.setattr(demangling, "spelled_out", lambda symbol: calls.append(symbol) or real(symbol))
    module = ricci.load(HEADER + "".join(f".entry _Z1kILi{at}EEvv() {{ ret; }}\n" for at in range(count)))
    assert [module[f"k<{at}>"].name for at in range(count)] == [f"_Z1kILi{at}EEvv" for at in range(count)]
    assert not any(f"other<{at}>" in module for at in range(count))
    assert len(calls) < 6 * count
