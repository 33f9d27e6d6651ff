import numpy as np
import pytest
from support import toolkit

import ricci

TEMPLATES = [getattr(ricci.templates, name) for name in ricci.templates.__all__ if name.islower()]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120"])
def test_ptxas_assembles_every_template(template, target):
    assert toolkit.ptxas(template().ptx, target).startswith(b"\x7fELF")


@pytest.mark.parametrize("n", [0, 1, 3, 4, 1023, 1025, 70001])
@pytest.mark.parametrize("offsets", [(0, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 3)], ids=str)
def test_vector_add_handles_any_length_and_alignment(device, n, offsets):
    hosts = np.random.default_rng(n).standard_normal((3, n + 8), dtype="float32")
    arrays = [ricci.array(row) for row in hosts]
    ricci.templates.vector_add().over(n)(*(array[at:] for array, at in zip(arrays, offsets, strict=True)), n)
    a, b, out = (row[at : at + n] for row, at in zip(hosts, offsets, strict=True))
    out[:] = a + b
    np.testing.assert_array_equal(arrays[2].numpy(), hosts[2])
