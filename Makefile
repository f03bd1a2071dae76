EXTENSION = mqstore mqstore_citus
SOURCE_DIR := $(dir $(firstword $(MAKEFILE_LIST)))
EXTVERSION := $(shell sed -n "s/^default_version *= *'\(.*\)'/\1/p" $(SOURCE_DIR)mqstore.control)
sources = $(sort $(patsubst $(SOURCE_DIR)%,%,$(wildcard $(addprefix $(SOURCE_DIR),$(1)))))

MODULE_big = mqstore
OBJS := $(patsubst %.c,%.o,$(call sources,src/*.c src/*/*.c src/*/*/*.c))
DATA := $(call sources,sql/mqstore--*.sql sql/mqstore_citus--*.sql)
override PG_CPPFLAGS += -I$(SOURCE_DIR)src -idirafter $(SOURCE_DIR)tools/include -DMQ_VERSION='"$(EXTVERSION)"'

# installcheck needs a server with mqstore in shared_preload_libraries.
REGRESS := $(basename $(notdir $(call sources,expected/*.out)))
REGRESS_OPTS = --encoding=UTF8 --no-locale --load-extension=mqstore
ISOLATION := $(basename $(notdir $(call sources,test/isolation/specs/*.spec)))
ISOLATION_OPTS = --inputdir=$(SOURCE_DIR)test/isolation --load-extension=mqstore

# Nothing here gains from JIT inlining, and bitcode would need the server's own clang.
override with_llvm = no

PG_CONFIG ?= pg_config
PGXS := $(wildcard $(shell $(PG_CONFIG) --pgxs 2>/dev/null))

ifneq ($(PGXS),)
include $(PGXS)

# The archive is compressed with what the server was built with.
SHLIB_LINK += $(filter -lzstd -llz4,$(LIBS))

# Have calls within the library be direct, as PGXS does from 16 on.
ifeq ($(MAJORVERSION)-$(PORTNAME),15-linux)
override CFLAGS += -fno-semantic-interposition
SHLIB_LINK += -Wl,-Bsymbolic-functions
endif

# conda-forge names a compiler that only its build machine had, and a flag of gcc 14.
ifeq ($(shell command -v $(firstword $(CC))),)
CC = cc
override CFLAGS := $(filter-out -Wmissing-variable-declarations,$(CFLAGS))
endif

ifneq ($(VPATH),)
$(shell mkdir -p $(sort $(dir $(OBJS))))
endif

$(OBJS): $(call sources,src/*.h src/*/*.h src/*/*/*.h)
else
all install installcheck clean:
	@echo "$(PG_CONFIG) leads to no PostgreSQL server headers: run 'make deps', or set PG_CONFIG" >&2; exit 1
endif

# demo, psql, test, bench and the other targets that work on a private installation.
-include $(wildcard tools/targets.mk) $(wildcard bench/targets.mk contrib/targets.mk examples/targets.mk test/*/targets.mk)
