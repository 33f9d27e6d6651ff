"""`mma.sp` and `wgmma.mma_async.sp`, against NumPy's product of the dense matrices."""

import ml_dtypes
import numpy as np
import pytest
from support import toolkit
from support.kernels import ptx

import ricci

DTYPES = {
    "f16": "float16",
    "bf16": ml_dtypes.bfloat16,
    "tf32": "float32",
    "e4m3": ml_dtypes.float8_e4m3fn,
    "s8": "int8",
}
BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "s8": 8, "s4": 4}
QUARTERS = [(0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]


def words(matrix, kind):
    """Each row as 32-bit words."""
    if kind == "s4":
        return np.ascontiguousarray(matrix[:, ::2] & 15 | matrix[:, 1::2] << 4).astype("uint8").view("uint32")
    return np.ascontiguousarray(matrix).astype(DTYPES[kind]).view("uint32")


def sparse_matrix(rng, rows, k, kind):
    """The dense matrix, its kept elements, and four bits for each chunk."""
    size = {32: 2, 4: 8}.get(BITS[kind], 4)
    quarters = rng.choice([(0, 1), (2, 3)] if kind == "tf32" else QUARTERS, (rows, k // size))
    is_kept = (np.arange(size) * 4 // size == quarters[..., None]).any(2).reshape(rows, k)
    dense = rng.integers(-4, 5, (rows, k)) * is_kept
    return dense, dense[is_kept].reshape(rows, -1), quarters[..., 0] | quarters[..., 1] << 2


def a_registers(kept, kind):
    """By thread. The ISA gives lane 4 g + t the word t of the rows g and g + 8, and then the word t + 4."""
    return words(kept, kind).reshape(len(kept) // 16, 2, 8, -1, 4).transpose(0, 2, 4, 3, 1).reshape(len(kept) * 2, -1)


def metadata(codes, kind, selector):
    """By thread. Lanes that are not selected hold what is not valid."""
    warps, chunks = len(codes) // 16, codes.shape[1]
    if BITS[kind] >= 16:
        by_lane = codes.reshape(warps, 2, 8, chunks // 4, 4).transpose(0, 2, 3, 1, 4)
    else:
        by_lane = codes.reshape(warps, 2, 8, chunks // 8, 8).transpose(0, 2, 3, 1, 4)
    packed = (by_lane.reshape(warps * 8, -1, 8) << 4 * np.arange(8)).sum(2)
    quads = np.zeros((warps * 8, 4), "uint32")
    quads[:, selector * packed.shape[1] :][:, : packed.shape[1]] = packed
    return quads.reshape(-1, 1)


def run(body, registers, kind, before="", extra=()):
    """Each thread starts with its row of `registers` in %r1 and on, and gives %r12 to %r15 as its part of D."""
    threads, count = registers.shape
    loads = "".join(f"ld.global.b32 %r{1 + at}, [%d1+{4 * at}];" for at in range(count))
    zeros = "".join(f"mov.b32 %r{at}, 0;" for at in range(12, 16))
    text = ptx(f"mad.wide.u32 %d1, %r0, 48, %d0; {loads}{zeros}{body} st.global.v4.b32 [%d1], {D};", before)
    text = text.replace(".version 8.0\n.target sm_90", ".version 8.5\n.target sm_90a")
    data = ricci.array(np.concatenate([np.pad(registers, [(0, 0), (0, 12 - count)]).ravel(), *extra]))
    ricci.load(text)["k"][1, threads](data)
    sums = data.numpy()[: threads * 12].reshape(-1, 8, 4, 12)[..., :4].view("int32" if kind[0] == "s" else "float32")
    return text, sums.reshape(-1, 8, 4, 2, 2).transpose(0, 3, 1, 2, 4).reshape(-1, 8)


def listed(first, count):
    return "{" + ", ".join(f"%r{first + at}" for at in range(count)) + "}"


D = listed(12, 4)


@pytest.fixture
def hopper(device):
    if device.target != "sm_90":
        pytest.skip("written for Hopper")


def mma(kind, k, selector, change=lambda codes: codes, form="sp::ordered_metadata"):
    rng = np.random.default_rng(k)
    (a, kept, codes), b = sparse_matrix(rng, 16, k, kind), rng.integers(-4, 5, (8, k))
    b_registers = words(b, kind).reshape(8, -1, 4).transpose(0, 2, 1).reshape(32, -1)
    count, sums = b_registers.shape[1], "s32" if kind[0] == "s" else "f32"
    body = f"""mma.{form}.sync.aligned.m16n8k{k}.row.col.{sums}.{kind}.{kind}.{sums}
        {D}, {listed(2, count)}, {listed(2 + count, count)}, {D}, %r1, {selector};"""
    registers = np.hstack([metadata(change(codes), kind, selector % 4), a_registers(kept, kind), b_registers])
    return *run(body, registers, kind), a @ b.T


@pytest.mark.parametrize(
    ("kind", "k", "selector"),
    [
        *(("f16", 16, 3), ("f16", 32, 0), ("bf16", 16, 1), ("bf16", 32, 1), ("tf32", 8, 2), ("tf32", 16, 1)),
        *(("s8", 32, 1), ("s8", 64, 0), ("s4", 64, 1), ("s4", 128, 0), ("e4m3", 64, 0)),
    ],
)
def test_mma(hopper, kind, k, selector):
    text, result, expected = mma(kind, k, selector)
    assert (result == expected).all()
    toolkit.ptxas(text, "sm_90a")


@pytest.mark.parametrize(("kind", "selector"), [("f16", 1), ("tf32", 0), ("e4m3", 0), ("s8", 0)])
def test_wgmma(hopper, kind, selector):
    rng, k = np.random.default_rng(0), 512 // BITS[kind]
    (a, kept, codes), b = sparse_matrix(rng, 64, k, kind), rng.integers(-4, 5, (8, k))
    core_matrices = words(b, kind).reshape(8, 4, 4).transpose(1, 0, 2).ravel()  # of 128 bytes, along K
    sums, constants = ("s32", "") if kind == "s8" else ("f32", ", 1, 1, 0" if kind == "f16" else ", 1, 1")
    body = f"""mad.wide.u32 %d2, %r0, 4, %d0; ld.global.b32 %r9, [%d2+{128 * 48}];
        mov.u32 %r10, tile; mad.lo.u32 %r11, %r0, 4, %r10; st.shared.b32 [%r11], %r9; fence.proxy.async; bar.sync 0;
        bfe.u32 %r10, %r10, 4, 14; cvt.u64.u32 %d3, %r10; or.b64 %d3, %d3, {8 << 16 | 32 << 32};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sp.sync.aligned.m64n8k{k}.{sums}.{kind}.{kind}
            {D}, {listed(2, 4)}, %d3, %r1, {selector}, 0{constants};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    registers = np.hstack([metadata(codes, kind, selector), a_registers(kept, kind)])
    text, result = run(body, registers, kind, ".shared .align 128 .b8 tile[512];\n", [core_matrices])
    assert (result == a @ b.T).all()
    toolkit.ptxas(text, "sm_90a")


def test_metadata_whose_effect_is_undefined_is_a_fault(reference):
    def swapped(codes):
        return codes >> 2 | (codes & 3) << 2

    mma("f16", 16, 0, swapped, "sp")
    for kind, change in [("f16", swapped), ("f16", np.zeros_like), ("tf32", lambda codes: codes | 8)]:
        with pytest.raises(ricci.CudaError, match="the metadata"):
            mma(kind, 16, 0, change)
    with pytest.raises(ricci.PtxError, match="selector of this shape is a constant below 2"):
        mma("f16", 32, 4)
