import codecs
import contextlib
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import corpus, toolkit
from support.echo import echo_ptx
from support.standin import run_script

import ricci
from ricci.ptx import isa, source

STORE = """\
// Größe, naïve — 日本語
.version 7.0
.target sm_70
.address_size 64
.file 1 "/home/zoë/a//b.cu"
/* .entry commented(.param .u32 x) { } */
.visible .entry store(
    .param .u64 out, // où (écrire)
    .param .u32 value
)
{
    .reg .u64 %out; .reg .u32 %value;
    ld.param.u64 %out, [out]; ld.param.u32 %value, [value];
    st.u32 [%out], %value;
    ret;
}
"""
SAVED = {
    "text": STORE,
    "text with a mark and a NUL": f"\ufeff{STORE}\0",
    "non-breaking spaces": STORE.replace("    ", "\u00a0"),
    "utf-8": STORE.encode(),
    "CRLF": STORE.replace("\n", "\r\n").encode(),
    "CR": STORE.replace("\n", "\r").encode(),
    "no final newline": STORE.rstrip().encode(),
    "utf-8 mark": STORE.encode("utf-8-sig"),
    "utf-16": STORE.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + STORE.encode("utf-16-be"),
    "utf-16 unmarked": STORE.encode("utf-16-le"),
    "utf-16 big-endian, unmarked": STORE.encode("utf-16-be"),
    "utf-32": STORE.encode("utf-32"),
    "utf-16 with a NUL": STORE.encode("utf-16") + b"\0",
    "latin-1": STORE.encode("latin-1", "replace"),
    "trailing NULs": STORE.encode() + b"\0\0\0",
    "bytearray": bytearray(STORE.encode()),
}
SOURCE = """
struct Big { char bytes[30000]; };
__device__ int counter[4];
extern "C" __global__ void store(int* out, int value) { *out = value + counter[1]; }
extern "C" __global__ void __launch_bounds__(128) big(Big big, char* out, short at) { *out = big.bytes[at]; }
"""


def stores(kernel):
    out = ricci.zeros(1, "int32")
    kernel[1, 1](out, np.int32(42))
    return out.numpy()[0] == 42


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_ptx_loads_as_people_save_it(any_device, tmp_path, saved):
    path = tmp_path / "store; ü.ptx"
    path.write_bytes(saved.encode() if isinstance(saved, str) else saved)
    for given_as in (saved, path, str(path)):
        module = ricci.load(given_as)
        assert module.kernels == ["store"]
        assert [param.size for param in module["store"].params] == [8, 4]
    assert toolkit.ptxas(source.read(saved)[0].data.decode())


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_saved_ptx_runs(device, saved):
    assert stores(ricci.load(saved)["store"])


@pytest.mark.parametrize("flag", ["-G", "-lineinfo"])
def test_debug_sections_load(any_device, flag):
    assert sorted(ricci.load(toolkit.nvcc(SOURCE, "-ptx", "-arch=sm_75", flag)).kernels) == ["big", "store"]


def test_a_jit_error_shows_the_log_and_the_line(any_device):
    with pytest.raises(ricci.PtxError) as caught:
        ricci.load(STORE.replace("st.u32", "bogus.u32").replace("\n", "\r\n"))
    assert "bogus" in caught.value.log
    assert caught.value.log.strip() in str(caught.value)
    assert "14 | bogus.u32 [%out], %value;" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).code == caught.value.code == 218


def test_ptx_too_new_names_both_sides(any_device):
    newest = isa.dotted(any_device.ptx_versions()[-1])
    with pytest.raises(ricci.PtxError, match=f"ISA 19.3, but .* up to {newest}.*Update"):
        ricci.load(STORE.replace("7.0", "19.3"))


def test_an_old_driver_names_the_release_to_update_to():
    script = f"import ricci\ntry: ricci.load({STORE.replace('7.0', '8.7')!r})\nexcept ricci.PtxError as e: print(e)"
    assert "(CUDA 12.2) accepts up to 8.2. Update to a driver for CUDA 12.8 (release 570" in run_script(
        script, STANDIN_VERSION=12020
    )


def test_ptx_too_old_for_its_target_says_so(any_device):
    with pytest.raises(ricci.PtxError, match="sm_90 needs 7.8|is for sm_90"):
        ricci.load(STORE.replace("sm_70", "sm_90"))


def test_the_wrong_architecture_names_both_sides(any_device):
    with pytest.raises(ricci.PtxError, match=f"for sm_121a, but .* is {any_device.target}.*-arch={any_device.target}"):
        ricci.load(STORE.replace("7.0", "8.8").replace("sm_70", "sm_121a"))


@pytest.mark.parametrize(
    ("target", "capability", "machine_code", "runs"),
    [("sm_80", (9, 0), False, True), ("sm_90", (8, 9), False, False), ("sm_90a", (10, 0), False, False),
     ("sm_100f", (10, 3), False, True), ("sm_100f", (12, 0), False, False), ("sm_80", (8, 6), True, True),
     ("sm_80", (9, 0), True, False)],
)  # fmt: skip
def test_which_targets_run_where(target, capability, machine_code, runs):
    assert isa.runs_on(target, capability, machine_code=machine_code) is runs


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (b"", "not PTX"),
        ("__global__ void f() {}", "CUDA C\\+\\+"),
        (".version 7.0\n.entry f() {}", "no .target"),
        (STORE.replace(".u32 value", "value"), "line 9.*malformed parameter"),
        (STORE[: STORE.index(".param .u32 value")], "line 7.*cut short"),
        (STORE.replace("ret;", "ret；"), r"line 15.*uff1b"),  # noqa: RUF001
        (STORE.replace("ret;", "\0ret;"), "line 15"),
    ],
    ids=range(7),
)
def test_what_is_not_ptx_is_refused(bad, message):
    with pytest.raises(ricci.PtxError, match=message):
        ricci.load(bad)


def test_bad_sources_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file 'missing.ptx'") as caught:
        ricci.load("missing.ptx")
    assert isinstance(caught.value, ricci.RicciError)
    for bad in (tmp_path, 5, None, "x" * 5000):
        with pytest.raises(ricci.ArgumentError):
            ricci.load(bad)


def test_a_missing_kernel_suggests_the_nearest(any_device):
    module = ricci.load(STORE)
    with pytest.raises(KeyError, match="Did you mean 'store'"):
        module["stor"]
    assert "store" in module
    assert "stor" not in module


BINARIES = {
    "cubin": ("-cubin",),
    "debug cubin": ("-cubin", "-G"),
    "fatbin": ("-fatbin",),
    "plain fatbin": ("-fatbin", "--no-compress"),
    "LZ4": ("-fatbin", "-Xfatbin=-compress-all", "--compress-mode=speed"),
    "Zstandard": ("-fatbin", "-Xfatbin=-compress-all"),
}


@pytest.mark.parametrize("options", [BINARIES[name] for name in BINARIES if name != "debug cubin"], ids=" ".join)
def test_binaries_are_read_without_a_driver(options):
    image, _ = source.read(toolkit.nvcc(SOURCE, "-arch=sm_90", *options))
    sizes = {name: [each.size for each in entry.parameters] for name, entry in image.entries.items()}
    assert sizes == {"store": [8, 4], "big": [30000, 8, 2]}
    assert (image.entries["big"].max_threads, image.cubin_targets) == (128, ("sm_90",))


def test_a_cubin_gives_its_required_block():
    image, _ = source.read(toolkit.ptxas((corpus.DIRECTORY / "t_softmax.ptx").read_text(), "sm_90a"))
    assert [entry.required_block for entry in image.entries.values()] == [(128, 1, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize("options", BINARIES.values(), ids=" ".join)
def test_binaries_run(options):
    module = ricci.load(toolkit.nvcc(SOURCE, f"-arch={ricci.device().target}", *options))
    assert sorted(module.kernels) == ["big", "store"]
    assert stores(module["store"])
    assert stores(module.kernel("store", "i32* out, i32 value"))


@pytest.mark.parametrize("form", ["fatbin", "LZ4", "Zstandard"])
def test_compressed_fatbins_run_without_a_gpu(form):
    with ricci.device("cpu"):
        assert stores(ricci.load(toolkit.nvcc(SOURCE, "-arch=sm_90", *BINARIES[form]))["store"])


@pytest.mark.parametrize("form", ["LZ4", "Zstandard"])
@pytest.mark.parametrize("size", [0, 100, 1 << 29, 1 << 62])
def test_a_compressed_member_of_another_size_is_refused(form, size):
    data = bytearray(toolkit.nvcc(SOURCE, "-arch=sm_90", *BINARIES[form]))
    data[72:80] = size.to_bytes(8, "little")
    with pytest.raises(ricci.PtxError, match="damaged.*compressed"):
        source.read(data)


def test_a_cubin_for_another_gpu_names_both_sides(standin):
    with pytest.raises(ricci.PtxError, match="cubin is for sm_80, but .* is sm_90"):
        ricci.load(toolkit.ptxas(echo_ptx([]), "sm_80"))


@pytest.mark.parametrize("form", ["cubin", "fatbin"])
def test_truncated_binaries_never_reach_the_driver(form):
    whole = toolkit.nvcc(SOURCE, "-arch=sm_90", *BINARIES[form])
    for length in [*range(4, 200), *range(200, len(whole), 211), len(whole) - 1]:
        with pytest.raises(ricci.PtxError, match="cut short"):
            source.read(whole[:length])


def test_damaged_files_are_read_or_refused():
    originals = [
        toolkit.ptxas(echo_ptx(["u32"])),
        toolkit.nvcc(SOURCE, "-arch=sm_90", "-fatbin"),
        toolkit.nvcc(SOURCE, "-arch=sm_90", *BINARIES["LZ4"]),
        STORE.encode(),
    ]

    @given(
        st.sampled_from(originals),
        st.lists(st.tuples(st.integers(-1500, 1500), st.integers(0, 255)), max_size=8),
    )
    def check(original, changes):
        data = bytearray(original)
        for offset, byte in changes:
            data[offset % len(data)] = byte
        with contextlib.suppress(ricci.PtxError):
            assert source.read(data)[0].data

    check()


def test_host_code_is_refused():
    with pytest.raises(ricci.PtxError, match="host code"):
        ricci.load("/bin/sh")


def test_loading_creates_no_context():
    script = (
        f"import ctypes, os, ricci; ricci.load({STORE!r})['store'][1, 1]; ricci.device().ptx_versions()\n"
        "print(ctypes.c_int.in_dll(ctypes.CDLL(os.environ['RICCI_LIBCUDA']), 'standin_contexts').value)"
    )
    assert run_script(script) == "0\n"


@pytest.mark.gpu
def test_loading_creates_no_context_on_a_gpu():
    script = (
        f"import ctypes, ricci; ricci.load({STORE!r})['store'][1, 1]; ricci.device().ptx_versions()\n"
        "flags, active = ctypes.c_int(), ctypes.c_int(7)\n"
        "ctypes.CDLL('libcuda.so.1').cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))\n"
        "print(active.value)"
    )
    assert run_script(script, library=None) == "0\n"


def test_symbols_are_arrays(device):
    module = ricci.load(toolkit.nvcc(SOURCE, "-ptx", "-arch=sm_75"))
    module.symbol("counter", "int32").copy_from([0, 100, 0, 0])
    out = ricci.zeros(1, "int32")
    module["store"][1, 1](out, 1)
    assert out.numpy()[0] == 101


def test_constants_are_arrays(device):
    if device.compute_capability < (9, 0):
        pytest.skip("compiled for Hopper")
    taps = ricci.load(corpus.DIRECTORY / "nvcc.ptx").symbol("taps", "float32")
    assert taps.numpy().tolist() == [0.0625, 0.25, 0.375, 0.25, 0.0625]


def test_bad_symbols_are_refused(any_device):
    module = ricci.load(echo_ptx(["b8[19]"]))
    with pytest.raises(ricci.ArgumentError, match="no .global or .const variable called 'absent'"):
        module.symbol("absent", "int8")
    with pytest.raises(ricci.ArgumentError, match="20 bytes, which is no whole number of float64"):
        module.symbol("received", "float64")


def test_a_closed_module_refuses_everything(any_device):
    with ricci.load(echo_ptx([])) as module:
        launcher = module["echo"][1, 1]
        launcher()
    module.close()
    for use in (launcher, lambda: module["echo"], lambda: module.symbol("received", "int8")):
        with pytest.raises(ricci.ArgumentError, match="is closed"):
            use()
    assert "closed" in repr(module)


def test_kernels_pickle(echo):
    original = echo(["u32"], "i32 n")
    original.module, original.kernel = pickle.loads(pickle.dumps((original.module, original.kernel)))
    assert original(5) == [b"\5\0\0\0"]
    original.refuses(r"\(i32 n\)", 2**31)


@pytest.mark.parametrize("kind", ["Array", "Device", "Kernel", "Launcher", "Module"])
def test_classes_say_how_to_get_one(kind):
    with pytest.raises(ricci.ArgumentError, match="cannot be made directly"):
        getattr(ricci, kind)(None)


@pytest.mark.parametrize(("code", "remedy"), [(221, "libnvidia-ptxjitcompiler"), (223, "CUDA_DISABLE_PTX_JIT")])
def test_a_driver_that_cannot_compile_ptx_says_why(standin, code, remedy):
    standin.fail("cuLibraryGetKernel", code)
    with pytest.raises(ricci.CudaError, match=remedy):
        ricci.load(STORE)
