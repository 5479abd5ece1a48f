# Every target sets up what it needs in .venv. Choose the interpreter with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs pictures clean

demo: .venv/.runtime
	$(BIN)/hurdlemix fit src/hurdlemix/datasets/salamanders.csv "count ~ spp + mined + (1 | site)" \
		--report salamanders.html

test: .venv/.dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

pictures: .venv/.dev
	mkdir -p build
	$(BIN)/pytest -q tests/test_docs.py -k "tutorial or example-" --basetemp build/pictures
	cp build/pictures/*[0-9]/*.png docs/pictures/

clean:
	rm -rf .venv build dist site salamanders.html

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.runtime
