# Each target makes the virtual environment that it needs. Only Python 3.15 and make are required.
PYTHON ?= python3.15
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check --constraint requirements.lock
# One process more than there are cores, since tests wait for servers.
PYTEST = .venv/bin/pytest --numprocesses=$(shell expr $$(nproc) + 1) --maxprocesses=4 --dist=loadfile

.PHONY: demo test test-quick lint references lock

demo: .venv/demo-ready
	.venv/bin/nbmilter demo

test: .venv/test-ready
	$(PYTEST) $(ARGS)

test-quick: .venv/test-ready
	$(PYTEST) -m "not slow" $(ARGS)

lint: .venv/test-ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

references: .venv/test-ready
	.venv/bin/python scripts/references.py

# The newest versions that pyproject.toml allows. Run the tests after it.
lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/pip install --quiet --editable '.[test,lint]'
	echo '# The tested versions, from `make lock`. Use it as: pip install -c requirements.lock .' > requirements.lock
	.venv-lock/bin/pip freeze --exclude-editable >> requirements.lock

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml requirements.lock | .venv/bin/pip
	.venv/bin/python $(PIP_INSTALL) --editable .
	touch $@

.venv/test-ready: pyproject.toml requirements.lock | .venv/bin/pip
	.venv/bin/python $(PIP_INSTALL) --editable '.[test,lint]'
	touch $@
