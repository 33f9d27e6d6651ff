#!/usr/bin/env bash
# Runs the tests on a copy built with AddressSanitizer and UBSan. Arguments go to pytest. It needs GCC.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python}
copy=$PWD/build/sanitized
mkdir -p "$copy"
git ls-files -co --exclude-standard -z | xargs -0 cp --parents --preserve=timestamps -t "$copy"
cd "$copy"

checks="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -fno-omit-frame-pointer"
CFLAGS=$checks LDFLAGS=$checks "$python" setup.py -q build_ext --inplace

# Python is not built with the sanitizer, so its runtime must come first, and it needs C++'s to see exceptions.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
# Python frees little at exit. CUDA maps memory where the sanitizer would keep a gap.
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0:protect_shadow_gap=0:allocator_may_return_null=1
export UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc PYTHONPATH=$copy
exec "$python" -m pytest -q --capture=sys "$@"
