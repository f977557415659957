# Each target installs what it needs under .venv. Only Python 3.11+ and make must be there already,
# and for `make integration` Node.js, and nginx or else apt. The engine is built where there is cargo.
PYTHON ?= python3
DEV := .venv/dev
BENCH := .venv/bench
PEERS := .venv/peers
DOCS := .venv/docs
NEWEST := .venv/newest
SERVERS := .venv/minio/bin/minio .venv/azurite/installed .venv/nginx/installed

# Only a URL on the command line leads past loopback, never one that happens to be in the environment.
ifneq ($(origin URL),command line)
override URL :=
export AWS_EC2_METADATA_DISABLED := true
export NO_GCE_CHECK := true
export AZURE_TOKEN_CREDENTIALS := EnvironmentCredential
endif
export URL
# Packages are installed uncompiled, so only what is imported gets compiled, and that only once.
unexport PYTHONDONTWRITEBYTECODE
# TRANSPORT=requests runs on the fallback, and TRANSPORT=native insists on the engine.
ifdef TRANSPORT
export WARMFS_TRANSPORT := $(TRANSPORT)
endif
# The environments share the one build of `make engine`.
export WARMFS_BUILD_ENGINE := 0
PYO3 := PYO3_BUILD_EXTENSION_MODULE=1 PYO3_NO_PYTHON=1
CARGO := $(shell command -v cargo)

.PHONY: engine run test test-engine test-newest integration peers lint docs soak kills bench clean

run: engine $(DEV)/test.installed
	$(DEV)/bin/python -m examples.train $${URL:+"$$URL"}

# Three workers keep two cores busy, since each spends a fifth of its time waiting for disks and timers.
test: engine $(DEV)/test.installed
	$(DEV)/bin/python -m pytest -q -n 3 --dist worksteal -m "not full" $${URL:+--cloud-path="$$URL"} $(ARGS)

# In release, so that the dependencies are compiled only once.
test-engine:
	cd engine && cargo test --release --locked --quiet $(ARGS)

# These tests read the interpreter's frames and events, which differ between versions.
test-newest: engine $(NEWEST)/installed
	$(NEWEST)/bin/python -m pytest -q -n 3 --dist worksteal tests/client/write tests/runtime $(ARGS)

integration: engine $(DEV)/integration.installed $(SERVERS)
	$(DEV)/bin/python -m pytest -q -n 2 --dist worksteal -m full $(ARGS)

peers: engine $(PEERS)/installed $(SERVERS)
	$(PEERS)/bin/python -m pytest -q -n 2 --dist worksteal integration/peers $(ARGS)

lint: $(DEV)/lint.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports --no-cache
ifdef CARGO
	cd engine && cargo fmt --check
	cd engine && $(PYO3) cargo clippy --release --locked --quiet --all-targets --all-features -- -D warnings
else
	@echo "There is no cargo, so the engine was not linted."
endif

docs: $(DOCS)/installed
	NO_MKDOCS_2_WARNING=1 $(DOCS)/bin/mkdocs build --strict

soak: engine $(DEV)/integration.installed $(SERVERS)
	$(DEV)/bin/python -m tools.model
	$(DEV)/bin/python -m integration.bad_network
	$(DEV)/bin/python -m tools.processes
	$(DEV)/bin/python -m tools.soak $(ARGS)

kills: engine $(DEV)/test.installed .venv/minio/bin/minio
	$(DEV)/bin/python -m tools.kills $(ARGS)

# MinIO and s5cmd are installed only for a run that includes their sections.
for_section = $(if $(filter $(1),$(ARGS))$(if $(URL)$(filter --only --rows,$(ARGS)),,all),.venv/$(2)/bin/$(2))
bench: engine $(BENCH)/installed $(call for_section,minio,minio) $(call for_section,command,s5cmd)
	$(BENCH)/bin/python -m tools.bench $${URL:+--url="$$URL"} $(ARGS)

engine:
	@$(PYTHON) -m tools.build_engine $(if $(filter native,$(TRANSPORT)),--required)

clean:
	rm -rf .venv site engine/target warmfs/_engine*.so

$(DEV)/pyvenv.cfg $(BENCH)/pyvenv.cfg $(PEERS)/pyvenv.cfg $(DOCS)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(DEV)/%.installed: requirements/%.txt requirements/test.txt pyproject.toml $(DEV)/pyvenv.cfg
	$(DEV)/bin/python -m pip install -q --no-compile -r requirements/test.txt -r $<
	touch $@ $(DEV)/test.installed

$(BENCH)/installed $(PEERS)/installed $(DOCS)/installed: .venv/%/installed: requirements/%.txt pyproject.toml .venv/%/pyvenv.cfg
	$(@D)/bin/python -m pip install -q --no-compile -r $<
	touch $@

$(NEWEST)/installed: requirements/test.txt pyproject.toml | .venv/python/bin/python
	$| -m venv $(@D)
	$(@D)/bin/python -m pip install -q --no-compile -r $<
	touch $@

.venv/minio/bin/minio .venv/python/bin/python .venv/s5cmd/bin/s5cmd: | $(DEV)/integration.installed
	$(DEV)/bin/python -m tools.install_program $(@F)

.venv/azurite/installed:
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --no-package-lock --loglevel error azurite@3.37.0
	touch $@

# Debian's package is unpacked and not installed, which needs no root and starts no service.
APT = apt-get -qq -o Dir::State::Lists="$$PWD/lists" -o Dir::Cache="$$PWD" -o APT::Sandbox::User="$$(id -un)"
.venv/nginx/installed:
	mkdir -p $(@D)/lists/partial
	PATH="$$PATH:/usr/sbin" command -v nginx || (cd $(@D) && $(APT) update && $(APT) download nginx && dpkg -x nginx_*.deb .)
	touch $@
