# Each target installs what it needs under .venv. Only Python 3.11+ and make must be there already.
PYTHON ?= python3
DEV := .venv/dev
BENCH := .venv/bench

# Only a URL on the command line leads past loopback, never one that happens to be in the environment.
ifneq ($(origin URL),command line)
override URL :=
export AWS_EC2_METADATA_DISABLED := true
export NO_GCE_CHECK := true
export AZURE_TOKEN_CREDENTIALS := EnvironmentCredential
endif
export URL

.PHONY: run test integration lint bench clean

run: $(DEV)/test.installed
	$(DEV)/bin/python -m examples.train $${URL:+"$$URL"}

test: $(DEV)/test.installed
	$(DEV)/bin/python -m pytest -q -n 2 --dist worksteal -m "not full" $${URL:+--cloud-path="$$URL"} $(ARGS)

integration: $(DEV)/integration.installed .venv/minio/bin/minio
	$(DEV)/bin/python -m pytest -q -n 2 --dist worksteal -m full $(ARGS)

lint: $(DEV)/lint.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

bench: $(BENCH)/installed
	$(BENCH)/bin/python -m tools.bench $(ARGS)

clean:
	rm -rf .venv

$(DEV)/pyvenv.cfg $(BENCH)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(DEV)/%.installed: requirements/%.txt requirements/test.txt pyproject.toml $(DEV)/pyvenv.cfg
	$(DEV)/bin/python -m pip install -q -r requirements/test.txt -r $<
	touch $@

$(BENCH)/installed: requirements/bench.txt pyproject.toml $(BENCH)/pyvenv.cfg
	$(BENCH)/bin/python -m pip install -q -r $<
	touch $@

.venv/minio/bin/minio: | $(DEV)/integration.installed
	$(DEV)/bin/python -m tools.install_minio
