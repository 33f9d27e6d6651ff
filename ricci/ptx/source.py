"""Tells PTX text, bytes and paths apart, and reads each into an `Image`."""

from __future__ import annotations

import io
import os
import re

from ricci._base.encoding import decode
from ricci._base.wording import describe
from ricci.errors import ArgumentError, PtxError, SourceNotFound
from ricci.ptx import binary, compatibility, limits, parser
from ricci.ptx.image import Image

Source = str | bytes | bytearray | memoryview | os.PathLike[str]

_SIGNS_OF_CODE = re.compile(r"[\n\r\0;{]|\.(?:version|target|entry)\s")


def read(source: Source) -> tuple[Image, str]:
    """The code in `source`, and a name for it in messages."""
    if isinstance(source, str):
        limits.check_text_size(source, "This source")
    elif isinstance(source, bytes | bytearray | memoryview):
        limits.check_size(source.nbytes if isinstance(source, memoryview) else len(source), "This source")
    if isinstance(source, str) and _SIGNS_OF_CODE.search(source) and not is_file(source):
        return parser.parse(source), "<PTX>"
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
        try:
            return from_bytes(read_file(path)), path
        except PtxError as error:
            raise compatibility.with_source_name(error, path) from None
    if isinstance(source, bytes | bytearray | memoryview):
        image = from_bytes(bytes(source))
        return image, f"<{image.format}>"
    raise ArgumentError(f"Expected PTX text, the bytes of PTX, a cubin or a fatbin, or a path; got {describe(source)}.")


def from_bytes(data: bytes) -> Image:
    if data.startswith(binary.ELF_MAGIC):
        return binary.read_cubin(data)
    if data.startswith(binary.FATBIN_MAGIC):
        return binary.read_fatbin(data)
    return parser.parse(decode(data))


def is_file(candidate: str) -> bool:
    return len(candidate) < 4096 and os.path.isfile(candidate)


def _directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "a directory that has been deleted"


def read_file(path: str) -> bytes:
    try:
        with io.FileIO(path) as file:  # the built-in `open` is gone in a finalizer at exit
            limits.check_size(os.fstat(file.fileno()).st_size, path)
            data = io.BytesIO()
            while piece := file.read(1 << 24):  # a pipe or a device has no size, and may have no end
                limits.check_size(data.tell() + len(piece), path)
                data.write(piece)
            return data.getvalue()
    except ArgumentError:
        raise
    except FileNotFoundError:
        raise SourceNotFound(
            f"There is no file {path!r} (looking from {_directory()}). Pass an existing path, or the code itself."
        ) from None
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot read {path[:200]!r}: {error}. Pass a readable file.") from None
