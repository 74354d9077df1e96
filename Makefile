# Zones and BPF need root, so these targets use sudo when they must.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=MIRAGED_TEST_DATA)
BIN := .venv/bin

.PHONY: setup demo test test-controls test-package test-vm fuzz deb lint bench packages test-setup clean

setup: packages .venv/installed .cache/demo

demo: setup
	@$(SUDO) $(BIN)/miraged demo

test: test-setup
	$(SUDO) $(BIN)/pytest

# Takes each control out of a copy of the tree, and sees its test fail.
test-controls: test-setup
	$(SUDO) $(BIN)/python -m tests.controls

# Installs the package in a fresh Debian, and runs its units under systemd.
test-package: setup .venv/dev-installed deb .cache/system
	$(SUDO) $(BIN)/pytest tests/system

# Debian's stock kernel, in an emulator.
test-vm: setup .venv/dev-installed .cache/kernel
	$(SUDO) tests/vm/run $(BIN)/pytest -p no:cacheprovider --timeout 900 tests/kernel tests/vm

# Not in CI, since atheris has no wheel for some machines. Each of TARGETS runs for SECONDS.
TARGETS ?= $(basename $(notdir $(wildcard tests/fuzz/targets/*.py)))
SECONDS ?= 60
fuzz: .venv/dev-installed
	$(BIN)/pip install -q -e '.[fuzz]'
	set -e; for target in $(TARGETS); do \
		$(BIN)/python -m tests.fuzz $$target -max_total_time=$(SECONDS); \
	done

deb: packages
	deploy/make-deb

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: test-setup .cache/peers .cache/mitmproxy/bin/mitmdump
	$(SUDO) $(BIN)/python -m benchmarks

clean:
	$(SUDO) rm -rf .venv .cache dist

packages:
	@$(SUDO) deploy/install-packages deploy/packages/runtime.txt deploy/packages/demo.txt

test-setup: setup .venv/dev-installed .cache/wheels
	@$(SUDO) deploy/install-packages deploy/packages/test.txt

.venv/installed: pyproject.toml | packages
	/usr/bin/python3 -m venv .venv
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q miraged
	touch $@

.venv/dev-installed: .venv/installed
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.cache/demo: deploy/make-demo-data | packages
	@mkdir -p .cache
	@echo "Making a Debian root and a local mirror in $@ (about a minute)"
	$(SUDO) deploy/make-demo-data $@

# The tests have no network, so the ones that install miraged take its dependencies from here.
.cache/wheels: .venv/installed
	rm -rf $@ $@.new
	$(BIN)/pip wheel -q -w $@.new . hatchling
	rm $@.new/miraged-*
	mv $@.new $@

.cache/system: tests/system/make-root deploy/packages/runtime.txt .cache/demo
	$(SUDO) deploy/install-packages deploy/packages/system.txt
	$(SUDO) tests/system/make-root $@

.cache/kernel: tests/vm/make-kernel tests/vm/init
	$(SUDO) deploy/install-packages deploy/packages/vm.txt
	$(SUDO) tests/vm/make-kernel $@

.cache/peers:
	$(SUDO) deploy/install-packages deploy/packages/bench.txt
	npm install --silent --prefix $@ @anthropic-ai/sandbox-runtime@0.0.78

.cache/mitmproxy/bin/mitmdump:
	/usr/bin/python3 -m venv .cache/mitmproxy
	.cache/mitmproxy/bin/pip install -q mitmproxy==11.0.2
