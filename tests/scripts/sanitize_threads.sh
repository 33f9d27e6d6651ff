#!/usr/bin/env bash
# Runs the thread tests on a copy built with ThreadSanitizer. Arguments go to pytest, in place of those tests.
# It needs GCC, and PYTHON must name a free-threaded Python.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}
"$python" -c 'import sys; sys.exit(getattr(sys, "_is_gil_enabled", lambda: True)() and "Use a free-threaded Python.")'
copy=$PWD/build/sanitized-threads
mkdir -p "$copy"
git ls-files -co --exclude-standard -z | xargs -0 cp --parents --preserve=timestamps -t "$copy"
cd "$copy"

headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
gcc -O2 -shared -fPIC -I"$headers" tests/scripts/core_lock_for_tsan.c -o core_lock_for_tsan.so
CFLAGS="-fsanitize=thread -Wno-tsan -DNDEBUG" LDFLAGS="-Wl,--wrap=PyCriticalSection_BeginMutex,--wrap=PyMember_GetOne" \
    "$python" setup.py -q build_ext --inplace

export PYTHONPATH=$copy OPENBLAS_NUM_THREADS=1
# The sanitizer would see CPython's calls of malloc and memcpy, but not the atomics that order them.
export TSAN_OPTIONS="suppressions=$copy/tests/scripts/unseen_by_tsan.txt ignore_interceptors_accesses=1 die_after_fork=0"
# The sanitizer needs a fixed layout of memory.
exec setarch -R env LD_PRELOAD="$copy/core_lock_for_tsan.so $(gcc -print-file-name=libtsan.so)" \
    "$python" -m pytest -q --capture=sys "${@:-tests/core/test_threads.py}"
