"""Sectors and bank conflicts, against patterns whose counts NVIDIA's manuals give."""

import pickle

import numpy as np
import pytest
from support.compiling import require_nvrtc
from support.kernels import FIRST_LINE, from_ptx

import ricci

pytestmark = pytest.mark.usefixtures("reference")
LANES = np.arange(32)


def count(instruction, offsets, threads=32):
    """Each lane runs the instruction, with its offset added to a global address in %d2 and a shared one in %r2."""
    kernel = from_ptx(
        ".shared .align 128 .b8 s[8192]; mad.wide.u32 %d1, %r0, 4, %d0; ld.global.u32 %r1, [%d1]; mov.u32 %r2, s;"
        f"add.u32 %r2, %r2, %r1; mad.wide.u32 %d2, %r1, 1, %d0;\n{instruction};"
    )
    memory = ricci.zeros(4096, "int32")
    memory[:32].copy_from(np.asarray(offsets, "int32"))
    with ricci.profile(counters=True) as profile:
        kernel[1, threads](memory)
    return profile.counters("k").lines[FIRST_LINE + 1]


@pytest.mark.parametrize(
    ("instruction", "offsets", "sectors", "ideal"),
    [
        ("ld.global.u32 %r3, [%d2]", 4 * LANES, 4, 4),
        ("ld.global.u32 %r3, [%d2+4]", 4 * LANES, 5, 4),
        ("ld.u32 %r3, [%d2]", 4 * LANES[::-1], 4, 4),
        ("ld.global.u32 %r3, [%d2]", 0 * LANES, 1, 1),
        ("st.global.u32 [%d2], 0", 8 * LANES, 8, 4),
        ("st.global.u8 [%d2], 0", 128 * LANES, 32, 1),
        ("ld.global.v2.u64 {%d3, %d4}, [%d2]", 16 * LANES, 16, 16),
        ("red.global.add.u32 [%d2], 1", 4 * LANES, 4, 4),
        ("cp.async.cg.shared.global [%r2], [%d2], 16", 32 * LANES, 32, 16),
    ],
)
def test_sectors(instruction, offsets, sectors, ideal):
    found = count(instruction, offsets)
    assert (found.global_requests, found.global_sectors, found.ideal_sectors) == (1, sectors, ideal)


LOAD, WIDE = "ld.shared.u32 %r3, [%r2]", "ld.shared.v2.u64 {%d3, %d4}, [%r2]"
MATRICES = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r4, %r5, %r6, %r7}, [%r2]"


@pytest.mark.parametrize(
    ("instruction", "offsets", "wavefronts", "conflicts"),
    [
        (LOAD, 4 * LANES, 1, 0),
        (LOAD, 0 * LANES, 1, 0),
        (LOAD, 8 * LANES, 2, 1),
        (LOAD, 128 * LANES, 32, 31),
        (LOAD, 132 * LANES, 1, 0),
        ("st.shared.u8 [%r2], 0", LANES, 1, 0),
        ("ld.shared.u64 %d3, [%r2]", 8 * LANES, 2, 0),
        ("ld.shared.u64 %d3, [%r2]", 8 * (LANES // 2), 1, 0),
        ("st.shared.u64 [%r2], 0", 8 * (LANES // 2), 2, 0),
        (WIDE, 16 * LANES, 4, 0),
        (WIDE, 32 * LANES, 8, 4),
        (WIDE, 0 * LANES, 2, 0),
        (MATRICES, 128 * LANES, 32, 28),
        (MATRICES, 128 * LANES + 16 * (LANES % 8), 4, 0),
    ],
)
def test_bank_conflicts(instruction, offsets, wavefronts, conflicts):
    found = count(instruction, offsets)
    assert (found.shared_wavefronts, found.bank_conflicts, found.global_requests) == (wavefronts, conflicts, 0)


def test_lanes_and_units():
    found = count("fma.rn.f32 %f1, %f1, %f1, %f1; ex2.approx.f32 %f1, %f1; mul24.lo.u32 %r3, %r1, %r1", LANES, 20)
    assert (found.instructions, found.active_lanes) == (3, 20)
    assert found.arithmetic == {"integer": 1, "fp16": 0, "fp32": 1, "fp64": 0, "special": 1, "tensor": 0}


TRANSPOSE = """template <int PAD> __global__ void transpose(const float* x, float* y) {
    __shared__ float tile[32][32 + PAD];
    tile[threadIdx.y][threadIdx.x] = x[threadIdx.y * 32 + threadIdx.x];
    __syncthreads();
    y[threadIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];  // <b>
}"""


def test_the_report_puts_the_worst_line_first(tmp_path):
    require_nvrtc()
    (tmp_path / "t.cu").write_text(TRANSPOSE)
    module, x, y = ricci.compile(tmp_path / "t.cu"), ricci.zeros(1024, "float32"), ricci.zeros(1024, "float32")
    with ricci.profile(counters=True) as profile, ricci.sanitize():
        for pad in (0, 1, 1):
            module[f"transpose<{pad}>"][1, (32, 32)](x, y)
    plain, padded = profile.counters("<0>"), pickle.loads(pickle.dumps(profile.counters("<1>")))
    assert (plain.bank_conflicts, plain.global_bytes, next(iter(plain.lines))) == (32 * 31, 8192, 5)
    assert (padded.bank_conflicts, padded.global_sectors, profile.counters().global_requests) == (0, 512, 192)
    assert str(plain).splitlines()[5].split()[:8] == [
        "t.cu:5",
        "32",
        "128",
        "128",
        "1,024",
        "992",
        "32.0",
        "y[threadIdx.y",
    ]
    assert "&lt;b&gt;" in plain._repr_html_() and str(plain) in profile.table()


def test_the_languages_lines_are_its_own():
    f = ricci.lang.loads("fn f(x: f32[1024]) -> f32[1024] {\n exp(x)\n}", backend="ptx").f
    x = ricci.zeros(1024, "float32")
    with ricci.profile(counters=True) as profile:
        f(x)
    assert {line: each.global_sectors for line, each in profile.counters().lines.items()} == {2: 256}


def test_what_was_not_counted_is_refused():
    with ricci.profile() as timed:
        from_ptx("")[1, 1](ricci.zeros(1, "int32"))
    with ricci.profile(counters=True) as empty:
        pass
    for profile, words in ((timed, "counters=True"), (empty, "No kernel")):
        with pytest.raises(ricci.ArgumentError, match=words):
            profile.counters("k")


def test_a_numpy_array_counts_as_if_it_were_allocated_on_a_gpu():
    kernel = from_ptx("mad.wide.u32 %d1, %r0, 4, %d0; st.global.u32 [%d1], 1;")
    arrays = [np.zeros(300 + 4 * index, "uint32") for index in range(20)]
    if (skewed := next((each for each in arrays if each.ctypes.data % 32), None)) is None:
        pytest.skip("this allocator aligns every array, as AddressSanitizer's does")
    for array, sectors in ((skewed, 4), (skewed[4:], 5)):
        with ricci.profile(counters=True) as profile:
            kernel[1, 32](array)
        assert profile.counters().global_sectors == sectors
