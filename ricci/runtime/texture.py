"""`Texture`: an argument for a `cudaTextureObject_t`."""

from __future__ import annotations

from typing import Any, NoReturn

from ricci._base.lazy import np
from ricci._base.values import flag
from ricci._base.wording import describe
from ricci._core.device.device import device
from ricci._core.launch.texture import TextureBase
from ricci.errors import ArgumentError
from ricci.runtime import memory

# CUarray_format
_FORMATS = {"uint8": 1, "uint16": 2, "uint32": 3, "int8": 8, "int16": 9, "int32": 10, "float16": 16, "float32": 32}
_ADDRESS_MODES = ("wrap", "clamp", "mirror", "border")
_FILTERS = ("point", "linear")
_READ_AS_INTEGER, _NORMALIZED_COORDINATES = 1, 2
_LARGEST = {1: (131072,), 2: (65536, 131072), 3: (16384,) * 3}  # on every GPU since Pascal


class Texture(TextureBase):
    """A read-only copy of an array on the current device, which a kernel reads with `tex1D`, `tex2D` or `tex3D`.

    Pass it for a `cudaTextureObject_t`. The array's last axis is x.

    Parameters
    ----------
    array : array
        Any library's, with one to three axes of float32, float16, or integers of up to 32 bits.
    filter : {"point", "linear"}
        Whether a read gives the nearest element, or interpolates. The centre of element `i` is at `i + 0.5`.
    address : {"clamp", "border", "wrap", "mirror"}
        What lies beyond the edges. The border is 0. The last two need `normalized`.
    normalized : bool
        Whether coordinates run from 0 to 1, and not to the extent.
    channels : {1, 2, 4}
        With 2 or 4, the array has one more axis of that length, and a read gives a vector such as `float4`.
    as_float : bool
        Whether integers of 8 or 16 bits are read as floats from 0 to 1, or from -1 if they are signed.

    Attributes
    ----------
    shape : tuple of int
    dtype : numpy.dtype
    device : Device

    Raises
    ------
    ArgumentError
        A texture cannot have this dtype, shape or set of options.
    """

    def __init__(
        self,
        array: Any,
        filter: str = "point",
        address: str = "clamp",
        normalized: bool = False,
        *,
        channels: int = 1,
        as_float: bool = False,
    ) -> None:
        for name, value, choices in (("filter", filter, _FILTERS), ("address", address, _ADDRESS_MODES)):
            if not isinstance(value, str) or value not in choices:
                raise ArgumentError(f"Texture: {name} is {describe(value)}. Use one of {', '.join(choices)}.")
        normalized, as_float = flag(normalized, "Texture: normalized"), flag(as_float, "Texture: as_float")
        if address in ("wrap", "mirror") and not normalized:
            raise ArgumentError(f"Texture: a GPU can {address} only normalized coordinates. Pass normalized=True.")
        values = memory.array(array).numpy()
        _check_dtype(values.dtype, filter, as_float)
        extents = _extents(values.shape, channels)
        is_integer = values.dtype.kind != "f" and not as_float
        flags = (_READ_AS_INTEGER if is_integer else 0) | (_NORMALIZED_COORDINATES if normalized else 0)
        modes = _ADDRESS_MODES.index(address), _FILTERS.index(filter)
        self._create(
            device(), values.reshape(-1).view("uint8"), extents, _FORMATS[values.dtype.name], channels, *modes, flags
        )
        self._shape, self._dtype = values.shape, values.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A Texture belongs to its process, and cannot be copied. Make a new one from its array.")

    def __repr__(self) -> str:
        return f"<ricci.Texture {self.dtype} {self.shape} on {self.device}>"


def _check_dtype(dtype: np.dtype[Any], filter: str, as_float: bool) -> None:
    if dtype.name not in _FORMATS:
        raise ArgumentError(f"Texture: the array is {dtype}. Convert it to one of {', '.join(_FORMATS)}.")
    can_scale = dtype.kind != "f" and dtype.itemsize < 4
    if as_float and not can_scale:
        raise ArgumentError(
            f"Texture: as_float is for integers of 8 or 16 bits, but the array is {dtype}. Leave it out."
        )
    if filter == "linear" and dtype.kind != "f" and not as_float:
        remedy = "Pass as_float=True" if can_scale else "Convert it to float32"
        raise ArgumentError(f"Texture: a linear filter gives floats, but the array is {dtype}. {remedy}.")


def _extents(shape: tuple[int, ...], channels: int) -> tuple[int, ...]:
    """The width, the height and the depth, with 0 for an axis that the texture lacks."""
    if type(channels) is not int or channels not in (1, 2, 4):
        raise ArgumentError(f"Texture: channels is {describe(channels)}. Use 1, 2 or 4, and pad RGB to four.")
    if channels > 1 and shape[-1:] != (channels,):
        raise ArgumentError(f"Texture: the array's shape is {shape}. Give it a last axis for the {channels} channels.")
    axes = shape[:-1] if channels > 1 else shape
    if len(axes) not in _LARGEST:
        raise ArgumentError(f"Texture: the array's shape is {shape}. Give it one to three axes, besides any channels.")
    if not all(1 <= extent <= most for extent, most in zip(axes, _LARGEST[len(axes)], strict=True)):
        raise ArgumentError(f"Texture: the extents {axes} must be from 1 to {_LARGEST[len(axes)]}. Reshape the array.")
    return (*reversed(axes), 0, 0)[:3]
