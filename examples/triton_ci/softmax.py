"""An ordinary Triton kernel, which knows nothing of Ricci. With no GPU: `ricci exec examples/triton_ci/softmax.py`."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 8)], key=["columns"])
@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["columns"])})
@triton.jit
def softmax_rows(x, out, row_stride, columns, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + at, at < columns, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(out + row * columns + at, powers / tl.sum(powers), at < columns)


def softmax(x):
    assert x.is_cuda and x.stride(1) == 1
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    softmax_rows[len(x),](x, out, x.stride(0), x.shape[1])
    return out


if __name__ == "__main__":
    x = torch.randn(16, 200, device="cuda")
    torch.testing.assert_close(softmax(x), x.softmax(1))
    print(f"softmax matches PyTorch on {torch.cuda.get_device_name()}")
