#!/usr/bin/env bash
# Builds, tests and benchmarks in the current Python, which must already have every dependency.
# TESTS and BENCHES narrow it, as in: TESTS="corpus on_gpu" BENCHES=launch bench/on_gpu.sh
set -u
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
status=0

run_tests() {
    report=$(python -m pytest -q --tb=short -p no:cacheprovider "tests/test_$1.py" 2>&1)
    local result=$?
    [ $result = 0 ] && report=$(tail -n 1 <<<"$report")
    echo "$1: $report"
    return $((result != 0))
}
export -f run_tests

python -m pip install -q --no-build-isolation --no-deps -e . || exit
names=${TESTS-$(basename -s .py tests/test_*.py | cut -c 6-)}
# One file watches how kernels overlap, so it gets the GPU to itself.
printf '%s\n' $names | grep -vx on_gpu | xargs -r -P "$(nproc)" -I NAME bash -c 'run_tests NAME' || status=1
if grep -qw on_gpu <<<"$names"; then run_tests on_gpu || status=1; fi
time python -m ricci doctor || status=1
for name in ${BENCHES-launch tensormap templates ring reference}; do python "bench/$name.py" || status=1; done
exit $status
