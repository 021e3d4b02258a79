"""The commands of docs/moving.md, as written, under a mounted disk."""

import json
import re

import pytest

from harness import MiB, because
from harness.manual import blocks

pytestmark = pytest.mark.soak

PAGE = "docs/moving.md"
PRIVATE = "/srv", "/var/lib/rdma-nbd", "/run/rdma-nbd"


class Host:
    """A server with directories of its own, in their default places."""

    def __init__(self, guest, root):
        self.guest, self.root = guest, root
        mounts = "".join(f"mkdir -pm700 {self.root}{place}; mount --mkdir --bind "
                         f"{self.root}{place} {place}; " for place in PRIVATE)
        self.server = guest.start_server(
            "spare=memory:1M", state_dir=None, control=None, env={"RDMA_NBD_RUNTIME_DIR": ""},
            wrapper=["unshare", "--mount", "sh", "-ec", mounts + 'exec "$@"', "sh"])

    def run(self, commands, check=True):
        path = f"{self.guest.directory}:{self.guest.binaries}"
        return self.guest.run(
            ["nsenter", "--mount", "--target", str(self.server.pid), "sh", "-ec",
             f"export PATH={path}:$PATH RDMA_NBD_RUNTIME_DIR=\n{commands}"], check=check)


class MountedDisk:
    def __init__(self, guest, root):
        self.guest, self.host = guest, Host(guest, root)
        added = self.host.run("rdma-nbd-server add vm=/srv/vm.img --size 32M --json")
        self.id = json.loads(added.stdout)["id"]
        self.client = guest.start_client(self.host.server, export="vm", command="attach")
        guest.mkfs(self.client.device)
        self.place = guest.mount(self.client.device)
        self.load = guest.start_load(f"{self.place}/file", size=4 * MiB)
        self.load.wait_for_progress()

    def check(self, image):
        self.load.wait_for_progress()
        self.load.stop()
        self.guest.unmount(self.place)
        self.client.stop()
        self.guest.fsck(image)


@pytest.mark.parametrize("heading", ["While it is in use", "To another disk"])
def test_a_mounted_disk_moves_to_another_disk(guest, heading):
    disk = MountedDisk(guest, guest.filesystem())
    disk.host.run("mkdir /srv/big\n" + blocks(PAGE, heading, ID=disk.id)[0])
    disk.check(f"{disk.host.root}/srv/big/vm.img")


def test_a_mounted_disk_moves_to_another_server_and_never_returns_to_the_old_copy(guest):
    storage = guest.filesystem()
    new, disk = Host(guest, f"{storage}/new"), MountedDisk(guest, f"{storage}/old")
    old, client = disk.host, disk.client
    guest.write(guest.path("ssh"), '#!/bin/sh\nhost=$1; shift\n'
                'exec nsenter --mount --target "$host" sh -c "$*"\n', mode=0o755)
    on_client, on_server = blocks(
        PAGE, "To another server", ID=disk.id, NEW_HOST=str(new.server.pid),
        NEW_ADDRESS=new.server.address, OLD_ADDRESS=old.server.address)
    guest.run(f"PATH={guest.binaries}:$PATH; {on_client.strip()} "
              f"--control {client.options['control']}")
    old.run(on_server)
    disk.load.wait_for_progress()

    refusal = old.run("rdma-nbd-server add vm=/srv/vm.img", check=False).stderr
    note = re.search(r"left behind.* remove (\S+)$", refusal)[1]
    old.run(f"rm {note}; rdma-nbd-server add vm=/srv/vm.img")
    client.control("set", add_target=old.server.address, remove_target=new.server.address)
    client.wait_for(lambda: because("stale-history") in (client.status()["reason"] or ""),
                    "the old server's refusal")
    client.control("set", add_target=new.server.address, remove_target=old.server.address)
    disk.check(f"{new.root}/srv/vm.img")
