# make torture FAULTS=1000 SEED=7 JOBS=4
FAULTS ?= 100
FUZZ_SECONDS ?= 60
# The last has the same number of entries in its newest index file as the first.
RECOVERY_GB ?= 1 10 11.8
SANITIZED_TESTS ?= test/core/test_regress.py test/safety/test_damage.py test/safety/test_random_damage.py

.PHONY: torture fuzz test-sanitizers recovery-time

torture: test-deps
	@$(RUN_PYTHON) test/safety/torture.py --faults $(FAULTS) --jobs $(JOBS) $(if $(SEED),--seed $(SEED)) \
		$(if $(ONLY),--only $(ONLY))

fuzz: deps
	@$(INSTALL_PACKAGES) test/safety/fuzz/packages.txt
	@$(RUN_PYTHON) test/safety/fuzz_decoders.py --seconds $(FUZZ_SECONDS)

test-sanitizers: test-deps
	test/safety/sanitize.sh env $(PYTEST) -n $(JOBS) $(SANITIZED_TESTS)

recovery-time: deps
	@$(RUN_PYTHON) test/safety/recovery_time.py $(RECOVERY_GB)
