"""What the tests of failures share."""

import json
import os
import shutil
import subprocess

import pytest

from .block_disk import UBLK
from .checks import assert_explains, nbd_error
from .node import CHECKOUT

FAULTS = int(os.environ.get("RDMA_NBD_SOAK_FAULTS") or 200)
SEED = int(os.environ.get("RDMA_NBD_SOAK_SEED") or 1)
DATA_PATHS = ["staged", "one-sided"]
# For a slow test with the fixture `front_end`.
ublk_in_soak = pytest.mark.parametrize(
    "front_end", [{}, pytest.param(UBLK, marks=pytest.mark.soak)], ids=["nbd", "ublk"])
# For a slow test with the fixture `data_path`.
one_sided_in_soak = pytest.mark.parametrize(
    "data_path", ["staged", pytest.param("one-sided", marks=pytest.mark.soak)])


def short_and_long(name, short, long):
    """Runs a test with one value in `make test`, and with the other in `make soak`."""
    return pytest.mark.parametrize(name, [short, pytest.param(long, marks=pytest.mark.soak)])


def assert_fails_for_good(client, disk, *words):
    """All I/O fails, the log says why in those words, and the client then exits with 1."""
    for request in (disk.flush, lambda: disk.pread(512, 0), lambda: disk.pwrite(b"x" * 512, 0)):
        with nbd_error("EIO"):
            request()
    client.wait_for_log("I/O fails from now on")
    assert_explains(next(line for line in client.log.splitlines() if "from now on" in line), *words)
    client.stop(status=1)


def paths_up(client):
    """For each target, whether its path is up."""
    return [path["state"] == "up" for path in client.status()["paths"]]


def wait_for_paths(client, *expected):
    client.wait_for(lambda: paths_up(client) == list(expected), f"the paths to be {expected}")


def state_files(program):
    """Those of its exports or its lease."""
    directory = program.options["state_dir"]
    return [f"{directory}/{name}" for name in program.node.os("listdir", directory)
            if not name.startswith("socket-")]


def fake_a_reboot(server):
    """Makes the state of a server that is not running look like that of an earlier boot."""
    for path in state_files(server):
        if path.endswith(".json"):
            state = json.loads(server.node.read_text(path))
            state["boot"] = state["boot"][::-1]
            server.node.write(path, json.dumps(state))


def build_mutant(directory, *changes):
    """Builds the programs with each (file, old, new) replaced. Returns their directory."""
    for part in "common", "server", "client", "tools", "tests", "build/obj":
        shutil.copytree(CHECKOUT / part, directory / part)
    shutil.copy2(CHECKOUT / "Makefile", directory)
    for file, old, new in changes:
        source = (directory / file).read_text()
        assert source.count(old) == 1, f"{file} has changed; update this mutation"
        (directory / file).write_text(source.replace(old, new))
    subprocess.run(["make", "--silent", "-C", directory, "VARIANT=", "all"], check=True)
    return str(directory / "build/bin")


def build_without_true_addresses(directory):
    """Its regions count from 0, and lie where the kernel puts them, as in release 0.1.0."""
    return build_mutant(
        directory,
        ("common/link/rdma/pd.c", "address = (uintptr_t)base;",
         "address = uses & RDMA_USE_MESSAGES ? (uintptr_t)base : 0;"),
        ("common/base/pages.c", "map_at_random(size, alignment, PROT_READ | PROT_WRITE);",
         "pages_map(size);"))
