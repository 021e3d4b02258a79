# The fio engine. FIO_SOURCE names a configured source tree of the fio that will load it.
FIO_SOURCE ?= build/fio-source
FIO_ENGINE := $(BUILD)/lib/rdma-nbd-fio.so
FIO_OBJECTS := $(call objects,$(wildcard tools/fio/*.c))

.PHONY: fio-engine
# It installs packages first, so it builds in a make of its own, which sees them.
fio-engine: all
	@tools/setup fio-engine
	@$(MAKE) $(SUBMAKE_FLAGS) $(FIO_ENGINE)
	@echo "Give fio: ioengine=$(abspath $(FIO_ENGINE))"

build/fio-source/config-host.h:
	@mkdir -p build
	flock $(@D).lock sh -c '[ -e $@ ] || tools/fio/fetch-source $(@D)'

ifneq ($(FIO_SOURCE),build/fio-source)
$(FIO_SOURCE)/config-host.h:
	@echo "$(FIO_SOURCE) is no configured source tree of fio; run ./configure in one" >&2; exit 1
endif

$(FIO_OBJECTS): ALL_CPPFLAGS += -idirafter $(FIO_SOURCE)
$(FIO_OBJECTS): $(FIO_SOURCE)/config-host.h

# It calls into fio itself, so some of its symbols stay undefined.
$(FIO_ENGINE): $(FIO_OBJECTS) $(SHARED_LIBRARY)
	$(CC) $(ALL_CFLAGS) $(SHARED_LDFLAGS) -Wl,-rpath,'$$ORIGIN' -o $@ $^
