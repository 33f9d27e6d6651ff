"""`from_triton` on what the installed Triton specializes and compiles for real tensors."""

import pytest

import ricci
from ricci.interop import triton_reference

triton = pytest.importorskip("triton", minversion="3.4")
torch = pytest.importorskip("torch")

from recorders import triton_kernels as kernels  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402


@pytest.fixture(autouse=True)
def a_driver_for_triton():
    """Triton needs one to compile."""
    triton_reference.install()


def rows(where, dtype=torch.float32):
    return (torch.arange(24 * 32, device=where) % 199).to(dtype).reshape(24, 32)


@pytest.mark.parametrize("has_bias", [False, True])
def test_strided_tensors_and_specializations(where, has_bias):
    x, out = torch.arange(512.0, device=where)[::2], torch.zeros(256, device=where)
    bias = torch.ones(256, device=where) if has_bias else None
    scale = ricci.from_triton(kernels.scale.warmup(x, 2, out, 1, bias, 2.0, False, 256, BLOCK=128, grid=(2,)))
    for a in (2.0, 3.0):
        scale[2](x, 2, out, 1, bias, a, True, 256)
        assert torch.equal(out, -(a * x + has_bias))
    for args, message in (
        ((x[1:], 2, out, 1, bias, 0.0, True, 240), "multiple of 16"),
        ((x, 2, out, 1, bias, 0.0, True, 255), "multiple of 16"),
        ((x, 2, out, 2, bias, 0.0, True, 128), "value 1"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            scale[2](*args)
    assert torch.equal(out, -(3 * x + has_bias))


def test_a_lazily_negated_view_is_refused(where):
    pairs, out = torch.ones(16, dtype=torch.complex64, device=where), torch.zeros(16, device=where)
    args = (2, out, 1, None, 1.0, False, 16)
    scale = ricci.from_triton(kernels.scale.warmup(pairs.imag, *args, BLOCK=128, grid=(1,)))
    scale[1](pairs.imag, *args)
    with pytest.raises(ricci.ArgumentError, match="lazily negated"):
        scale[1](pairs.conj().imag, *args)


def test_tuples(where):
    x, out = torch.arange(768.0, device=where).reshape(6, 128), torch.zeros(6, device=where)
    row_sums = ricci.from_triton(kernels.row_sums.warmup((x, x.stride()), out, BLOCK=128, grid=(6,)))
    row_sums[(2, 3),]((x, x.stride()), out)
    assert torch.equal(out, x.sum(1))
    with pytest.raises(ricci.ArgumentError, match="multiple of 16"):
        row_sums[6]((x, (127, 1)), out)


def test_functions_and_dtypes_in_a_tuple_are_checked(where):
    out, half = torch.zeros(1, device=where), triton.language.constexpr(triton.language.float16)
    apply = ricci.from_triton(kernels.apply.warmup(out, (kernels.add_one, half), grid=(1,)))[1]
    apply(out, (kernels.add_one, half))
    for other in (kernels.add_two, half), (kernels.add_one, triton.language.constexpr(triton.language.float32)):
        with pytest.raises(ricci.ArgumentError, match="specialized for the value"):
            apply(out, other)
    assert out.item() == (torch.tensor(0.1, dtype=torch.float16) + 1).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8], ids=str)
def test_descriptors(where, dtype):
    x = rows(where, dtype)
    out, source = torch.zeros_like(x), TensorDescriptor.from_tensor(x, [8, 32])
    tiles = ricci.from_triton(kernels.read_tiles.warmup(source, out, ROWS=8, COLUMNS=32, grid=(3,)))
    for each in (source, x):
        tiles[3](each, out.zero_())
        assert torch.equal(out, x)


@pytest.mark.gpu
def test_shared_memory_above_48_kib():
    if ricci.device().compute_capability < (9, 0):
        pytest.skip("needs TMA")
    x = torch.randn(256, 128, device="cuda")
    out, source = torch.zeros_like(x), TensorDescriptor.from_tensor(x, [128, 128])
    compiled = kernels.read_tiles.warmup(source, out, ROWS=128, COLUMNS=128, grid=(2,))
    assert compiled.metadata.shared > 48 << 10
    ricci.from_triton(compiled)[2](source, out)
    assert torch.equal(out, x)


@pytest.mark.gpu
def test_scratch_survives_a_torch_graph():
    x = rows("cuda")
    out = torch.zeros_like(x)
    tiles = ricci.from_triton(kernels.read_tiles_with_scratch.warmup(x, out, 24, ROWS=8, COLUMNS=32, grid=(3,)))
    tiles[3](x, out, 24)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tiles[3](x, out, 24)
    ricci.synchronize()
    neighbours = [ricci.zeros(512, "uint8") for _ in range(64)]  # which would take its place, were it freed
    x += 1
    graph.replay()
    assert torch.equal(out, x)
    assert not any(each.numpy().any() for each in neighbours)
