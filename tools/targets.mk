# Debian's own interpreter is the one that sees python3-psycopg and python3-pytest.
PYTHON3 ?= $(if $(wildcard /etc/debian_version),/usr/bin/python3,python3)
RUN_PYTHON = PG_CONFIG='$(PG_CONFIG)' PYTHONPATH='$(CURDIR)/test' $(PYTHON3)
PYTEST = $(RUN_PYTHON) -m pytest
INSTALL_PACKAGES = PG_CONFIG='$(PG_CONFIG)' tools/install-packages.sh

# make test TESTS='test/core -k ledger' JOBS=0
TESTS ?= test
JOBS ?= 2
# make lint LINTERS='structure flake8'
LINTERS ?=
# The versions that test-all takes from conda-forge, after PG_CONFIG's.
MAJORS ?= 16 17 18

.PHONY: deps test-deps stage unstage demo psql test test-extended test-cassert test-all lint dist deb

deps:
	@$(INSTALL_PACKAGES) tools/packages.txt

test-deps:
	@$(INSTALL_PACKAGES) tools/packages.txt $(wildcard test/packages.txt test/*/packages.txt examples/packages.txt)

stage: deps
	@PG_CONFIG='$(PG_CONFIG)' tools/stage.sh

unstage:
	rm -rf "$$(tools/stage.sh --home)"

demo: deps
	@$(RUN_PYTHON) tools/demo.py

psql: deps
	@$(RUN_PYTHON) tools/prompt.py

test: test-deps
	$(PYTEST) -n $(JOBS) $(TESTS)

test-extended: test-deps
	@$(INSTALL_PACKAGES) tools/packages-deb.txt $(wildcard */packages-extended.txt test/*/packages-extended.txt)
	$(PYTEST) -n $(JOBS) -m extended $(TESTS)

test-all:
	$(MAKE) test
	$(MAKE) test-extended
	$(foreach major,$(MAJORS),$(MAKE) test-pg$(major) &&) true

test-pg%:
	config=$$(tools/conda-postgres.sh $*) && $(MAKE) test PG_CONFIG="$$config"

test-cassert: test-deps
	@$(INSTALL_PACKAGES) tools/packages-cassert.txt
	config=$$(PG_CONFIG='$(PG_CONFIG)' tools/cassert-postgres.sh) && $(MAKE) test PG_CONFIG="$$config"

lint:
	@$(INSTALL_PACKAGES) tools/packages.txt tools/packages-lint.txt contrib/console/packages.txt
	PG_CONFIG='$(PG_CONFIG)' MQ_VERSION=$(EXTVERSION) tools/lint.sh $(LINTERS)

dist:
	@tools/dist.sh mqstore-$(EXTVERSION) build

deb: dist
	@$(INSTALL_PACKAGES) tools/packages.txt tools/packages-deb.txt
	@PG_CONFIG='$(PG_CONFIG)' tools/deb.sh $(EXTVERSION) build
