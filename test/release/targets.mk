.PHONY: sample-store

# For a release that changes what is stored.
sample-store: deps
	$(RUN_PYTHON) test/release/sample_store.py $(EXTVERSION)
