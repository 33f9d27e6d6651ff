"""`Array` and the functions that make one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ricci import dtypes
from ricci._base.lazy import np
from ricci._base.values import as_integer, flag
from ricci._base.wording import describe
from ricci._core.device.device import device
from ricci._core.device.disposal import may_be_capturing
from ricci._core.device.recorder import find_recorder
from ricci._core.memory import creation, export, transfer
from ricci._core.memory.allocation import allocate, allocate_pinned
from ricci._core.memory.array import ArrayBase
from ricci.errors import ArgumentError, ExportError, OutOfRange
from ricci.runtime import host, printing, python_data
from ricci.runtime.python_data import MAX_DIMS

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_BYTES = 2**53
_DLPACK_CPU = (1, 0)


class Array(ArrayBase):
    """A C-contiguous array in device or pinned memory.

    It remembers the streams that last used it, and work on another stream waits for those.

    Attributes
    ----------
    shape : tuple of int
    dtype : numpy.dtype
    size, ndim, nbytes : int
    device : Device
    ptr : int
    """

    __slots__ = ()

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def data_ptr(self) -> int:
        """The same as `ptr`. Triton takes any object that has this for an array."""
        return self.ptr

    def numpy(self) -> NDArray[Any]:
        """Waits for the work queued on this array, and copies it to the host.

        Returns
        -------
        numpy.ndarray
        """
        if self._is_pinned:
            return self._host_view(writes=False).copy()
        values = host.fetch(self._found("numpy"), self.dtype)
        self._verify()
        return values

    def item(self) -> Any:
        """Waits for the array's one element, and gives it as a Python number. `float`, `int` and formats do so too.

        Returns
        -------
        bool, int, float or complex

        Raises
        ------
        ArgumentError
            The array has more elements than one, or none.
        """
        if self.size != 1:
            raise ArgumentError(f"An Array of the shape {self.shape} is not one number. Read it with .numpy().")
        return self.numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, specification: str) -> str:
        is_number = specification or not (self.shape or self._closed)
        return format(self.item(), specification) if is_number else str(self)

    def copy_from(self, source: Any) -> Array:
        """Copies values into this array.

        Parameters
        ----------
        source : array or nested lists
            On any device, with this array's shape and dtype. A host source may be reused at once.

        Returns
        -------
        Array
            This array.

        Raises
        ------
        ArgumentError
            The shape or the dtype differs.
        """
        found = transfer.find_array(source, "copy_from")
        if found is None:
            return self.copy_from(python_data.from_python(source, self.dtype, "copy_from"))
        dtype = host.dtype_of(found, "copy_from")
        if found.shape != self.shape or dtype != self.dtype:
            raise ArgumentError(
                f"copy_from: this array is {self.dtype} {self.shape}, but the source is {dtype} {found.shape}. "
                "Convert or reshape the source first."
            )
        target = self._found("copy_from")
        if recorder := find_recorder():
            recorder.copy(target, found)
        elif self._can_copy_directly(found):
            transfer.copy_on_device(target, found)
        elif self._is_pinned:
            self._host_view()[...] = _on_host(found, dtype)
        else:
            elements = _on_host(found, dtype)
            transfer.upload(target, host.address_of(elements))
        return self

    def fill(self, value: Any) -> Array:
        """Sets every element.

        Parameters
        ----------
        value : number
            It is checked like a kernel argument of this dtype.

        Returns
        -------
        Array
            This array.

        Raises
        ------
        ArgumentError
            The dtype cannot hold the value.
        """
        element = python_data.element_bytes(value, self.dtype, "fill")
        if self._is_pinned and not find_recorder():
            self._host_view()[...] = np.frombuffer(element, self.dtype)[0]
        else:
            transfer.fill(self._found("fill"), element)
        return self

    def reshape(self, *shape: Any) -> Array:
        """Views the array with another shape.

        Parameters
        ----------
        *shape : int or tuple of int
            One extent may be -1, which stands for what remains.

        Returns
        -------
        Array

        Raises
        ------
        ArgumentError
            The number of elements would change.
        """
        wanted = _extents(shape[0] if len(shape) == 1 else shape, lowest=-1)
        size, known = self.size, math.prod(extent for extent in wanted if extent != -1)
        extents = wanted
        if wanted.count(-1) == 1 and known:
            extents = tuple(size // known if extent == -1 else extent for extent in wanted)
        if -1 in extents or math.prod(extents) != size:
            raise ArgumentError(f"Cannot reshape {self.shape} to {wanted}. Keep the {size:,} elements.")
        return self._window(0, extents)

    def view(self, dtype: Any) -> Array:
        """Views the same bytes as another dtype. If its size differs, so does the length of the last axis.

        Parameters
        ----------
        dtype : dtype or str
            A NumPy or PyTorch dtype, or its name.

        Returns
        -------
        Array

        Raises
        ------
        ArgumentError
            The last axis is not a whole number of such elements, or the address is not aligned for one.
        """
        element, shape = dtypes.to_numpy(dtype), self.shape
        if element.itemsize != self.dtype.itemsize:
            length, rest = divmod(math.prod(shape[-1:]) * self.dtype.itemsize, element.itemsize)
            if rest or not shape:
                raise ArgumentError(
                    f"Cannot view {self.dtype} {shape} as {element}. Reshape it so that the last axis is a multiple of "
                    f"{element.itemsize} bytes."
                )
            shape = (*shape[:-1], length)
        if self.ptr % element.alignment:
            raise ArgumentError(f"This view does not start at a multiple of {element.alignment} bytes. Copy it first.")
        return self._window(0, shape, element)

    def __getitem__(self, index: int | slice) -> Array:
        """A view of one row, or of a run of rows."""
        length = len(self)
        row = self.nbytes // length if length else 0
        try:
            rows = range(length)[index]
        except IndexError:
            raise OutOfRange(f"The index is outside the first axis, which has length {length}.") from None
        except (TypeError, ValueError):
            rows = None
        if isinstance(rows, int):
            return self._window(rows * row, self.shape[1:])
        if rows is None or (rows.step != 1 and len(rows) > 1):
            raise ArgumentError(
                "An Array takes one integer or one slice with step 1, on its first axis. "
                "For other views, use torch.from_dlpack(array)."
            )
        return self._window(rows.start * row if rows else 0, (len(rows), *self.shape[1:]))

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("A 0-d Array has no first axis. Use reshape(1).")
        return self.shape[0]

    def __bool__(self) -> bool:
        raise ArgumentError("An Array has no truth value. Test `is not None`, or read it with .numpy().")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if not self._on_host:
            raise ArgumentError(f"This Array is on {self.device}, where NumPy cannot view it. Use .numpy().")
        view = self._host_view()
        if copy is False and dtype is not None and dtype != self.dtype:
            raise ArgumentError(f"This Array is {self.dtype}, so viewing it as {dtype} needs a copy. Allow one.")
        return view.astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device._driver.uses_host_memory:
            raise AttributeError("An Array on the reference device is host memory.")
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "strides": None,
            "data": (self.ptr if self.nbytes else 0, False),
            "stream": export.for_current_stream(self),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return export.device_of(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dtypes.code_of(self.dtype) == dtypes.OPAQUE:
            raise ExportError(f"DLPack has no record types such as {self.dtype}. Use .numpy().")
        if stream is not None and (not isinstance(stream, int) or not -1 <= stream < 2**64):
            raise ExportError(f"DLPack's stream is None, -1 or a handle; got {describe(stream)}.")
        major, _ = (0, 0) if max_version is None else _pair(max_version, "max_version")
        copy = copy if copy is None else flag(copy, "DLPack's copy")
        home = self.__dlpack_device__()
        wanted = home if dl_device is None else _pair(dl_device, "dl_device")
        if wanted != home:
            if wanted != _DLPACK_CPU or copy is False:
                raise ExportError(f"This Array is on DLPack device {home}, not {wanted}. Copy it there first.")
            return self.numpy().__dlpack__()
        exported = self.__copy__() if copy else self
        if self._on_host:
            exported._wait_on_host(writes=True)
        elif stream != -1:
            export.for_stream(exported, stream or 0)
        return export.capsule(exported, major >= 1, bool(copy))

    def _found(self, label: str) -> transfer.Found:
        found = transfer.find_array(self, label)
        assert found is not None
        return found

    def _wait_on_host(self, writes: bool) -> None:
        if self._is_pinned or find_recorder():  # the reference device's other memory has no work pending
            transfer.ready_on_host(self._found("pinned memory"), writes)

    def _host_view(self, writes: bool = True) -> NDArray[Any]:
        self._wait_on_host(writes)
        address, owner = export.host_memory(self)
        return host.view_bytes(address, self.nbytes, owner).view(self.dtype).reshape(self.shape)

    def _can_copy_directly(self, source: transfer.Found) -> bool:
        if source.device is None or not source.contiguous or abs(source.address - self.ptr) < self.nbytes:
            return False
        if self._is_pinned != source.is_pinned:
            return source.device._driver is self.device._driver
        return source.device is self.device and not self._is_pinned

    def __enter__(self) -> Array:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __copy__(self) -> Array:
        with self.device:
            return (pinned if self._is_pinned else empty)(self.shape, self.dtype).copy_from(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Array:
        return self.__copy__()

    def __reduce__(self) -> Any:
        raise ArgumentError("An Array cannot be pickled. Send array.numpy().")

    def __repr__(self) -> str:
        where = "closed" if self._closed else "pinned" if self._is_pinned else f"on {self.device}"
        return f"<ricci.Array {self.dtype} {self.shape} {where}>"

    def __str__(self) -> str:
        """The values, which waits for them. `repr` never does, so debuggers and tracebacks are safe to use it."""
        return repr(self) if self._closed or may_be_capturing(self.device) else printing.values(self)


def array(data: Any) -> Array:
    """Copies values to the current device.

    Parameters
    ----------
    data : array, number or nested lists
        An array may be any library's, on any device, with any strides.

    Returns
    -------
    Array

    Raises
    ------
    ArgumentError
        The data does not form an array of numbers or records.
    """
    found = transfer.find_array(data, "array")
    if found is None:
        return array(python_data.from_python(data, None, "array"))
    dtype = host.dtype_of(found, "array")
    if found.device is not None or not found.contiguous or found.code not in dtypes.BY_CODE or not found.span[1]:
        return empty(found.shape, dtype).copy_from(data)
    # Dense host memory has nothing left to check.
    transfer.ready_on_host(found, False)
    result = Array(allocate(device(), found.span[1]), 0, found.shape, dtype, found.code)
    transfer.upload(result._found("array"), found.address)
    return result


def zeros(shape: Any, dtype: Any) -> Array:
    """Allocates an array of zeros on the current device.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : dtype or str
        A NumPy or PyTorch dtype, or its name.

    Returns
    -------
    Array

    Raises
    ------
    ArgumentError
        The shape or the dtype is not valid.
    CudaError
        There is not enough memory.
    """
    result = empty(shape, dtype)
    transfer.fill(result._found("zeros"), bytes(4 if result.nbytes % 4 == 0 else 1))
    return result


def pinned(shape: Any, dtype: Any, write_combined: bool = False) -> Array:
    """Allocates zeros in host memory that kernels can use in place, and that `numpy.asarray` views.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : dtype or str
        A NumPy or PyTorch dtype, or its name.
    write_combined : bool
        Such memory is faster for a GPU to read, and very slow for the CPU to read.

    Returns
    -------
    Array

    Raises
    ------
    ArgumentError
        The shape or the dtype is not valid.
    CudaError
        There is not enough memory.
    """
    extents, element, nbytes = _plan(shape, dtype)
    allocation = allocate_pinned(device(), nbytes, flag(write_combined, "write_combined"))
    return Array(allocation, 0, extents, element, dtypes.code_of(element))


def _pair(value: object, what: str) -> tuple[int, ...]:
    # Some libraries give a device's type as a member of a plain Enum.
    given = [as_integer(getattr(each, "value", each)) for each in value] if isinstance(value, tuple | list) else []
    numbers = tuple(each for each in given if each is not None and 0 <= each < 2**32)
    if len(given) != 2 or len(numbers) != 2:
        raise ExportError(f"DLPack's {what} is None or two small integers; got {describe(value)}.")
    return numbers


def _on_host(found: transfer.Found, dtype: np.dtype[Any]) -> NDArray[Any]:
    return found.array._host_view(writes=False) if found.is_pinned else host.fetch(found, dtype)


def _extent(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"A shape is an integer or a tuple of integers; this has {describe(value)}.") from None


def _extents(shape: Any, lowest: int = 0) -> tuple[int, ...]:
    extents = tuple(map(_extent, shape if isinstance(shape, tuple | list) else (shape,)))
    if len(extents) > MAX_DIMS or math.prod(max(extent, 1) for extent in extents) >= _MAX_BYTES:
        raise ArgumentError(f"A shape has at most {MAX_DIMS} axes and fewer than 2**53 elements. Use a smaller one.")
    if min(extents, default=0) < lowest:
        raise ArgumentError(f"The shape {extents} has a negative extent. Use 0 or more.")
    return extents


def _plan(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    extents, element = _extents(shape), dtypes.to_numpy(dtype)
    nbytes = math.prod(extents) * element.itemsize
    if nbytes >= _MAX_BYTES:
        raise ArgumentError(f"{element} {extents} needs {nbytes:,} bytes, which no device has. Use a smaller shape.")
    return extents, element, nbytes


creation.set_array_type(Array, _plan)
empty: Callable[[Any, Any], Array] = creation.empty
