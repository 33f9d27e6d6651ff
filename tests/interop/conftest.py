import pytest


@pytest.fixture
def where(device, torch):
    """The torch device for Triton's tests."""
    if device.is_reference:
        yield "cpu"
        return
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    with torch.cuda.device(device.index):
        yield f"cuda:{device.index}"
