"""tools/setup and plain `make`, with stand-ins for the package tools."""

import os

import pytest

from harness import CHECKOUT

SETUP = CHECKOUT / "tools/setup"
DEBIAN_12 = 'ID=debian\nVERSION_ID="12"\n'


@pytest.fixture
def set_up(native):
    def run(release, missing, *groups):
        """Returns the output, in which apt-get shows its arguments."""
        installed = set(native.run([SETUP, "--list", "test"]).stdout.split()) - set(missing)
        scripts = {"dpkg-query": "printf 'installed %s\\n' " + " ".join(installed),
                   "apt-get": 'echo "ran apt-get $*"', "sudo": 'exec "$@"'}
        for name, script in scripts.items():
            native.write(native.path(name), f"#!/bin/sh\n{script}\n", mode=0o755)
        native.write(native.path("os-release"), release)
        return native.run([SETUP, *groups], env={"PATH": f"{native.directory}:{os.defpath}",
                                                 "OS_RELEASE": native.path("os-release")}).stdout
    return run


def test_it_announces_and_installs_only_what_the_job_lacks(set_up):
    lines = set_up(DEBIAN_12, ["fio", "xfsprogs"], "demo").splitlines()
    assert lines[0] == "setup: installing with apt-get: fio"
    assert lines[-1].startswith("ran apt-get") and lines[-1].endswith("recommends fio")


def test_it_is_silent_when_nothing_is_missing(set_up):
    assert set_up(DEBIAN_12, [], "test") == ""


@pytest.mark.parametrize("release", ["ID=fedora\nVERSION_ID=41\n", 'ID=debian\nVERSION_ID="13"\n'])
def test_it_only_lists_on_another_system(set_up, release):
    output = set_up(release, ["fio"], "demo")
    assert "fio" in output.split() and "ran apt-get" not in output


def test_make_names_a_missing_package(native):
    native.write(native.path("pkg-config"), '#!/bin/sh\n[ "$2" != liburing ]\n', mode=0o755)
    process = native.run(["make", "-C", CHECKOUT, f"BUILD={native.path('build')}",
                          f"PKG_CONFIG={native.path('pkg-config')}"], check=False)
    assert process.status != 0
    assert "liburing-dev" in process.stderr and "libssl-dev" not in process.stderr
