PREFIX ?= /usr/local
SBINDIR ?= $(PREFIX)/sbin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
UNITDIR ?= $(PREFIX)/lib/systemd/system
UDEVDIR ?= $(PREFIX)/lib/udev/rules.d

PROGRAM_NAMES := rdma-nbd-server rdma-nbd-client
UNITS := $(notdir $(wildcard $(addprefix tools/package/*.,service socket timer)))
COMPLETION_DIR = $(DATADIR)/bash-completion/completions

.PHONY: install install-programs install-library install-dev uninstall deb rpm

$(BUILD)/man/%.8: docs/man/%.8.in $(BUILD)/bin/% tools/package/manpage
	@mkdir -p $(@D)
	tools/package/manpage $< $(BUILD)/bin/$* >$@.new && mv $@.new $@

install: install-programs install-library install-dev

# install(1) replaces a file and does not write into it, so running programs are not disturbed.
install-programs: $(PROGRAMS) $(PROGRAM_NAMES:%=$(BUILD)/man/%.8)
	install -D -t '$(DESTDIR)$(SBINDIR)' $(PROGRAMS)
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/man/man8' $(PROGRAM_NAMES:%=$(BUILD)/man/%.8)
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/man/man5' docs/man/rdma-nbd.conf.5
	set -e; for page in README.md docs/*.md; do sed -Ezf tools/package/unlink-dev.sed $$page | \
		install -Dm644 /dev/stdin '$(DESTDIR)$(DATADIR)/doc/rdma-nbd'/$$page; done
	install -D -t '$(DESTDIR)$(DATADIR)/rdma-nbd' tools/package/write-metrics tools/package/after-upgrade
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/rdma-nbd' tools/package/alerts.yml \
		tools/package/own-user.conf
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/doc/rdma-nbd/examples' tools/package/examples/*.conf
	install -Dm644 -t '$(DESTDIR)$(UDEVDIR)' tools/package/61-rdma-nbd.rules
	set -e; for name in $(PROGRAM_NAMES); do \
		install -Dm644 tools/package/completion.bash '$(DESTDIR)$(COMPLETION_DIR)'/$$name; done
	set -e; for unit in $(UNITS); do \
		sed -e 's|@SBINDIR@|$(SBINDIR)|' -e 's|@DATADIR@|$(DATADIR)|' \
			-e '/@HARDENING@/{r tools/package/hardening.conf' -e 'd}' \
			tools/package/$$unit | install -Dm644 /dev/stdin '$(DESTDIR)$(UNITDIR)'/$$unit; done

install-library: $(SHARED_LIBRARY)
	install -Dm644 -t '$(DESTDIR)$(LIBDIR)' $<
	$(if $(DESTDIR),,@tools/package/register-library '$(LIBDIR)')

install-dev:
	install -Dm644 -t '$(DESTDIR)$(INCLUDEDIR)' client/lib/rdma-nbd.h
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/man/man3' docs/man/librdma-nbd.3
	install -Dm644 -t '$(DESTDIR)$(DATADIR)/doc/librdma-nbd-dev/examples' docs/examples/*.c
	sed -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' -e 's|@VERSION@|$(VERSION)|' \
		tools/package/librdma-nbd.pc.in | \
		install -Dm644 /dev/stdin '$(DESTDIR)$(LIBDIR)/pkgconfig/librdma-nbd.pc'
	ln -sf $(SONAME) '$(DESTDIR)$(LIBDIR)/librdma-nbd.so'

uninstall:
	rm -f $(foreach name,$(SONAME) librdma-nbd.so pkgconfig/librdma-nbd.pc,'$(DESTDIR)$(LIBDIR)/$(name)') \
		'$(DESTDIR)$(INCLUDEDIR)/rdma-nbd.h' '$(DESTDIR)$(DATADIR)/man/man3/librdma-nbd.3'
	rm -f $(foreach name,$(PROGRAM_NAMES),'$(DESTDIR)$(SBINDIR)/$(name)' \
		'$(DESTDIR)$(DATADIR)/man/man8/$(name).8' '$(DESTDIR)$(COMPLETION_DIR)/$(name)')
	rm -f $(UNITS:%='$(DESTDIR)$(UNITDIR)/%') '$(DESTDIR)$(UDEVDIR)/61-rdma-nbd.rules' \
		'$(DESTDIR)$(DATADIR)/man/man5/rdma-nbd.conf.5'
	rm -rf $(foreach name,rdma-nbd doc/rdma-nbd doc/librdma-nbd-dev,'$(DESTDIR)$(DATADIR)/$(name)')

# Debian wants an address in angle brackets after the name.
MAINTAINER ?= The rdma-nbd project

DEB_MAKE = $(MAKE) $(SUBMAKE_FLAGS) VARIANT= PREFIX=/usr UNITDIR=/lib/systemd/system \
	UDEVDIR=/lib/udev/rules.d LIBDIR=/usr/lib/$$(dpkg-architecture -qDEB_HOST_MULTIARCH)

deb: export MAINTAINER := $(MAINTAINER)
deb:
	@tools/setup deb
	rm -rf build/deb build/rdma-nbd_*.deb build/librdma-nbd*.deb
	+$(DEB_MAKE) install-programs DESTDIR=build/deb/rdma-nbd
	+$(DEB_MAKE) install-library DESTDIR=build/deb/librdma-nbd0
	+$(DEB_MAKE) install-dev DESTDIR=build/deb/librdma-nbd-dev
	install -d build/deb/rdma-nbd/etc/rdma-nbd/disks
	set -e; for root in build/deb/*; do tools/package/build-deb $$root '$(VERSION)' build; done

# RPMBUILD_FLAGS holds further arguments for rpmbuild.
rpm:
	@tools/setup rpm
	rm -rf build/rpm build/*.rpm
	tools/package/build-rpm '$(VERSION)' build $(RPMBUILD_FLAGS)
