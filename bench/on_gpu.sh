#!/usr/bin/env bash
# Builds, tests and benchmarks in the current Python, which must already have every dependency.
# Arguments go to pytest.
set -u
cd "$(dirname "$0")/.."
export PYTHONUNBUFFERED=1
status=0

python -m pip install -q --no-build-isolation --no-deps -e . || exit
python -m pytest -q --tb=short "$@" || status=1
time python -m ricci doctor || status=1
python bench/launch.py || status=1
python bench/launch.py --do-nothing || status=1
exit $status
