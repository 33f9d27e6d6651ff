#!/usr/bin/env bash
# Builds the last commit into dist/, as an sdist and a manylinux wheel. Then installs each, and the git URL, in a new
# environment outside the checkout, and runs the doctor and a kernel there. PYTHON picks the Python.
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

for package in repaired/*.whl built/*.tar.gz "git+file://$checkout"; do
    echo "== $package"
    "$python" -m venv --clear user
    user/bin/pip install -q "$package"
    user/bin/ricci doctor
    user/bin/python source/examples/saxpy.py | grep -F '[1. 3. 5. 7. 9.]'
    user/bin/ricci check source/examples/gpt.ri
    ls user/lib/*/site-packages/ricci/{py.typed,_core/launch/launcher.pyi,reference/engine/_engine.pyi} >/dev/null
done
mkdir -p "$checkout/dist"
cp -v repaired/*.whl built/*.tar.gz "$checkout/dist"
