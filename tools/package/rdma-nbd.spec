# For RHEL 9 and its rebuilds. `make rpm` fills in the version, and packs the source.
%{!?_unitdir: %global _unitdir /usr/lib/systemd/system}
%{!?_udevrulesdir: %global _udevrulesdir /usr/lib/udev/rules.d}
%global settings VERSION=%{version} PREFIX=%{_prefix} SBINDIR=%{_sbindir} LIBDIR=%{_libdir} UNITDIR=%{_unitdir} UDEVDIR=%{_udevrulesdir}
# The programs are tested without link-time optimisation.
%global _lto_cflags %{nil}

Name:           rdma-nbd
Version:        @VERSION@
Release:        1%{?dist}
Summary:        Block devices over RDMA
# rpm needs this field. The source names no licence, and this is SPDX's word for that.
License:        NOASSERTION
Source0:        rdma-nbd-%{version}.tar.gz

BuildRequires:  gcc >= 11
BuildRequires:  json-c-devel >= 0.14
BuildRequires:  libaio-devel
BuildRequires:  libnl3-devel
BuildRequires:  liburing-devel >= 2.1
BuildRequires:  make
BuildRequires:  openssl-devel >= 1:3.0
BuildRequires:  pkgconf-pkg-config
BuildRequires:  rdma-core-devel >= 39
BuildRequires:  systemd-devel >= 249
Requires:       findutils
Requires:       kmod
Requires:       util-linux
Recommends:     rdma-core
Suggests:       nbd

%description
Exports files and block devices from one host and attaches them on another,
over InfiniBand, RoCE or iWARP. A server restart or a pulled cable pauses I/O
and does not fail it.

%package -n librdma-nbd
Summary:        Block storage over RDMA - client library

%description -n librdma-nbd
Lets a program read and write the exports of rdma-nbd-server, with no kernel
device in between.

%package -n librdma-nbd-devel
Summary:        Block storage over RDMA - development files
Requires:       librdma-nbd%{?_isa} = %{version}-%{release}

%description -n librdma-nbd-devel
The header, manual and examples for programs that read and write the exports
of rdma-nbd-server through librdma-nbd.

%prep
%setup -q

%build
%set_build_flags
%make_build %{settings}

%install
%make_install %{settings}
install -d %{buildroot}%{_sysconfdir}/rdma-nbd/disks
# rpm looks only into executable files for what they provide and require.
chmod 755 %{buildroot}%{_libdir}/librdma-nbd.so.0
mv %{buildroot}%{_datadir}/doc/librdma-nbd-dev %{buildroot}%{_datadir}/doc/librdma-nbd-devel

# Not systemd's macros, which would stop a server that other hosts' file systems depend on, and
# restart one that has a memory export. Nothing is started either.
%post
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	udevadm control --reload
	[ "$1" = 1 ] || %{_datadir}/rdma-nbd/after-upgrade
fi || :

%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ] &&
	systemctl --quiet is-active rdma-nbd-server 'rdma-nbd-disk@*' 'rdma-nbd-serve@*'; then
	echo "rdma-nbd: running servers and disks go on until you stop them with systemctl"
fi

%postun
[ "$1" != 0 ] || [ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%files
%dir %{_sysconfdir}/rdma-nbd
%dir %{_sysconfdir}/rdma-nbd/disks
%{_sbindir}/rdma-nbd-*
%{_unitdir}/rdma-nbd-*
%{_udevrulesdir}/61-rdma-nbd.rules
%{_datadir}/rdma-nbd
%{_datadir}/bash-completion/completions/rdma-nbd-*
%{_mandir}/man[58]/rdma-nbd*
%doc %{_datadir}/doc/rdma-nbd

%files -n librdma-nbd
%{_libdir}/librdma-nbd.so.0

%files -n librdma-nbd-devel
%{_includedir}/rdma-nbd.h
%{_libdir}/librdma-nbd.so
%{_libdir}/pkgconfig/librdma-nbd.pc
%{_mandir}/man3/librdma-nbd.3*
%doc %{_datadir}/doc/librdma-nbd-devel
