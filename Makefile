PYTHON := .venv/bin/python
COMPILE := uv pip compile --quiet --universal --python-version 3.12 --no-annotate --custom-compile-command "make lock"

# Setup compiles no bytecode, as most modules are never imported. The rest must be kept from their first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint wheel wheel-highest wheel-lowest-direct setup lock

demo: setup
	$(PYTHON) scripts/demo.py

# A worker takes a whole file, because the tests in a file share compiled programs.
test: setup
	$(PYTHON) -m pytest -n 2 --dist loadfile $(ARGS)

lint: setup
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

wheel: wheel-highest wheel-lowest-direct

wheel-highest wheel-lowest-direct: wheel-%: setup
	bash scripts/check_wheel.sh $*

setup:
	@bash scripts/setup.sh

# Needs uv. Keeps every pin that still fits pyproject.toml, unless given ARGS=--upgrade.
lock:
	$(COMPILE) $(ARGS) pyproject.toml --extra dev -o requirements/base.txt
	echo "jax[cuda12]" | $(COMPILE) $(ARGS) - -c requirements/base.txt -o requirements/cuda12.txt
	echo "jax[cuda13]" | $(COMPILE) $(ARGS) - -c requirements/base.txt -o requirements/cuda13.txt
