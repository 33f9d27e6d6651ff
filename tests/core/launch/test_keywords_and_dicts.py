"""Arguments by name, defaults, and dicts for structs, on every route that a launch can take."""

import collections
import gc
import pickle
import struct
import weakref

import numpy as np
import pytest
from support.compiling import require_nvrtc
from support.frames import python_run_by
from support.standin import ROOT

import ricci

SOURCE = """
#include <cuda.h>
#include <cuda_fp16.h>
__global__ void axpy(const float* x, float* y, int count = 4, float a = 2, const float* bias = nullptr) {
    if (threadIdx.x < count) y[threadIdx.x] += a * x[threadIdx.x] + (bias ? *bias : 0);
}
struct Axpy { const float* x; float* y; float a; int count; };
__global__ void by_struct(Axpy p) { if (threadIdx.x < p.count) p.y[threadIdx.x] += p.a * p.x[threadIdx.x]; }

enum class Mode : short { A, B };
struct Tag {};
struct Base { char c; int hidden; };
struct View { const int* data; long at; };
struct Nested : Base {
    Tag tag; double hidden; View views[2]; short grid[2][3]; float3 v; __half h; Mode mode; bool flag; float** rows;
    static constexpr int SHARED = 1;
};
__global__ void nested(double* out, Nested p, Tag) {
    double all[] = {(double)p.c, (double)p.Base::hidden, p.hidden, (double)p.views[0].data[p.views[0].at],
                    (double)p.views[1].data[p.views[1].at], (double)p.grid[0][2], (double)p.grid[1][0], p.v.z,
                    (float)p.h, (double)p.mode, (double)p.flag, p.rows ? p.rows[1][0] : -1};
    for (int i = 0; i < 12; i++) out[i] = all[i];
}
struct Packed { unsigned low : 3; int middle : 9; unsigned long wide : 40; union { int i; float f; }; };
__global__ void packed(long* out, Packed p) { out[0] = p.low, out[1] = p.middle, out[2] = p.wide, out[3] = p.i; }
struct Mapped { int n; CUtensorMap map; };
__global__ void mapped(const __grid_constant__ Mapped p) {}
struct Many { float* each[200]; };
__global__ void many(Many p) { *p.each[threadIdx.x] += 1; }
"""


@pytest.fixture
def module():
    require_nvrtc()
    with ricci.compile(SOURCE) as compiled:
        yield compiled


def through_a_batch(launcher, *args, **keywords):
    with ricci.Batch() as batch:
        batch.add(launcher, *args, **keywords)


def through_a_capture(launcher, *args, **keywords):
    with ricci.capture() as graph:
        launcher(*args, **keywords)
    graph.launch()


@pytest.fixture(
    params=[
        lambda launcher, *args, **keywords: launcher(*args, **keywords),
        lambda launcher, *args, **keywords: launcher.__call__(*args, **keywords),
        lambda launcher, *args, **keywords: launcher.repeat(1, *args, **keywords),
        through_a_batch,
        through_a_capture,
    ],
    ids=["call", "__call__", "repeat", "batch", "capture"],
)
def launch(request):
    return request.param


def ramp():
    return ricci.array(np.arange(4, dtype="float32"))


def nested_fields(rows=None):
    views = [{"data": ricci.array(np.arange(10, 20, dtype="int32")), "at": at} for at in (3, 7)]
    return {
        "c": 65, "Base::hidden": -2, "hidden": 0.25, "views": views, "grid": [[1, 2, 3], (4, 5, 6)], "v": (0, 0, 1.5),
        "h": 0.5, "mode": 1, "flag": True, "rows": rows,
    }  # fmt: skip


def test_arguments_go_by_name_or_take_their_defaults(device, module, launch):
    launcher, x, y = module["axpy"][1, 4], ramp(), ricci.zeros(4, "float32")
    launch(launcher, x, y)
    launch(launcher, x, y, count=2, bias=ricci.array(np.float32([100])))
    launch(launcher, a=10, y=y, **{"".join(["cou", "nt"]): 3}, x=x)
    assert y.numpy().tolist() == [100, 114, 24, 6]


def test_a_signatures_names_are_keywords(device):
    saxpy, y = ricci.load(ROOT / "examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n"), ramp()
    pickle.loads(pickle.dumps(saxpy))[1, 4](2.0, n=4, y=y, x=ramp())
    assert y.numpy().tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [
        (2, {"cuont": 1}, "no one parameter called 'cuont'. Did you mean 'count'"),
        (2, {"stream": None}, r"configure\(\)"),
        (2, {"": 1}, "called ''"),
        (2, {"x": None}, "'x' both by position and by name"),
        (1, {"count": 1}, r"argument 2 \(f32\* y\) is missing"),
        (1, {}, r"argument 2 \(f32\* y\) is missing"),
        (6, {"a": 1}, "both by position"),
        (2, {"count": 0.5}, r"argument 3 \(i32 count\): expected an integer"),
    ],
)
def test_wrong_keywords_launch_nothing(standin, module, launch, count, keywords, message):
    launcher, x = module["axpy"][1, 4], ramp()
    launcher(x, x)
    with pytest.raises(ricci.ArgumentError, match=message):
        launch(launcher, *[x] * count, **keywords)
    assert len(standin.log("launch")) == 1


def test_a_dict_is_a_struct(device, module, launch):
    launcher, y = module["by_struct"][1, 4], ricci.zeros(4, "float32")
    launch(launcher, {"x": ramp(), "y": y, "a": 2.0, "count": 4})
    launch(launcher, {"count": np.int64(2), "a": 10, "y": y, "x": ramp()})
    launch(launcher, p=collections.OrderedDict(x=ramp(), y=y, a=100.0, count=3))
    assert y.numpy().tolist() == [0, 112, 204, 6]


def test_structs_nest_and_inherit(device, module, launch):
    out, rows = ricci.zeros(12, "float64"), [ramp(), ricci.array(np.float32([9]))]
    for given, last in (None, -1), (None, -1), (rows, 9):
        launch(module["nested"][1, 1], out.fill(0), nested_fields(given), {})
        assert out.numpy().tolist() == [65, -2, 0.25, 13, 17, 3, 4, 1.5, 0.5, 1, 1, last]


def test_bit_fields_and_unions(device, module):
    launcher, out = module["packed"][1, 1], ricci.zeros(4, "int64")
    fields = {"low": 5, "middle": -200, "wide": 2**39 + 1}
    launcher(out, fields | {"f": 1.0})
    assert out.numpy().tolist() == [5, -200, 2**39 + 1, np.float32(1).view("int32")]
    for more, message in (
        ({}, "lacks i32 i, f32 f"),
        ({"i": 1, "f": 1}, "shares its memory"),
        ({"i": 0, "low": 8}, "0 to 7"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            launcher(out, fields | more)
    with pytest.raises(ricci.ArgumentError, match="-256 to 255"):
        launcher(out, fields | {"i": 0, "middle": 256})


def test_a_struct_holds_more_arrays_than_a_kernel_has_parameters(device, module):
    cells = ricci.zeros(200, "float32")
    for _ in range(2):
        module["many"][1, 200]({"each": [cells[at : at + 1] for at in range(200)]})
    assert (cells.numpy() == 2).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.pop("mode"), "lacks .* mode"),
        (lambda p: p.update(moed=p.pop("mode")), "'moed' names no field. Did you mean 'mode'"),
        (lambda p: p.update({3: p.pop("mode")}), "the int 3 names no field"),
        (lambda p: p.update(flag=2), "field bool flag: the int 2 is out of range"),
        (lambda p: p.update(h=1e9), "would become infinite"),
        (lambda p: p.update(c=ramp()), "expected an integer"),
        (lambda p: p.update(c={}), "expected an integer"),
        (lambda p: p.update(grid=[[1, 2, 3]]), "expected a list of 2, got 1 item"),
        (lambda p: p.update(grid=np.zeros((2, 3), "int16")), "expected a list of 2.*tolist"),
        (lambda p: p.update(views=[[], []]), r"Pass a dict of const i32\* data, i64 at"),
        (lambda p: p["views"][1].update(data=ramp()), r"field const i32\* data: expected int32, got a float32"),
        (lambda p: p["views"][1]["data"].close(), "closed"),
        (lambda p: p["views"].__setitem__(0, p), "'c' names no field"),
    ],
)
def test_each_field_is_checked(standin, module, launch, change, message):
    launcher, out, fields = module["nested"][1, 1], ricci.zeros(12, "float64"), nested_fields()
    for _ in range(2):
        launcher(out, fields, {})
    change(fields)
    with pytest.raises(ricci.ArgumentError, match=message):
        launch(launcher, out, fields, {})
    assert len(standin.log("launch")) == 2
    fields.clear()


def test_an_array_in_a_dict_has_its_bounds_and_its_constness(reference, module):
    x, y = np.ones(4, "float32"), np.ones(4, "float32")
    x.flags.writeable = False
    with pytest.raises(ricci.CudaError, match=r"past the end of .*field const f32\* x"):
        module["by_struct"][1, 4]({"x": x[:3], "y": y, "a": 1, "count": 4})
    with pytest.raises(ricci.ArgumentError, match=r"field f32\* y: .* read-only"):
        module["by_struct"][1, 4]({"x": y, "y": x, "a": 1, "count": 4})


def test_loaded_code_says_why_it_takes_no_dict(reference, module):
    with pytest.raises(ricci.ArgumentError, match="known only from source"):
        ricci.load(module.ptx)["by_struct"][1, 1]({})


def test_a_batch_keeps_what_the_dict_held_when_it_was_added(device, module):
    launcher, y, other = module["by_struct"][1, 4], ricci.zeros(4, "float32"), ricci.zeros(4, "float32")
    batch, fields = ricci.Batch(), {"x": ramp(), "y": y, "a": 1.0, "count": 4}
    for _ in range(2):
        batch.add(launcher, fields)
    held = weakref.ref(fields["x"])
    fields.clear()
    gc.collect()
    assert held() is not None
    with batch.graph() as graph:
        graph.launch()
        graph.replace(y, other)
        graph.launch()
    assert y.numpy().tolist() == other.numpy().tolist() == [0, 2, 4, 6]


def test_both_paths_send_the_same_bytes_and_run_no_python(standin, module):
    x, y, out, fields = ramp(), ramp(), ricci.zeros(12, "float64"), nested_fields()
    tiles = ricci.TensorMap(ricci.zeros((8, 8), "float32"), box=(8, 8))
    simple = {"a": 0.5, "x": x, "y": y, "count": 3}
    for name, args, keywords in (
        ("axpy", [x], {"a": 3.0, "y": y}),
        ("by_struct", [simple], {}),
        ("nested", [out, fields, {}], {}),
        ("mapped", [{"n": 1, "map": tiles}], {}),
    ):
        launcher = module[name][1, 1]
        standin.expect([each.size for each in launcher.kernel.params])
        assert python_run_by(lambda: launcher(*args, **keywords)) == []  # noqa: B023
        explained = launcher.explain(*args, **keywords)
        assert explained.path == "direct"
        general, _, fast = standin.log("launch")
        assert general == fast
    assert module["by_struct"][1, 1].explain(simple).parameters[0][1] == struct.pack("<QQfi", x.ptr, y.ptr, 0.5, 3)


def test_a_texture_may_be_a_field_but_no_lane(device):
    require_nvrtc()
    kernel = ricci.compile("""struct Lookup { cudaTextureObject_t table; float* out; };
        __global__ void k(Lookup lookup, ulonglong2 pair) { *lookup.out = tex1D<float>(lookup.table, 1.5f); }""")["k"]
    table, out = ricci.Texture(np.float32([0, 8])), ricci.zeros(1, "float32")
    kernel[1, 1]({"table": table, "out": out}, (0, 0))
    assert out.numpy()[0] == 8
    with pytest.raises(ricci.ArgumentError, match="expected an integer"):
        kernel[1, 1]({"table": table, "out": out}, (table, table))
