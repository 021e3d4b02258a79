"""The Debian and RPM packages as files. lab/test_services.py installs and runs the former."""

import re
import subprocess

import pytest

from harness import CHECKOUT
from harness.install import output

# At the pace of -O0, and without the flags of the make that runs the tests.
MAKE = ["env", "-u", "MAKEFLAGS", "make", "-s", "CFLAGS=-O0"]
EXAMPLES = CHECKOUT / "tools/package/examples"


def test_another_version_is_compiled_anew_and_the_same_is_not(tmp_path):
    target = tmp_path / "obj/common/json/report.o"

    def build(version):
        output(*MAKE, "-C", CHECKOUT, f"BUILD={tmp_path}", f"VERSION={version}", target)
        assert f"{version}\0".encode() in target.read_bytes()
        return target.stat().st_mtime_ns

    assert build("7.1.1") != build("7.2.2") == build("7.2.2")


def uncommented(example):
    return re.sub(r"^#(?=\S)", "", (EXAMPLES / example).read_text(), flags=re.M)


def test_every_line_of_the_sample_configs_is_valid(native):
    server, disk = native.path("server.conf"), native.path("disk.conf")
    native.write(server, uncommented("server.conf").replace("/srv", native.directory)
                 .replace("/dev/vg0/vm", native.image(4096)))
    native.write(disk, uncommented("disk.conf"))
    check = ["--check", "--key", native.key, "--state-dir", native.directory, "--config"]
    assert "read-only" in native.run([native.server_binary, "run", *check, server]).stdout
    assert "30m" in native.run([native.client_binary, "attach", *check, disk]).stdout


@pytest.fixture
def clone(tmp_path):
    output("git", "clone", "-q", CHECKOUT, tmp_path / "clone")
    return tmp_path / "clone"


def assert_has_version(root, version):
    for program in "rdma-nbd-server", "rdma-nbd-client":
        assert output(root / "usr/sbin" / program, "--version") == f"{program} {version}\n"
    library, = root.rglob("librdma-nbd.so.0")
    assert f"{version}\0".encode() in library.read_bytes()
    assert (root / "usr/share/doc/rdma-nbd/examples/server.conf").exists()


@pytest.mark.soak
def test_the_debs_have_their_version_and_lintian_misses_only_an_address(clone, tmp_path):
    output(*MAKE, "-C", clone)
    output(*MAKE, "-C", clone, "deb", "VERSION=7.2.2")
    packages = list(clone.glob("build/*_7.2.2_*.deb"))
    assert len(packages) == 3
    for package in packages:
        output("dpkg-deb", "--extract", package, tmp_path / "root")
    assert_has_version(tmp_path / "root", "7.2.2")
    report = subprocess.run(["lintian", *packages], capture_output=True, text=True).stdout
    assert set(re.findall(r"^E: \S+ (\S+)", report, re.M)) == {"malformed-contact"}, report


@pytest.mark.soak
def test_the_rpms_hold_what_make_installs_and_name_their_libraries(clone, tmp_path):
    output(*MAKE, "-C", clone, "rpm", "VERSION=7.2.2")
    packages = {path.name.split("-7.2.2-")[0]: path for path in clone.glob("build/*.rpm")
                if not re.search(r"\.src\.|-debug", path.name)}
    assert set(packages) == {"rdma-nbd", "librdma-nbd", "librdma-nbd-devel"}
    # rpmbuild itself fails on a file that is installed and not packed.
    root = tmp_path / "root"
    output("rpm", "--root", root, "--install", "--nodeps", "--noscripts", *packages.values())
    assert_has_version(root, "7.2.2")
    unit = (root / "usr/lib/systemd/system/rdma-nbd-server.service").read_text()
    assert "ExecStart=/usr/sbin/rdma-nbd-server " in unit

    def query(option, name):
        return output("rpm", "--query", option, "--package", packages[name])

    assert "liburing.so.2" in query("--requires", "rdma-nbd")
    assert "findutils" in query("--requires", "rdma-nbd"), "the udev rule runs find"
    assert "librdma-nbd.so.0(RDMA_NBD_0.1)" in query("--provides", "librdma-nbd")
    assert "libibverbs.so.1" in query("--requires", "librdma-nbd")
    script, = re.findall(r"/usr/share/\S+", query("--scripts", "rdma-nbd"))
    assert (root / script[1:]).stat().st_mode & 0o111
