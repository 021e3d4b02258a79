# The deterministic simulation; see docs/dev/testing.md.
SIM := $(BUILD)/tests/sim/simulate
SIM_OBJECTS := $(call objects,$(call sources,tests/sim) tests/sim/main.c)
# tests/sim/world/memory.c stands in for these.
SIM_WRAPPED := allocate free pages_map pages_map_at_random pages_unmap clock_now log_line \
	log_limit_admits
SIM_LINK = $(link) $(SIM_WRAPPED:%=-Wl,--wrap=%)
SEEDS ?= 2000
SOAK_SEEDS ?= 100000
FIRST_SEED ?= 1

.PHONY: sim sim-mutants

$(SIM): $(SIM_OBJECTS) $(ARCHIVES)
	@mkdir -p $(@D)
	$(SIM_LINK)

sim: $(SIM)
	$(SIM) run --first $(FIRST_SEED) --count $(SEEDS)

# A mutant is the simulation with one safeguard taken out of a copy of one source file. Each has the
# file, the edit, and the promise that the simulation must then report as broken.
MUTANT_client-fence := client/session/path.c 2
EDIT_client-fence := s/if (!client_conn_was_up(closed))/if (true)/
MUTANT_server-fence := server/session/session.c 2
EDIT_server-fence := s/close_generation(session, fence->generation)/(& || true)/
MUTANT_takeover-fence := server/export/session_table.c 2
EDIT_takeover-fence := s/are_gone = false;/;/
MUTANT_fua := client/session/io_queue.c 1
EDIT_fua := s/: op->flags & DISK_FUA)/: 0)/
MUTANT_power-loss := server/export/state.c 4
EDIT_power-loss := s/!state->is_clean && !id_equal(&state->boot, boot)/false/
MUTANT_failed-sync := server/export/state.c 4
EDIT_failed-sync := /^static void void_leases/,/^}/s/state->writers.count = 0;//
MUTANT_lease := server/session/lease.c [35]
EDIT_lease := s/i < table->count && !terms->is_takeover/false/
MUTANT_other-branch := server/export/state.c 4
EDIT_other-branch := s/return !id_is_set(&checkpoint->branch);/return true;/
MUTANT_earlier-checkpoint := server/export/state.c 4
EDIT_earlier-checkpoint := s/checkpoint->serial <= state->branches\[i\].serial/true/
MUTANT_refused-takeover := server/session/lease.c 3
EDIT_refused-takeover := s/if (lease->is_confirmed)/if (false)/
MUTANT_partial-takeover := server/session/lease.c [24]
EDIT_partial-takeover := s/terms->is_takeover || count/count/
MUTANT_two-disks := client/session/resume.c 4
EDIT_two-disks := s/= path_count > 1/= false/
MUTANT_limited-grants := server/pins/pins.c 6
EDIT_limited-grants := s/ && pins->needs_cpu == NULL//
MUTANT_trim-recall := server/pins/pins.c 1
EDIT_trim-recall := s/wait->is_waiting = atomic_load(&pins->is_active)/false/
MUTANT_whole-folios := server/pins/pins.c 1
EDIT_whole-folios := s/pinning->folio_bytes/1/
MUTANT_pin-under-trim := server/pins/pins.c 1
EDIT_pin-under-trim := s/return is_clear;/return true;/
MUTANT_early-answer := server/pins/pins.c [14]
EDIT_early-answer := s/!atomic_load(&pins->is_active) || /true || /
MUTANT_dropped-writes := server/pins/pins.c 4
EDIT_dropped-writes := s/pins->has_unsure_writes = may_have_been_opened(pins);/;/
MUTANT_early-return := client/session/conn.c 6
EDIT_early-return := s/recalls ? conn->attached_count : 0/0/
MUTANT_memory-pressure := server/pins/pins.c 7
EDIT_memory-pressure := s/pin_budget_shed(budget);/;/
MUTANT_contents := client/session/resume.c 4
EDIT_contents := s/reads->different_count > 0/false/
MUTANT_lost-record := client/session/resume.c 4
EDIT_lost-record := s/run != check->record->run + 1/true/
MUTANT_other-writer := client/session/resume.c 3
EDIT_other-writer := s/mark > record->writer_mark/false/
MUTANT_write-in-flight := client/session/samples.c 3
EDIT_write-in-flight := s/!may_be_overwritten(sample, samples->table)/true/
MUTANT_killed-write := client/session/samples.c 3
EDIT_killed-write := s/is_known(sample) && may_be_overwritten(sample, table)/false/
MUTANT_overlapping-writes := client/session/samples.c 3
EDIT_overlapping-writes := s/changed <= request->sent/true/
MUTANT_reader-fence := server/session/session.c 5
EDIT_reader-fence := s/session->info.excludes_writers && newcomer->is_writer/false/
MUTANT_missed-writer := server/export/session_table.c 5
EDIT_missed-writer := s/leases->admissions += is_admission;//
MUTANT_move-changes := server/filter/write_tracker.c 1
EDIT_move-changes := s/tracker->changes != NULL && op->offset < tracker->frontier/false/
MUTANT_move-sync := server/daemon/move.c [19]
EDIT_move-sync := s/move->new->ops->sync(move->new) < 0/false/
MUTANT_move-note := server/daemon/open.c 9
EDIT_move-note := s/err == 0 && has_moved_on(opening, history)/false/
MUTANT_config-edits := server/daemon/config.c 9
EDIT_config-edits := s/&export->settings, definition, edited/\&export->settings, definition, ~0U/
MUTANTS := client-fence server-fence takeover-fence fua power-loss failed-sync lease other-branch \
	earlier-checkpoint refused-takeover partial-takeover two-disks limited-grants trim-recall \
	whole-folios pin-under-trim early-answer dropped-writes early-return memory-pressure contents \
	lost-record other-writer write-in-flight killed-write overlapping-writes reader-fence \
	missed-writer move-changes move-sync move-note config-edits
MUTANT_DIRECTORY := $(BUILD)/obj/mutants

$(MUTANTS:%=$(MUTANT_DIRECTORY)/%.c): $(MUTANT_DIRECTORY)/%.c: $$(firstword $$(MUTANT_$$*)) tests/sim/sim.mk
	@mkdir -p $(@D)
	sed '$(EDIT_$*)' $< > $@
	@! cmp -s $< $@ || { rm $@; echo "EDIT_$* no longer fits $<; mend tests/sim/sim.mk"; exit 1; }

$(MUTANT_DIRECTORY)/%.o: $(MUTANT_DIRECTORY)/%.c
	$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -w -MMD -MP -c -o $@ $<

# The linker takes nothing from an archive that an object has defined.
$(MUTANT_DIRECTORY)/%.sim: $(MUTANT_DIRECTORY)/%.o $(SIM_OBJECTS) $(ARCHIVES)
	$(SIM_LINK)

sim-mutants: $(MUTANTS:%=sim-mutant-%)

sim-mutant-%: $(MUTANT_DIRECTORY)/%.sim
	@tests/sim/catch-mutant $< '$(lastword $(MUTANT_$*))'
