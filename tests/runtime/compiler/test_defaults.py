"""What a call leaves out gets the value that C++ gives it, or is refused."""

import numpy as np
import pytest
from support.compiling import require_nvcc, require_nvrtc, write
from support.frames import python_run_by

import ricci

HEADER = """#pragma once
#if 0
__global__ void branch(int n = 1);
__global__ void inactive(int n = 1);
#else
/* é */ __global__ void branch(int n = 2);
#endif
#define WIDTH 3
template <class T> __global__ void early(T n = WIDTH * \\
    FACTOR) {}
"""
STRUCTS = """#pragma once
enum class Mode { A, B };
struct Base { int id = -7; };
template <class T> struct Tile { T fill = T(WIDTH); int rows; };
struct Options : Base {
    double* out;
    __device__ int twice() const { int n = 9; return 2 * n; }
    const float* bias = nullptr;  // as in `int n = 1;`
    float eps = 0.25, pair[2]{1, 2};
    int n;
#if 0
    Mode mode = Mode::A;
#else
    Mode mode = Mode::B;
#endif
    int stride = n * 2;
    Tile<short> tiles[2];
};
struct Built { int n = 1; __host__ __device__ Built() : n(2) {} };
struct Derived : Built { int own = 3; };
struct Hiding : Base { int id; };
"""
SOURCE = """
#include "kernels.h"
#include "structs.h"
#undef WIDTH
#define WIDTH 100
constexpr int N = 4;
namespace ops { __global__ void shadowed(int n = N) {} constexpr int N = 100; }
namespace other { __global__ void stranger(int n = 5); }
namespace ops { extern "C" __global__ void plain(int n = N + 1) {} }
__global__ void stranger(int n) {}
__global__ void branch(int n) {}
__global__ void inactive(int n) {}
__global__ void line(int n = __LINE__) {}
template __global__ void early<int>(int);

__global__ void options(Options p) {
    double all[] = {(double)p.id, (double)!p.bias, p.eps, p.pair[1], (double)p.mode, (double)p.stride,
                    (double)p.tiles[0].fill, (double)p.tiles[1].fill};
    for (int i = 0; i < 8; i++) p.out[i] = all[i];
}
__global__ void derived(Derived, Hiding) {}
struct array { int size; };
struct Holder { array held; int* out; };
__global__ void holder(Holder p) { *p.out = p.held.size; }
"""
HALVES = """
#include <cuda_fp16.h>
struct Scale { half by = __float2half(1.5f); };
template <class T>
__global__ void k(Scale, T cast = (T)-2.5e-1f, T call = T(1 + 2), T third = T(1) / T(3), T mixed = (T)1 / 4) {}
"""


@pytest.fixture(scope="module", params=["nvrtc", "nvcc"])
def bundle(request, tmp_path_factory):
    require_nvcc() if request.param == "nvcc" else require_nvrtc()
    folder = tmp_path_factory.mktemp("defaults")
    write(folder / "kernels.h", HEADER)
    write(folder / "structs.h", STRUCTS)
    module = ricci.compile(write(folder / "k.cu", SOURCE), options=["-DFACTOR=2"], compiler=request.param)
    module.save(folder / "k.ricci")
    return folder / "k.ricci"


def test_a_default_means_what_it_means_where_it_is_declared(device, bundle):
    module = ricci.load(bundle)
    expected = {"early": (6,), "shadowed": (4,), "plain": (101,), "branch": (2,)}
    expected |= {"stranger": (), "inactive": (), "line": ()}
    assert {name: module[name].params[0]._default for name in expected} == expected


def test_a_field_that_is_left_out_gets_its_initializer(device, bundle):
    launch, out = ricci.load(bundle)["options"][1, 1], ricci.zeros(8, "float64")
    given = {"out": out, "n": 5, "stride": 10, "tiles": [{"rows": 1}, {"rows": 1, "fill": 8}]}
    launch(given)
    assert out.numpy().tolist() == [-7, 1, 0.25, 2, 1, 10, 3, 8]
    launch(given | {"id": 0, "pair": [0, 4], "bias": ricci.zeros(1, "float32")})
    assert out.numpy().tolist() == [0, 0, 0.25, 4, 1, 10, 3, 8]
    with pytest.raises(ricci.ArgumentError, match=r"lacks i32 n, i32 stride\."):
        launch({"out": out, "tiles": given["tiles"]})


def test_initializers_stay_on_the_direct_path(standin, bundle):
    launch, out = ricci.load(bundle)["options"][1, 1], ricci.zeros(8, "float64")
    given = {"out": out, "n": 5, "stride": 10, "tiles": [{"rows": 1}, {"rows": 1}]}
    launch(given)
    assert launch.explain(given).path == "direct"
    assert not python_run_by(lambda: launch(given))


def test_a_constructor_or_a_hidden_field_gives_no_default(device, bundle):
    launch = ricci.load(bundle)["derived"][1, 1]
    launch({"n": 0}, {"id": 0, "Base::id": 0})
    with pytest.raises(ricci.ArgumentError, match=r"lacks i32 n\."):
        launch({}, {"id": 0, "Base::id": 0})
    with pytest.raises(ricci.ArgumentError, match=r"lacks i32 id\."):
        launch({"n": 0}, {"Base::id": 0})


def test_a_struct_called_array_is_a_field_like_any_other(device, bundle):
    out = ricci.zeros(1, "int32")
    ricci.load(bundle)["holder"][1, 1]({"held": {"size": 6}, "out": out})
    np.testing.assert_array_equal(out.numpy(), [6])


def test_arithmetic_on_halves_is_not_done_on_integers(reference):
    require_nvrtc()
    scale, *others = ricci.compile(HALVES)["k<half>"].params
    assert [each._default for each in (scale._members[0].param, *others)] == [(1.5,), (-0.25,), (3,), (), ()]


@pytest.mark.parametrize(("line_end", "encoding"), [("\r\n", "utf-16"), ("\r", "utf-8")])
def test_a_header_gives_its_defaults_however_it_was_saved(reference, tmp_path, line_end, encoding):
    require_nvrtc()
    (tmp_path / "k.h").write_bytes(f"// Größe{line_end}/* é */ __global__ void k(int n = 3) {{}}".encode(encoding))
    assert ricci.compile("#include <k.h>", include=[tmp_path])["k"].params[0]._default == (3,)
