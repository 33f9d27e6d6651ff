#!/usr/bin/env bash
# Runs the tests that use a GPU under compute-sanitizer's memory checker, a file to a process.
# TESTS narrows it, as in: TESTS=tests/reference/test_corpus.py tests/scripts/sanitize_gpu.sh
set -u
cd "$(dirname "$0")/../.."
export PYTHON=${PYTHON:-python}
export RICCI_TEST_LIGHT=1

# Left out: profilers, which cannot attach beside the sanitizer; tests that need kernels to overlap, which it prevents;
# tests that work in child processes; and one that would take an hour.
export CHOSEN="not (profil or measuring or pdl_lets or stay_independent"
CHOSEN+=" or test_training or test_commands or standin or exit_with or a_million)"

check() {
    # Tests provoke driver errors on purpose, and fault in child processes, so neither counts.
    # A host backtrace keeps Python's frames alive, and with them arrays and graphs that tests expect to be freed.
    report=$(compute-sanitizer --error-exitcode 9 --report-api-errors no --target-processes application-only \
        --show-backtrace device \
        "$PYTHON" -m pytest -q --tb=short -p no:cacheprovider -m gpu -k "$CHOSEN" "$1" 2>&1)
    local result=$?
    [ $result = 0 ] && report=$(tail -n 2 <<<"$report" | tr '\n' ' ')
    echo "$1: $report"
    return $((result != 0))
}
export -f check

using_gpu() {
    "$PYTHON" -m pytest -q --collect-only -p no:cacheprovider -m gpu -k "$CHOSEN" |
        sed -n 's|^\(tests/.*\.py\)::.*|\1|p' | uniq
}
names=${TESTS-$(using_gpu)}
[ -n "$names" ] || { echo "No test uses a GPU here."; exit 1; }
printf '%s\n' $names | xargs -P "$(nproc)" -I NAME bash -c 'check NAME'
