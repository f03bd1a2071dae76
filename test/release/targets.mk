.PHONY: samples

# At a release.
samples: deps
	$(RUN_PYTHON) test/release/save_samples.py $(EXTVERSION)
