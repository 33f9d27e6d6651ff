#!/usr/bin/env bash
# Builds the last commit into dist/, as an sdist and, from that, a manylinux wheel. Then tries the wheel with no
# compiler at hand, and an install from the git URL, each in a new environment. PYTHON picks the Python.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
python=$(command -v "${PYTHON:-python3}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset CUDA_HOME CUDA_PATH PYTHONPATH
PATH=$(tr : '\n' <<<"$PATH" | grep -v cuda | paste -sd :)

"$python" -m venv tools
tools/bin/pip install -q build auditwheel patchelf
git clone -q "$checkout" source
tools/bin/python -m build --outdir built source >build.log 2>&1 || { cat build.log; exit 1; }
PATH=$PWD/tools/bin:$PATH auditwheel repair --wheel-dir repaired built/*.whl
wheel=$(echo repaired/*.whl)

echo "== $wheel, with nothing else on PATH"
"$python" -m venv user
time PATH=$PWD/user/bin pip install -q --only-binary :all: "$wheel"
PATH=$PWD/user/bin pip install -q --only-binary :all: "${wheel}[nvrtc]"
PATH=$PWD/user/bin python source/tests/scripts/check_install.py

echo "== the git URL"
"$python" -m venv --clear user
user/bin/pip install -q "ricci[nvrtc] @ git+file://localhost$checkout"  # an older pip needs a host
user/bin/python source/tests/scripts/check_install.py

mkdir -p "$checkout/dist"
cp -v "$wheel" built/*.tar.gz "$checkout/dist"
