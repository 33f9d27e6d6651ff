"""A disk cache that many processes can share. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
from pathlib import Path

from ricci._base import settings
from ricci._base.lazy import imported

MAX_BYTES = 512 << 20

_FORMAT = "compile-v1"
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_COUNTER_UNIT_BYTES = 1024
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.tmp)?")


def directory() -> Path | None:
    """None for a user without a home directory, as in some containers, and in a finalizer at exit."""
    if sys.is_finalizing():  # a lock's holder may have stopped, and `Path` may not work
        return None
    if chosen := settings.cache_dir():
        return Path(os.path.expanduser(chosen), _FORMAT)
    try:
        return Path(imported("platformdirs").user_cache_dir("ricci", appauthor=False), _FORMAT)
    except RuntimeError:
        return None


def key_of(*parts: object) -> str:
    """The key for strings and numbers, in any nest of lists and tuples."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    if (folder := directory()) is None:
        return None
    path = folder / key
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    payload = stored[_CHECKSUM_BYTES:]
    if stored[:_CHECKSUM_BYTES] != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # the least recently used entries are removed first
    return payload


def write(key: str, payload: bytes) -> None:
    if (folder := directory()) is None:
        return
    temporary = folder / f"{key}.{os.urandom(8).hex()}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_checksum(key, payload) + payload)
        os.replace(temporary, folder / key)
        _count(folder, _CHECKSUM_BYTES + len(payload))
    except OSError:
        pass
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _count(folder: Path, nbytes: int) -> None:
    """Adds an entry's size to the counter. The folder is listed only when the counter is new or over the limit.

    The counter is a file whose length is the cache's size in KiB, so that processes can add to it without a lock.
    """
    (folder / "locks").mkdir(exist_ok=True)
    with (folder / "locks" / "tally").open("ab", buffering=0) as counter:
        is_new = counter.tell() == 0
        counter.write(bytes(-(-max(nbytes, _BLOCK_BYTES) // _COUNTER_UNIT_BYTES)))
        if is_new or counter.tell() * _COUNTER_UNIT_BYTES > MAX_BYTES:
            counter.truncate(-(-_trim(folder) // _COUNTER_UNIT_BYTES))


def _trim(folder: Path) -> int:
    """Leaves a tenth of the limit free, so that the next listing is far off. Returns the bytes that remain."""
    entries = []
    for name in filter(_ENTRY_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    total = sum(size for _, size, _ in entries)
    for _, size, name in sorted(entries):
        if total <= MAX_BYTES * 0.9:
            break
        (folder / name).unlink(missing_ok=True)
        total -= size
    return total
