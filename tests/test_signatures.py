import contextlib
import os
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import toolkit
from support.echo import echo_ptx
from support.standin import run_script

import ricci
from ricci.ptx import source
from ricci.runtime import signature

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
MIXED = ["bool", "f16", "bytes[16]", "void*", "void*", "const void*", "const void*", "i16", ".u64"]


def types(kernel):
    return [param.type for param in kernel.params]


@pytest.fixture
def cpp(any_device):
    return ricci.load(toolkit.nvcc(CPP, "-ptx", "-arch=sm_75"))


def test_params_show_what_is_known(echo):
    ptx = ["f32", "u32", "u64", "b32", "b8[24]", "u64 .ptr .global .align 1"]
    assert types(echo(ptx).kernel) == ["f32", ".u32", ".u64", ".b32", "bytes[24]", ".u64 .ptr"]
    kernel = echo(ptx, "f32 a,i32 n , const  f32 *x,\n f32, bytes[ 24 ] s, f8e4m3 const* q,").kernel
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
        (["u32"], "i33", "Did you mean"),
        (["u32"], "i32 n m", "expected a type"),
        (["u32"], "i32,,", "entry 2"),
        (["u64"], "f32** x", "expected a type"),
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
    assert [param.type for param in signature.resolve(entry, None)] == [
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
    script = "import ctypes; from ricci.runtime import mangling; mangling.demangle('_Z6needlei')\n"
    script += "print(ctypes.c_int.in_dll(ctypes.CDLL(None), 'seen').value)"
    assert run_script(script, LD_PRELOAD=tmp_path / "free.so") == "1\n"
