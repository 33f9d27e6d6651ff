"""The one table of element types. NumPy is imported only when a NumPy dtype is asked for."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ricci._base.lazy import ml_dtypes, np
from ricci._base.wording import describe
from ricci.errors import ArgumentError

__all__: list[str] = []


class Element(NamedTuple):
    """An element type under each of its spellings."""

    name: str  # NumPy's, ml_dtypes' and PyTorch's
    short: str  # in signatures
    dlpack_kind: int
    size: int
    typestr: str | None  # in array interfaces, without the byte order

    @property
    def code(self) -> int:
        """The four bytes of a `DLDataType`, which is how the compiled core compares types."""
        bits, lanes = 8 * self.size, 1
        return self.dlpack_kind | (bits << 8) | (lanes << 16)

    @property
    def is_integer(self) -> bool:
        return self.dlpack_kind in (0, 1)

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest value of an integer type, or of bool."""
        if self.name == "bool":
            return 0, 1
        count = 2 ** (8 * self.size)
        return (0, count - 1) if self.name.startswith("u") else (-count // 2, count // 2 - 1)

    @property
    def is_complex(self) -> bool:
        return self.dlpack_kind == 5


ELEMENTS = (
    Element("bool", "bool", 6, 1, "b1"),
    *(Element(f"int{8 * size}", f"i{8 * size}", 0, size, f"i{size}") for size in (1, 2, 4, 8)),
    *(Element(f"uint{8 * size}", f"u{8 * size}", 1, size, f"u{size}") for size in (1, 2, 4, 8)),
    *(Element(f"float{8 * size}", f"f{8 * size}", 2, size, f"f{size}") for size in (2, 4, 8)),
    Element("bfloat16", "bf16", 4, 2, None),
    Element("float8_e4m3fn", "f8e4m3", 10, 1, None),
    Element("float8_e5m2", "f8e5m2", 12, 1, None),
    Element("float8_e8m0fnu", "f8e8m0", 14, 1, None),
    Element("complex64", "c64", 5, 8, "c8"),
    Element("complex128", "c128", 5, 16, "c16"),
)
BY_NAME = {element.name: element for element in ELEMENTS}
IN_SIGNATURES = {element.short: element for element in ELEMENTS}
BY_SHORT = {element.short: element for element in ELEMENTS if not element.is_complex}  # those that PTX has
BY_CODE = {element.code: element for element in ELEMENTS}
BY_TYPESTR = {element.typestr: element for element in ELEMENTS if element.typestr}

OPAQUE = 0xFFFFFFFF  # the code of records, and of any other type outside the table

_AMBIGUOUS = {"i8": ("int8", "int64"), "u8": ("uint8", "uint64"), "f16": ("float16", "float128")}


def name_of(code: int) -> str:
    return BY_CODE[code].name if code in BY_CODE else "non-numeric or packed"


# Cached because `dtype.name` imports a module, which a finalizer at exit cannot do.
@functools.lru_cache(typed=True)
def element_of(dtype: np.dtype[Any]) -> Element | None:
    return BY_NAME.get(dtype.name)


def code_of(dtype: np.dtype[Any]) -> int:
    element = element_of(dtype)
    return element.code if element else OPAQUE


def to_numpy(dtype: object) -> np.dtype[Any]:
    """The NumPy dtype for a NumPy or torch dtype or its name, if an `Array` can hold it."""
    spelling: Any = str(dtype) if type(dtype).__module__ == "torch" else dtype
    if isinstance(spelling, str):
        if spelling in _AMBIGUOUS:
            bits, nbytes = _AMBIGUOUS[spelling]
            raise ArgumentError(
                f"dtype {spelling!r} is ambiguous: it is {bits} in a signature but {nbytes} to NumPy. "
                f"Write the full name, such as {bits!r}."
            )
        spelling = spelling.removeprefix("torch.")
        element = BY_NAME.get(spelling) or IN_SIGNATURES.get(spelling)
        if element:
            spelling = element.name
            if element.typestr is None:
                spelling = getattr(ml_dtypes, element.name)
    try:
        result: np.dtype[Any] | None = None if spelling is None else np.dtype(spelling)
    except (TypeError, ValueError, SyntaxError):
        result = None
    if result is None:
        raise ArgumentError(f"{describe(dtype)} is not a dtype. Pass a NumPy or torch dtype, or its name.")
    is_record = result.names is not None and result.itemsize > 0 and not result.hasobject
    if not result.isnative or not (is_record or element_of(result)):
        raise ArgumentError(
            f"An Array cannot hold dtype {result}. "
            f"Use one of {', '.join(BY_NAME)} or a record of them, in native byte order."
        )
    return result
