"""Shows which of Ricci's Python functions a call runs."""

import sys
from pathlib import Path

import ricci

PACKAGE = str(Path(ricci.__file__).parent)


def python_run_by(call):
    """On the third call, since the first ones load code and learn types."""
    seen = []

    def watch(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            seen.append(frame.f_code.co_name)

    call()
    call()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return seen
