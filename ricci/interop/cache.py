"""A disk cache that many processes can share. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

MOST_BYTES = 512 << 20
PATIENCE_SECONDS = 120.0

_FORMAT = "compile-v1"
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.tmp)?")


def directory() -> Path:
    if chosen := os.environ.get("RICCI_CACHE_DIR"):
        return Path(os.path.expanduser(chosen), _FORMAT)
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "ricci", _FORMAT)


def key_of(*facts: object) -> str:
    """The key for strings and numbers, in any nest of lists and tuples."""
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """The entry, or None if it is missing or damaged."""
    path = directory() / key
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
    folder = directory()
    draft = folder / f"{key}.{os.urandom(8).hex()}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, payload) + payload)
        os.replace(draft, folder / key)
        _trim(folder)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


@contextlib.contextmanager
def turn(key: str) -> Iterator[None]:
    """Waits for whoever else is making this entry. This only saves work, so it gives up rather than fail."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                folder = directory() / "locks"
                folder.mkdir(parents=True, exist_ok=True)
                # Keys share 256 files, because removing a lock file would race with its next user.
                lock = held.enter_context(open(folder / key[:2], "ab"))
                deadline = time.monotonic() + PATIENCE_SECONDS
                while time.monotonic() < deadline:
                    try:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        time.sleep(0.02)
                    else:
                        # Closing would not release it if a child was forked meanwhile.
                        held.callback(fcntl.flock, lock, fcntl.LOCK_UN)
                        break
        yield


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _trim(folder: Path) -> None:
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).stat()
            entries.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), name))
    excess = sum(size for _, size, _ in entries) - MOST_BYTES
    for _, size, name in sorted(entries):
        if excess <= 0:
            break
        (folder / name).unlink(missing_ok=True)
        excess -= size
