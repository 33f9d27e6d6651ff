"""Short ways to write a test's kernel."""

import functools

import pytest

import ricci
from support.compiling import require_nvrtc

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
REGISTERS = ".reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<16>; .reg .b64 %d<16>; .reg .f32 %f<8>;"
FIRST_LINE = 7  # of a body, when nothing is declared before it


def ptx(body, before="", directives=""):
    """A kernel `k(out)`, which starts with `out` in %d0 and the thread's index in %r0."""
    return (
        f"{HEADER}{before}.visible .entry k(.param .u64 out) {directives} {{\n{REGISTERS}\n"
        f"ld.param.u64 %d0, [out]; mov.u32 %r0, %tid.x;\n{body}\nret;\n}}\n"
    )


def from_ptx(body, before="", directives=""):
    return ricci.load(ptx(body, before, directives))["k"]


@functools.cache
def _compiled(source, options):
    with ricci.device("cpu"):
        return ricci.compile('#define KERNEL extern "C" __global__ void\n#line 1\n' + source, options=options)


def from_cuda(source, *options):
    """The kernel `k` of CUDA C++ source, built for sm_90."""
    require_nvrtc()
    if ricci.device().compute_capability < (9, 0):
        pytest.skip("built for sm_90")
    return _compiled(source, options)["k"]
