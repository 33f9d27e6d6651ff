"""Saves a file so that a failure leaves the old one as it was."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ricci.errors import ArgumentError

# For code that a finalizer at exit can reach. The built-in is gone by then, and so is Ubuntu's `Path`, which imports.
open_file = open


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` once the block has ended and the file is on the disk."""
    target = _target(path)
    if target is None:
        with open_file(path, "wb") as stream:
            yield stream
        return
    if os.path.exists(target):
        open_file(target, "ab").close()  # Renaming would ignore that the old file is write-protected.
    temporary = os.path.join(os.path.dirname(target), f".ricci-{secrets.token_hex(8)}.tmp")
    try:
        with open_file(temporary, "xb") as stream:
            with contextlib.suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(target, temporary)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def require_writable(path: Path) -> None:
    """Refuses a hopeless path before the work whose result it is for, which may take hours."""
    target = _target(path)
    if os.path.isdir(path):
        reason = "it is a folder"
    elif os.path.exists(path) and not os.access(path, os.W_OK):
        reason = "it is write-protected"
    elif target is not None and not os.path.isdir(os.path.dirname(target)):
        reason = "its folder does not exist"
    elif target is not None and not os.access(os.path.dirname(target), os.W_OK):
        reason = "its folder is write-protected"
    else:
        return
    raise ArgumentError(f"Cannot write {path}: {reason}. Choose another path.")


def _target(path: str | os.PathLike[str]) -> str | None:
    """The file to replace, behind any symbolic links. None for a pipe, a device, or an open file that has no name."""
    target = os.path.realpath(path)
    return None if os.path.exists(path) and not os.path.isfile(target) else target
