.PHONY: test-citus bench-citus

# Citus is not packaged for Debian: PG_CONFIG must name a server that has it.
WITH_CITUS = if [ ! -e "$$($(PG_CONFIG) --sharedir)/extension/citus.control" ]; then \
	echo "$@: skipped, because the server of $(PG_CONFIG) has no Citus; set PG_CONFIG to one that has"; exit; fi;

test-citus: test-deps
	@$(WITH_CITUS) $(PYTEST) -n $(JOBS) -m citus $(if $(filter file,$(origin TESTS)),test/citus,$(TESTS))

bench-citus: deps
	@$(WITH_CITUS) $(RUN_PYTHON) test/citus/send_cost.py
