PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-all lint lock

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/detvis train configs/retinanet/demo.yaml
	@echo
	@echo "Try next, after 'source $(BIN)/activate':"
	@echo "  detvis train configs/cyclegan/demo.yaml"
	@echo "  detvis train configs/retinanet/finetune.yaml --set data.source=YOUR_EXPORT"
	@echo "  det experiment create distributed.yaml ."

test: install
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-all: install
	$(PYTEST) $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/hadolint Dockerfile

# The Dockerfile's Python packages. Add LOCK_ARGS=--upgrade for their newest versions.
lock: install
	$(BIN)/uv pip compile pyproject.toml --extra image --python-version 3.11 \
		--python-platform x86_64-manylinux_2_36 --no-annotate --quiet $(LOCK_ARGS) \
		--custom-compile-command "make lock" --output-file image-requirements.txt
