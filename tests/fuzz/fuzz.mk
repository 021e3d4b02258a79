# Every tests/fuzz/fuzz_NAME.c is a target. See "Fuzzing" in docs/dev/testing.md.
FUZZ_TARGETS ?= $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_SECONDS ?= 180

FUZZ_BUILD := $(BUILD)/tests/fuzz
FUZZ_SUPPORT := $(filter-out tests/fuzz/fuzz_% tests/fuzz/replay.c,$(wildcard tests/fuzz/*.c))

# Other variants get a main() that only replays, so that `make check` needs no clang.
ifeq ($(VARIANT),fuzz)
ALL_CFLAGS += $(SANITIZE_asan) -fsanitize=fuzzer-no-link
FUZZ_ENGINE := -fsanitize=fuzzer
else
FUZZ_SUPPORT += tests/fuzz/replay.c
endif

.PHONY: fuzz fuzz-replay

fuzz:
	@tools/setup fuzz
	@$(MAKE) $(SUBMAKE_FLAGS) VARIANT=fuzz CC=clang $(FUZZ_TARGETS:%=fuzz-run-%)

fuzz-replay: $(FUZZ_TARGETS:%=fuzz-replay-%)

$(FUZZ_BUILD)/fuzz_%: $(call objects,tests/fuzz/fuzz_%.c $(FUZZ_SUPPORT)) $(ARCHIVES)
	@mkdir -p $(@D)
	$(link) $(FUZZ_ENGINE)

$(FUZZ_BUILD)/seeds: tests/fuzz/seeds.py tests/e2e/harness/wire.py
	@rm -rf $@ && PYTHONPATH=tests/e2e/harness /usr/bin/python3 -B $< $@

fuzz-replay-%: $(FUZZ_BUILD)/fuzz_% $(FUZZ_BUILD)/seeds
	@$< $$(find tests/fuzz/corpus $(FUZZ_BUILD)/seeds -path '*/$*/*')

fuzz-run-%: $(FUZZ_BUILD)/fuzz_% $(FUZZ_BUILD)/seeds
	@mkdir -p $<.corpus
	@$< -max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=$<. $<.corpus \
		$$(find tests/fuzz/corpus $(FUZZ_BUILD)/seeds -name $*) >$<.log 2>&1 || \
		{ tail -n 60 $<.log; exit 1; }
	@echo "$*: $$(tail -n 1 $<.log)"
