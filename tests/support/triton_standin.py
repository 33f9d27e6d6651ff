"""Triton and tensors on the stand-in driver's GPUs, where launches are logged and nothing runs."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget

import ricci
from support.foreign import ExchangeArray

DLPACK_TYPES = {torch.float32: (2, 32, 1, 0), torch.float16: (2, 16, 1, 0), torch.int64: (0, 64, 1, 0)}


class GpuTensor(ExchangeArray):
    """As much of a tensor as Triton looks at. It starts `offset` elements into its memory."""

    def __init__(self, shape, dtype=torch.float32, offset=0):
        like = torch.empty(shape, device="meta")
        super().__init__(ricci.empty(like.numel() + offset, "int64"), shape, like.stride())
        self.dtype, self.tensor.dtype = dtype, DLPACK_TYPES[dtype]
        self.tensor.data += offset * dtype.itemsize

    def data_ptr(self):
        return self.tensor.data


class Driver:
    """Triton's driver for those GPUs. `launches` has the grid and the arguments of each launch of Triton's own."""

    def __init__(self):
        self.launches, self.device = [], 0
        self.utils = SimpleNamespace(
            load_binary=lambda *code: (None, None, 32, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
        )

    def launcher_cls(self, source, metadata):
        return lambda *args: self.launches.append((args[:3], args[9:]))

    def get_current_device(self):
        return self.device

    def set_current_device(self, device):
        self.device = device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_benchmarker(self):
        def time_once(call, quantiles):
            call()
            return [1.0] * 3

        return time_once
