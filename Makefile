# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CORE = pyproject.toml setup.py $(wildcard build_support/*.py) $(shell find ricci -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]')
COMPILED = $(subst /,.,$(basename $(filter %.pyx,$(CORE))))
# A free-threaded Python may have a wheel only of its pre-release, and its source needs Rust.
export PIP_ONLY_BINARY ?= safetensors

.PHONY: run test lint docs bench soak sanitize sanitize-threads sanitize-gpu mutate fuzz cross dist clean

run: $(VENV)/.built
	$(BIN)/ricci doctor
	$(BIN)/python examples/saxpy.py

test: $(VENV)/.developed
	$(BIN)/python -m pytest -q -m "not gpu" -n auto --maxprocesses 8 --dist worksteal
	$(BIN)/python -m pytest -q -m gpu  # one at a time, since some watch how kernels overlap

lint: $(VENV)/.developed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(abspath $(BIN)):$$PATH" cython-lint ricci  # it runs pycodestyle by name
	$(BIN)/mypy
	$(BIN)/stubtest --concise --ignore-disjoint-bases --allowlist tests/scripts/not_in_stubs.txt $(COMPILED)

docs: $(VENV)/.developed
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/docs

bench: $(VENV)/.built
	$(BIN)/python bench/launch.py
	$(BIN)/python bench/calls.py
	$(BIN)/python bench/reference.py
	$(BIN)/python bench/checking.py
	$(BIN)/python bench/parsing.py
	$(BIN)/python bench/language.py

soak: $(VENV)/.built
	$(BIN)/python bench/soak.py

sanitize: $(VENV)/.developed
	$(BIN)/python -m pip install -q Cython setuptools
	PYTHON=$(abspath $(BIN))/python tests/scripts/sanitize.sh

sanitize-threads: $(VENV)/.developed
	$(BIN)/python -m pip install -q Cython setuptools
	PYTHON=$(abspath $(BIN))/python tests/scripts/sanitize_threads.sh

sanitize-gpu: $(VENV)/.developed
	PYTHON=$(abspath $(BIN))/python tests/scripts/sanitize_gpu.sh

mutate: $(VENV)/.developed
	$(BIN)/python -m pip install -q Cython setuptools
	$(BIN)/python tests/scripts/remove_each_wait.py
	$(BIN)/python tests/scripts/remove_each_barrier.py

fuzz: $(VENV)/.developed
	$(BIN)/python -m pip install -q atheris
	for target in read_code run_code strip_comments read_signature read_symbol run_program; do \
		$(BIN)/python tests/fuzz/run.py $$target || exit; done

cross: $(VENV)/.developed
	$(BIN)/python -m pip install -q Cython setuptools 'ziglang==0.15.*'
	$(BIN)/python tests/scripts/cross_compile.py linux-aarch64 win-64 osx-arm64

dist:
	PYTHON=$(PYTHON) tests/scripts/check_packages.sh

clean:
	rm -rf $(VENV) build dist ricci.egg-info
	find ricci -name "*.so" -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(CORE) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.developed: $(CORE) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint,docs]'
	touch $@ $(VENV)/.built
