from collections.abc import Sequence
from typing import Any, SupportsIndex, final

from ricci._core.device.device import Device

_Numbers = Sequence[SupportsIndex] | SupportsIndex

@final
class TensorMap:
    def __new__(
        cls,
        array: Any,
        box: _Numbers,
        *,
        swizzle: int = 0,
        element_strides: _Numbers | None = None,
        interleave: int = 0,
        l2_promotion: int = 0,
        nan_fill: bool = False,
    ) -> TensorMap: ...
    @staticmethod
    def im2col(
        array: Any,
        lower_corner: _Numbers,
        upper_corner: _Numbers,
        channels: SupportsIndex,
        pixels: SupportsIndex,
        *,
        swizzle: int = 0,
        element_strides: _Numbers | None = None,
        interleave: int = 0,
        l2_promotion: int = 0,
        nan_fill: bool = False,
    ) -> TensorMap: ...
    @property
    def array(self) -> Any: ...
    @property
    def device(self) -> Device: ...
    def rebind(self, array: Any) -> TensorMap: ...
    def __bytes__(self) -> bytes: ...

def create_tensor_map(
    data_type: SupportsIndex,
    rank: SupportsIndex,
    global_address: SupportsIndex,
    global_dim: _Numbers,
    global_stride: _Numbers,
    box_dim: _Numbers,
    element_strides: _Numbers,
    interleave: SupportsIndex,
    swizzle: SupportsIndex,
    l2_promotion: SupportsIndex,
    oob_fill: SupportsIndex,
) -> TensorMap: ...
def raw_map(
    data_type: int,
    rank: int,
    global_address: int,
    global_dim: _Numbers,
    global_stride: _Numbers,
    box_dim: _Numbers,
    element_strides: _Numbers,
    interleave: int,
    swizzle: int,
    l2_promotion: int,
    oob_fill: int,
    corners: tuple[_Numbers, _Numbers] | None,
) -> TensorMap: ...
def map_from_start(
    array: Any,
    data_type: int,
    shape: _Numbers,
    strides: _Numbers,
    box: _Numbers,
    swizzle: int,
    nan_fill: bool,
    caller: str,
) -> TensorMap: ...
