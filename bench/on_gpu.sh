#!/usr/bin/env bash
# Builds, tests and benchmarks in the current Python, which must already have every dependency.
# TESTS and BENCHES narrow it, as in: TESTS=tests/reference/test_corpus.py BENCHES=launch bench/on_gpu.sh
set -u
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
status=0

run_tests() {
    report=$(python -m pytest -q --tb=short -p no:cacheprovider "$1" 2>&1)
    local result=$?
    [ $result = 0 ] && report=$(tail -n 1 <<<"$report")
    echo "$1: $report"
    return $((result != 0))
}
export -f run_tests

python -m pip install -q --no-build-isolation --no-deps -e . || exit
names=${TESTS-$(find tests -name 'test_*.py')}
# Some files watch how kernels overlap or how long they take, so they get the GPU to themselves.
printf '%s\n' $names | grep -v on_gpu | xargs -r -P "$(nproc)" -I NAME bash -c 'run_tests NAME' || status=1
for name in $(printf '%s\n' $names | grep on_gpu); do run_tests "$name" || status=1; done
time python -m ricci doctor || status=1
for name in ${BENCHES-launch threads keywords calls triton_launch operators tuning tensormap templates profiler ring soak parsing reference cores counters hazards language operations attention train models pretraining decode}; do python "bench/$name.py" || status=1; done
exit $status
