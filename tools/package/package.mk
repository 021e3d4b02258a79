PREFIX ?= /usr/local
SBINDIR ?= $(PREFIX)/sbin
DATADIR ?= $(PREFIX)/share
UNITDIR ?= $(PREFIX)/lib/systemd/system
UDEVDIR ?= $(PREFIX)/lib/udev/rules.d

PROGRAM_NAMES := rdma-nbd-server rdma-nbd-client
UNITS := $(notdir $(wildcard tools/package/*.service tools/package/*.timer))
COMPLETION_DIR = $(DATADIR)/bash-completion/completions

.PHONY: install uninstall deb

$(BUILD)/man/%.8: docs/man/%.8.in $(BUILD)/bin/% tools/package/manpage
	@mkdir -p $(@D)
	tools/package/manpage $< $(BUILD)/bin/$* >$@.new && mv $@.new $@

# install(1) replaces a file and does not write into it, so running programs are not disturbed.
install: $(PROGRAMS) $(PROGRAM_NAMES:%=$(BUILD)/man/%.8)
	install -D -t '$(DESTDIR)$(SBINDIR)' $(PROGRAMS)
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/man/man8' $(PROGRAM_NAMES:%=$(BUILD)/man/%.8)
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/man/man5' docs/man/rdma-nbd.conf.5
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/doc/rdma-nbd' README.md
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/doc/rdma-nbd/docs' $(wildcard docs/*.md docs/*.svg)
	install -D -t '$(DESTDIR)$(DATADIR)/rdma-nbd' tools/package/write-metrics
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/rdma-nbd' tools/package/alerts.yml
	install -Dm644 -t '$(DESTDIR)$(UDEVDIR)' tools/package/61-rdma-nbd.rules
	set -e; for name in $(PROGRAM_NAMES); do \
		install -Dm644 tools/package/completion.bash '$(DESTDIR)$(COMPLETION_DIR)'/$$name; done
	set -e; for unit in $(UNITS); do \
		sed -e 's|@SBINDIR@|$(SBINDIR)|' -e 's|@DATADIR@|$(DATADIR)|' \
			-e '/@HARDENING@/{r tools/package/hardening.conf' -e 'd}' \
			tools/package/$$unit | install -Dm644 /dev/stdin '$(DESTDIR)$(UNITDIR)'/$$unit; done

uninstall:
	rm -f $(foreach name,$(PROGRAM_NAMES),'$(DESTDIR)$(SBINDIR)/$(name)' \
		'$(DESTDIR)$(DATADIR)/man/man8/$(name).8' '$(DESTDIR)$(COMPLETION_DIR)/$(name)')
	rm -f $(UNITS:%='$(DESTDIR)$(UNITDIR)/%') '$(DESTDIR)$(UDEVDIR)/61-rdma-nbd.rules' \
		'$(DESTDIR)$(DATADIR)/man/man5/rdma-nbd.conf.5'
	rm -rf '$(DESTDIR)$(DATADIR)/doc/rdma-nbd' '$(DESTDIR)$(DATADIR)/rdma-nbd'

deb:
	@tools/setup deb
	rm -rf build/deb build/rdma-nbd_*.deb
	$(MAKE) $(SUBMAKE_FLAGS) VARIANT= install DESTDIR=build/deb PREFIX=/usr \
		UNITDIR=/lib/systemd/system UDEVDIR=/lib/udev/rules.d
	tools/package/build-deb build/deb $(VERSION)
