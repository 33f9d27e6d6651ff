# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CORE = pyproject.toml setup.py $(shell find ricci -name '*.pyx' -o -name '*.pxd' -o -name '*.[ch]')

.PHONY: run test lint bench clean

run: $(VENV)/.built
	$(BIN)/ricci doctor
	$(BIN)/python examples/saxpy.py

test: $(VENV)/.developed
	$(BIN)/python -m pytest -q

lint: $(VENV)/.developed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint ricci
	$(BIN)/mypy

bench: $(VENV)/.built
	$(BIN)/python bench/launch.py
	$(BIN)/python bench/reference.py

clean:
	rm -rf $(VENV) build ricci.egg-info ricci/*.so ricci/reference/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.built: $(CORE) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.developed: $(CORE) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[test,lint]'
	touch $@ $(VENV)/.built
