# What the tests of the library run.
.PHONY: library-test-tools
library-test-tools: $(BUILD)/tests/exercise_library $(BUILD)/tests/unload_library $(FIO_ENGINE)

$(BUILD)/tests/exercise_library: $(call objects,$(addprefix tests/library/,support.c io.c life.c)) \
		$(SHARED_LIBRARY)
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(ALL_LDFLAGS) -Wl,-rpath,'$$ORIGIN/../lib' -o $@ $^

$(BUILD)/tests/unload_library: $(call objects,tests/library/unload.c)
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(ALL_LDFLAGS) -o $@ $^
