"""tools/setup and plain `make`, with stand-ins for the package tools."""

import os
import re

import pytest

from harness import CHECKOUT

SETUP = CHECKOUT / "tools/setup"
DEBIAN_12 = 'ID=debian\nVERSION_ID="12"\n'
ROCKY_9 = 'ID="rocky"\nID_LIKE="rhel centos fedora"\nVERSION_ID="9.4"\n'


def posing_as(native, release):
    native.write(native.path("os-release"), release)
    return {"PATH": f"{native.directory}:{os.defpath}", "OS_RELEASE": native.path("os-release")}


def stand_in(native, name, script):
    native.write(native.path(name), f"#!/bin/sh\n{script}\n", mode=0o755)
    return native.path(name)


@pytest.fixture
def set_up(native):
    def run(release, missing, *groups):
        """Returns the output, in which apt-get and dnf show their arguments."""
        env = posing_as(native, release)
        needed = native.run([SETUP, "--list", "test"], env=env).stdout.split()
        installed = " ".join(set(needed) - set(missing))
        stand_in(native, "dpkg-query", f"printf 'installed %s\\n' {installed}")
        stand_in(native, "rpm", f"printf '%s\\n' {installed}")
        stand_in(native, "sudo", 'exec "$@"')
        for tool in "apt-get", "dnf":
            stand_in(native, tool, f'echo "ran {tool} $*"')
        return native.run([SETUP, *groups], env=env).stdout
    return run


@pytest.mark.parametrize("release, tool, package", [
    (DEBIAN_12, "apt-get", "fio"),
    ('ID=debian\nVERSION_ID="13"\n', "apt-get", "libelf1t64"),
    ('ID=ubuntu\nID_LIKE=debian\nVERSION_ID="22.04"\n', "apt-get", "pkg-config"),
    (ROCKY_9, "dnf", "rdma-core-devel"),
], ids=["debian-12", "debian-13", "ubuntu", "rhel"])
def test_it_announces_and_installs_only_what_the_job_lacks(set_up, release, tool, package):
    lines = set_up(release, [package, "xfsprogs"], "demo").splitlines()
    assert lines[0] == f"setup: installing with {tool}: {package}"
    assert lines[-1].startswith(f"ran {tool}") and lines[-1].endswith(f" {package}")


def test_it_is_silent_when_nothing_is_missing(set_up):
    assert set_up(DEBIAN_12, [], "test") == ""


@pytest.mark.parametrize("release", ["ID=fedora\nVERSION_ID=41\n", 'ID=debian\nVERSION_ID="11"\n'])
def test_it_only_lists_on_another_system(set_up, release):
    output = set_up(release, ["fio"], "demo")
    assert "fio" in output.split() and "ran " not in output


def test_the_rpm_spec_asks_for_the_libraries_that_it_installs_on_rhel(native):
    listing = native.run([SETUP, "--list", "build", "lab"], env=posing_as(native, ROCKY_9))
    assert "nothing like qemu-system-x86" in listing.stderr
    spec = (CHECKOUT / "tools/package/rdma-nbd.spec").read_text()
    libraries = {name for name in listing.stdout.split() if re.search("-dev(el)?$", name)}
    assert libraries - {"glibc-devel", "libcmocka-devel"} == set(
        re.findall(r"^BuildRequires: +(\S+-devel)", spec, re.M))


def refusal_of_make(native, pkg_config):
    process = native.run(["make", "-C", CHECKOUT, f"BUILD={native.path('build')}",
                          f"PKG_CONFIG={stand_in(native, 'pkg-config', pkg_config)}"],
                         env=posing_as(native, DEBIAN_12) | {"PATH": os.defpath}, check=False)
    assert process.status != 0
    return process.stderr


def test_make_names_a_missing_package(native):
    refusal = refusal_of_make(native, '[ "$2" != liburing ]')
    assert "liburing-dev" in refusal and "libssl-dev" not in refusal


def test_make_names_what_is_too_old(native):
    refusal = refusal_of_make(native, 'case "$*" in "--modversion json-c") echo 0.9 ;; '
                                      '*) exec pkg-config "$@" ;; esac')
    assert re.findall("needs (.*);", refusal) == ["json-c 0.14 or later, and this is 0.9"]


@pytest.mark.parametrize("header, status", [("#define IORING_FEAT_RSRC_TAGS 1024\n", 0), ("", 1)])
def test_liburing_2_1_is_told_from_2_0_whose_number_it_gives(native, header, status):
    native.run(["mkdir", native.path("liburing")])
    native.write(native.path("liburing/io_uring.h"), header)
    native.write(native.path("liburing.pc"),
                 f"Name: x\nDescription: x\nVersion: 2.0\nCflags: -I{native.directory}\n")
    assert native.run([SETUP, "--require", "liburing"], check=False,
                      env={"PKG_CONFIG_PATH": native.directory}).status == status
