"""Saves a file so that a failure leaves the old one as it was."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ricci.errors import ArgumentError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Gives a file that takes the place of `path` once the block has ended and the file is on the disk."""
    # `Path.open`, because the built-in is gone when the last finalizers run.
    target = _target(path)
    if target is None:
        with Path(path).open("wb") as stream:
            yield stream
        return
    if target.exists():
        target.open("ab").close()  # Renaming would ignore that the old file is write-protected.
    temporary = target.with_name(f".ricci-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as stream:
            with contextlib.suppress(OSError):  # There is no old file, or the file system has no modes.
                shutil.copymode(target, temporary)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def require_writable(path: Path) -> None:
    """Refuses a hopeless path before the work whose result it is for, which may take hours."""
    target = _target(path)
    if os.path.isdir(path):
        reason = "it is a folder"
    elif os.path.exists(path) and not os.access(path, os.W_OK):
        reason = "it is write-protected"
    elif target is not None and not os.path.isdir(target.parent):
        reason = "its folder does not exist"
    elif target is not None and not os.access(target.parent, os.W_OK):
        reason = "its folder is write-protected"
    else:
        return
    raise ArgumentError(f"Cannot write {path}: {reason}. Choose another path.")


def _target(path: str | os.PathLike[str]) -> Path | None:
    """The file to replace, behind any symbolic links. None for a pipe, a device, or an open file that has no name."""
    target = os.path.realpath(path)
    return None if os.path.exists(path) and not os.path.isfile(target) else Path(target)
