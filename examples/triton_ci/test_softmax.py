"""Tests written for a GPU. A CI job without one runs them with `pytest --ricci examples/triton_ci`."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")
if not torch.cuda.is_available():
    pytest.skip("needs a GPU, or pytest --ricci", allow_module_level=True)

from softmax import softmax  # noqa: E402


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_matches_pytorch(dtype):
    x = torch.randn(16, 200, dtype=dtype, device="cuda")
    torch.testing.assert_close(softmax(x), x.softmax(1))


def test_rows_may_have_gaps():
    x = torch.randn(16, 256).cuda()[:, :200]
    torch.testing.assert_close(softmax(x).cpu(), x.cpu().softmax(1))
