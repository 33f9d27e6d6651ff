"""How to test a kernel in CI, on a machine with no GPU. Run it with `pytest examples/test_without_gpu.py`."""

import numpy as np
import pytest
from hopper_gemm import SHARED_BYTES, SOURCE, gemm

import ricci


@pytest.fixture(autouse=True)
def on_the_cpu():
    """Without this, the same tests use a GPU wherever there is one."""
    with ricci.device("cpu"):
        yield


def build(source):
    return ricci.compile(source, arch="sm_90a")["hopper_gemm"]


def operands(m, n, k):
    """Small whole numbers, so that the product is exact. NumPy arrays are the reference device's own memory."""
    a, b = (np.random.default_rng(rows).integers(-2, 3, (rows, k)).astype("float16") for rows in (m, n))
    return a, b, np.full((m, n), np.nan, "float16")


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (256, 128, 64), (257, 136, 328)])
def test_the_product_matches_numpy(m, n, k):
    a, b, c = operands(m, n, k)
    gemm(build(SOURCE), a, b, c)
    np.testing.assert_array_equal(c, a.astype("float32") @ b.astype("float32").T)


def test_a_missing_wait_is_caught():
    """On a GPU, this mistake often goes unnoticed."""
    careless = SOURCE.read_text().replace("wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 1")
    with pytest.raises(ricci.CudaError, match="result of a wgmma that is still under way"):
        gemm(build(careless), *operands(128, 128, 64))


def test_too_little_shared_memory_is_caught():
    maps = [ricci.TensorMap(each, box=(1, 8)) for each in operands(8, 8, 8)]
    with pytest.raises(ricci.CudaError, match="out-of-bounds write.*shared"):
        build(SOURCE).configure(2, 384, shared=SHARED_BYTES // 2, cluster=2)(*maps, 8)
