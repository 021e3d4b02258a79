# VARIANT picks a sanitizer build, each in its own directory: asan (with UBSan) or tsan.
VARIANT ?=
BUILD := build$(if $(VARIANT),/$(VARIANT))
VERSION := 0.3.0

CFLAGS ?= -O2 -g
PKG_CONFIG ?= pkg-config
LIBRARIES := libibverbs librdmacm liburing libssl libcrypto json-c libnl-genl-3.0 libsystemd

WARNINGS := -Wall -Wextra -Wno-unused-parameter -Wshadow -Wformat=2 -Wundef -Wvla \
	-Wstrict-prototypes -Wmissing-prototypes -Wwrite-strings -Wimplicit-fallthrough
HARDENING := -fstack-protector-strong -fstack-clash-protection \
	$(if $(VARIANT),,$(if $(filter-out -O0,$(filter -O%,$(CFLAGS))),-U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2))
SANITIZE_asan := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
SANITIZE_tsan := -fsanitize=thread

ALL_CPPFLAGS := -I. -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -DVERSION='"$(VERSION)"' \
	-DVERBS_VERSION='"$(shell $(PKG_CONFIG) --modversion libibverbs 2>/dev/null)"' \
	$(shell $(PKG_CONFIG) --cflags $(LIBRARIES) 2>/dev/null) $(CPPFLAGS)
ALL_CFLAGS := -std=gnu11 -pthread -fno-strict-aliasing -fPIC -fvisibility=hidden $(WARNINGS) \
	$(HARDENING) $(SANITIZE_$(VARIANT)) $(CFLAGS)
ALL_LDFLAGS := -pie -Wl,-z,relro,-z,now,-z,noexecstack,--as-needed $(LDFLAGS)
SHARED_LDFLAGS := -shared $(filter-out -pie,$(ALL_LDFLAGS))
ALL_LDLIBS := $(shell $(PKG_CONFIG) --libs $(LIBRARIES) 2>/dev/null) -laio $(LDLIBS)

sources = $(sort $(shell find $(1) -name '*.c' ! -name main.c))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
link = $(CC) $(ALL_CFLAGS) $(ALL_LDFLAGS) -o $@ $^ $(ALL_LDLIBS)

PROGRAMS := $(patsubst %/main.c,$(BUILD)/bin/rdma-nbd-%,$(wildcard server/main.c client/main.c))
# The number changes only if a program that was linked with an earlier release would break.
SONAME := librdma-nbd.so.0
SHARED_LIBRARY := $(BUILD)/lib/$(SONAME)
ARCHIVES := $(BUILD)/libserver.a $(BUILD)/libclient.a $(BUILD)/libcommon.a
UNIT_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))

.PHONY: all libraries rdma-test-tools unit demo check check-threads test soak lint clean
.SECONDARY:
.SECONDEXPANSION:

all: $(ARCHIVES) $(PROGRAMS) $(SHARED_LIBRARY)

include tools/fio/fio.mk

libraries:
	@PKG_CONFIG='$(PKG_CONFIG)' CC='$(CC)' tools/setup --require $(LIBRARIES) libaio

# It changes only when VERSION does, and then all is built again.
$(BUILD)/version: libraries
	@mkdir -p $(@D) && { grep -sqxF '$(VERSION)' $@ || echo '$(VERSION)' >$@; }

$(BUILD)/obj/%.o: %.c Makefile $(BUILD)/version
	@mkdir -p $(@D)
	$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

# For code that includes <rdma-nbd.h>, as the library's users do.
PUBLIC_HEADER_FLAGS := -idirafter client/lib
FOREIGN_HEADER_FLAGS = -idirafter $(FIO_SOURCE) -idirafter build/libblkio/usr/include
$(BUILD)/obj/tests/library/%.o $(BUILD)/obj/tools/fio/%.o: ALL_CPPFLAGS += $(PUBLIC_HEADER_FLAGS)
# To the compiler that makes it a system header, which it leaves out of the dependencies.
$(call objects,$(wildcard tests/library/*.c tools/fio/*.c)): client/lib/rdma-nbd.h

$(BUILD)/lib%.a: $$(call objects,$$(call sources,$$*))
	@mkdir -p $(@D) && rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/bin/rdma-nbd-%: $(BUILD)/obj/%/main.o $(BUILD)/lib%.a $(BUILD)/libcommon.a
	@mkdir -p $(@D)
	$(link)

$(SHARED_LIBRARY): $(call objects,$(call sources,client/lib client/session)) $(BUILD)/libcommon.a \
		client/lib/librdma-nbd.map
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(SHARED_LDFLAGS) -o $@ $(filter-out %.map,$^) \
		-Wl,-soname,$(SONAME),--version-script=$(filter %.map,$^),--no-undefined $(ALL_LDLIBS)
	ln -sf $(SONAME) $(@D)/librdma-nbd.so

$(BUILD)/tests/unit/%: $(BUILD)/obj/tests/unit/%.o $(ARCHIVES)
	@mkdir -p $(@D)
	$(link) $(shell $(PKG_CONFIG) --libs cmocka)

$(BUILD)/tests/exercise_link $(BUILD)/tests/silent_links: \
		$(BUILD)/tests/%: $(BUILD)/obj/tests/rdma/%.o $(BUILD)/libcommon.a
	@mkdir -p $(@D)
	$(link)

$(BUILD)/tests/rogue_client: $(BUILD)/obj/tests/rogue/rogue_client.o $(ARCHIVES)
	@mkdir -p $(@D)
	$(link)

build/tests/strict_card.so: $(wildcard tests/rdma/strict_card/*)
	@mkdir -p $(@D)
	$(CC) $(ALL_CPPFLAGS) -std=gnu11 -pthread $(WARNINGS) $(CFLAGS) -fPIC -shared -o $@ \
		-Wl,--version-script=$(filter %.map,$^) $(filter %.c,$^)

# What the tests of the RDMA link run, beside the programs.
rdma-test-tools: build/tests/strict_card.so build/tests/exercise_link build/tests/silent_links \
		build/tests/rogue_client build/tools/vhost-fio.so
	$(MAKE) VARIANT=tsan build/tsan/tests/exercise_link

# The programs of past releases, for the tests of upgrades. A commit never changes, so nor do they.
.PHONY: releases
releases: $(patsubst %,build/releases/%/rdma-nbd-server,$(shell grep -sx '[0-9a-f]*' tests/releases))

build/releases/%/rdma-nbd-server: | libraries
	+tests/build-release $* $(@D)

unit: $(UNIT_TESTS)
	@set -e; for test in $^; do $$test; done

# These install packages first, so they build in a make of their own, which sees the new libraries.
SUBMAKE_FLAGS = --no-print-directory --silent $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))
PYTEST := /usr/bin/python3 -m pytest tests/e2e -q --durations=10
# Native tests mostly wait for time-outs. Each lab job has guests of its own.
NATIVE_JOBS ?= -n 4
LAB_JOBS ?= -n 2 --dist loadgroup

# ON_HOST=1 uses this host's own RDMA device in place of the lab, at ADDRESS if that is given.
demo:
	@tools/setup $(if $(ON_HOST),host-demo,demo)
	@echo "Building."
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= all
	@$(if $(ON_HOST),$(if $(filter 0,$(shell id -u)),,sudo) tools/demo --host $(ADDRESS),tools/demo)

# Only from make's command line, since a SERVER that happens to be in the environment means
# something else. The shell expands the value, so that it stays one word.
is_given = $(and $(filter command,$(origin $(1))),$(value $(1)))
option = $(if $(call is_given,$(1)),--$(2)="$$$(1)")
QUALIFY_OPTIONS = $(call option,ADDRESS,address) $(call option,SERVER,server) \
	$(call option,CLIENT,client) $(call option,BINARIES,binaries) $(call option,ONLY,only) \
	$(if $(call is_given,SHORT),--short)

# On this host's RDMA device, or between SERVER and CLIENT. See docs/devices.md.
.PHONY: qualify
qualify:
ifeq ($(call is_given,SERVER)$(call is_given,CLIENT),)
	@tools/setup host-demo
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= all
	@$(if $(filter 0,$(shell id -u)),,sudo) tools/qualify $(QUALIFY_OPTIONS)
else
	@tools/qualify $(QUALIFY_OPTIONS)
endif

# The native tests in which threads hand the most to each other, under ThreadSanitizer.
THREADED_TESTS := test_reconnect or test_multipath or test_leases or a_random_mix or test_status \
	or test_vhost or (test_library and not leak_nothing and not forked and not test_library_package)

# TESTS holds further arguments for pytest.
check: native-test-programs
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT=asan unit fuzz-replay sim
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT= sim-mutants
	$(PYTEST) $(NATIVE_JOBS) -m 'not lab' $(TESTS)

check-threads:
	@tools/setup check
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT=tsan all build/tsan/tests/rogue_client library-test-tools
	RDMA_NBD_BIN=build/tsan/bin $(PYTEST) $(NATIVE_JOBS) -m 'not lab' -k '$(THREADED_TESTS)' $(TESTS)

.PHONY: native-test-programs lab-test-programs
native-test-programs:
	@tools/setup check
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT=asan all build/asan/tests/rogue_client library-test-tools releases

lab-test-programs: native-test-programs
	@tools/setup test
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT= all rdma-test-tools library-test-tools
	@$(MAKE) --no-print-directory deb

# The native tests run beside the lab's, since both spend much of their time waiting.
test: lab-test-programs
	@$(PYTEST) $(LAB_JOBS) -m lab $(TESTS) >build/lab-tests.log 2>&1 & lab=$$!; status=0; \
		$(MAKE) --no-print-directory -j1 -k -o native-test-programs check check-threads TESTS= || \
			status=1; \
		wait $$lab || status=1; cat build/lab-tests.log; exit $$status

# FAULTS and SEED set the run of injected faults; the other long tests are fixed.
soak: lab-test-programs
	@tools/setup soak bench
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT=asan sim SEEDS=$(SOAK_SEEDS)
	RDMA_NBD_SOAK_FAULTS=$(FAULTS) RDMA_NBD_SOAK_SEED=$(SEED) $(PYTEST) -m soak -vv -s $(TESTS)

build/tools/counter.so: tools/benchkit/counter.c
	@mkdir -p $(@D)
	$(CC) $(ALL_CPPFLAGS) -std=gnu11 $(WARNINGS) $(CFLAGS) -fPIC -shared -o $@ $<

build/libblkio/usr/include/blkio.h:
	tools/benchkit/fetch-libblkio build/libblkio

build/tools/vhost-fio.so: tools/benchkit/vhost_engine.c build/libblkio/usr/include/blkio.h \
		$(FIO_SOURCE)/config-host.h
	@mkdir -p $(@D) && cp build/libblkio/usr/lib/*/libblkio.so.1 $(@D)
	$(CC) $(ALL_CPPFLAGS) $(FOREIGN_HEADER_FLAGS) -std=gnu11 $(WARNINGS) $(CFLAGS) -fPIC -shared \
		-o $@ $< $(@D)/libblkio.so.1 -Wl,-rpath,'$$ORIGIN'

.PHONY: bench bench-tools
bench-tools: all build/tools/counter.so build/tools/vhost-fio.so

# BENCH holds arguments for tools/bench.
bench:
	@tools/setup bench
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT= bench-tools fio-engine
	tools/bench $(BENCH)

# FILES holds the files or directories to lint; the default is all.
lint:
	@tools/setup lint
	@$(MAKE) --no-print-directory run-linters

.PHONY: run-linters
run-linters: export COMPILE_FLAGS := $(subst ',,$(ALL_CPPFLAGS)) $(ALL_CFLAGS) \
	$(PUBLIC_HEADER_FLAGS) $(FOREIGN_HEADER_FLAGS)
run-linters: $(FIO_SOURCE)/config-host.h build/libblkio/usr/include/blkio.h
	@tools/lint $(FILES)

include tests/fuzz/fuzz.mk
include tests/library/library.mk
include tools/package/package.mk

include tests/sim/sim.mk

clean:
	rm -rf build

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
