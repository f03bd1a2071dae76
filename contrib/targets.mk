PREFIX ?= /usr/local
CONSOLE_HOME = $(DESTDIR)$(PREFIX)/share/mqstore-console

.PHONY: console console-deps install-console uninstall-console

console-deps:
	@$(INSTALL_PACKAGES) contrib/console/packages.txt

test-deps: console-deps

console: deps console-deps
	@$(RUN_PYTHON) contrib/console/sample.py

install-console: uninstall-console
	cd contrib/console && find mqstore_console -type f ! -name '*.pyc' \
	    -exec install -D -m 644 {} '$(abspath $(CONSOLE_HOME))/{}' ';'
	sed "1s|.*|#!$$(command -v $(PYTHON3))|" contrib/console/mqstore-console >'$(CONSOLE_HOME)/mqstore-console'
	chmod 755 '$(CONSOLE_HOME)/mqstore-console'
	install -d '$(DESTDIR)$(PREFIX)/bin'
	ln -s ../share/mqstore-console/mqstore-console '$(DESTDIR)$(PREFIX)/bin/mqstore-console'

uninstall-console:
	rm -rf '$(CONSOLE_HOME)' '$(DESTDIR)$(PREFIX)/bin/mqstore-console'
