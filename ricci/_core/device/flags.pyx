"""The process's one `LaunchFlags`."""

from ricci._base import settings

cdef LaunchFlags flags
flags.waits_for_each = settings.waits_after_each_launch
flags.sanitizers = settings.sanitizes()


cdef LaunchFlags* launch_flags() noexcept:
    return &flags
