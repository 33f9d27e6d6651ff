"""The process's one `LaunchFlags`."""

import os

cdef LaunchFlags flags
flags.waits_for_each = os.environ.get("RICCI_SYNC", "0") not in ("", "0")


cdef LaunchFlags* launch_flags() noexcept:
    return &flags
