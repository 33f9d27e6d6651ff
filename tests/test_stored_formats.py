"""What users stored with an earlier release opens whole. tests/recorders/stored.py wrote the files."""

import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from support.compiling import require_nvrtc
from support.standin import run_python

import ricci

RELEASES = sorted(each.parent for each in (Path(__file__).parent / "data/stored").glob("*/program.ri"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def folder(request):
    return request.param


@pytest.fixture
def load(folder, device):
    if device.compute_capability != (9, 0):
        pytest.skip("built for sm_90")
    return lambda name: pickle.loads((folder / f"{name}.pickle").read_bytes())


def ramp(count=4):
    return ricci.array(np.arange(count, dtype="float32"))


def test_modules_and_kernels(load):
    x, y, declared = ramp(), ramp(), load("kernel")
    for kernel in (load("module")["saxpy"], load("undeclared_kernel"), declared):
        kernel[1, 4](2.0, x, y, 4)
    assert y.numpy().tolist() == [0, 7, 14, 21]
    assert [str(each) for each in declared.params] == ["f32 a", "const f32* x", "f32* y", "i32 n"]


def test_a_compiled_module_shares_its_variables_with_its_kernels_and_still_instantiates(load):
    require_nvrtc()
    (module, add, twice), x = load("compiled"), ramp()
    add[1, 2]()
    module["add<100>"][1, 1]()
    add[1, 1]()
    twice[1, 4](x, x)
    assert (module.symbol("total", "int32").numpy().tolist(), x.numpy().tolist()) == ([108], [0, 2, 4, 6])


def test_a_triton_kernel(load):
    out = ricci.zeros(256, "float32")
    load("triton_kernel")[2](ramp(256), 1, out, 1, None, 3.0, False, 256)
    assert out.numpy().tolist() == list(range(0, 768, 3))


def test_a_cutile_kernel(load):
    (module, kernel), x = load("cutile_kernel"), ramp()
    kernel[1](x, 0.5)
    assert struct.unpack("<Q2if?", module.symbol("received", "uint8").numpy().tobytes()) == (x.ptr, 4, 1, 0.5, True)


def test_devices_records_timings_and_errors(load):
    device, (record,), kernels, errors = load("results")
    assert device is ricci.device("cpu")
    assert (record.name, record.step, record.values.tolist()) == ("loss", 7, [3] * 4)
    assert {each.name: each.count for each in kernels}["saxpy"] == 1
    assert [str(each) for each in errors] == list("abdfg")
    assert (errors[0].code, errors[1].log, errors[2].log) == (700, "c", "e")


def test_a_program_reads_the_arrays_that_it_saved(folder):
    result = run_python("-m", "ricci", "run", "program.ri", "total", "made.npz:0", "made.npz:1", cwd=folder)
    assert float(result.stdout.split()[-1]) == 41, result.stderr


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ("f32 a, f32 const* x, const f32 const *y, i32 const e4m3", ["const f32* x", "const f32* y", "i32 e4m3"]),
        ("f32, e4m3* x, const float8_e5m2* y, i32", ["f8e4m3* x", "const f8e5m2* y", "i32"]),
        ("f32,f8e4m3fn const* x,fp8e5m2* y,i32", ["const f8e4m3* x", "f8e5m2* y", "i32"]),
    ],
)
def test_a_kernel_whose_signature_has_an_earlier_spelling(load, stored, meant):
    make, (code, entry, _) = load("kernel").__reduce__()
    assert [str(each) for each in make(code, entry, stored).params[1:]] == meant
