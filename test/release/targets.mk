.PHONY: sample-store sample-dump

# For a release that changes what is stored.
sample-store: deps
	$(RUN_PYTHON) test/release/sample_store.py $(EXTVERSION)

# Once its commit is in test/harness/release.py.
sample-dump: deps
	$(RUN_PYTHON) test/release/sample_dump.py $(EXTVERSION)
