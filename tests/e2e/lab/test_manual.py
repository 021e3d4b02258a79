"""The commands of the README and the recipes, as written."""

import re
import subprocess

import pytest

from harness import MiB, because, pattern
from harness.manual import blocks
from harness.node import CHECKOUT
from labkit import wait_for

RECIPES = "docs/recipes.md"


def shell(guest, commands, binaries=None):
    """With what the commands do not name in its default place."""
    return (f"set -e; export PATH={binaries or guest.binaries}:$PATH; cd {guest.directory}\n"
            f"{commands}")


@pytest.fixture
def site(guest):
    """A guest whose default key and state are the test's own."""
    for directory in "/etc/rdma-nbd", "/var/lib/rdma-nbd":
        guest.run(["mount", "--mkdir", "-t", "tmpfs", "tmpfs", directory])
        guest.hold(directory, ["umount", "--lazy", directory])
    return guest


@pytest.fixture
def servers(site):
    """Two, at the default key, and their addresses for HOST1 and HOST2."""
    site.write("/etc/rdma-nbd/key.psk", site.trial.key_line, mode=0o600)
    both = [site.start_server("disk=" + site.image(32 * MiB, name)) for name in ("one", "two")]
    return both, {"HOST1": both[0].address, "HOST2": both[1].address}


def stop(guest, pidfile):
    guest.os("kill", int(guest.read_text(pidfile)), 15)
    wait_for(lambda: not guest.exists(pidfile), "the client to end")


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """Where `make install` has put a fresh clone, which is gone by now."""
    tmp_path = tmp_path_factory.mktemp("install")
    clone, prefix = tmp_path / "clone", tmp_path / "prefix"
    subprocess.run(["git", "clone", "-q", CHECKOUT, clone], check=True)
    subprocess.run(["make", "-sj2", "install", f"PREFIX={prefix}", "CFLAGS=-O0"], cwd=clone,
                   check=True)
    subprocess.run(["rm", "-rf", clone], check=True)
    return prefix


def test_the_readme_works_with_programs_installed_from_a_fresh_clone(prefix, site):
    guest = site
    export, use, over_tcp = blocks("README.md", "Use", HOST=guest.address)

    def start(commands, ready):
        process = guest.spawn(shell(guest, "exec " + commands, prefix / "sbin"))
        wait_for(lambda: ready in process.log or not process.running, ready)
        assert process.running, repr(process)
        return process

    def finish(*processes):
        for process in processes:
            process.signal(15)
            process.check()

    server = start(export, "listening on")
    guest.run(shell(guest, use, prefix / "sbin"))
    guest.load("/mnt/file", size=4 * MiB)
    guest.run("umount /mnt && nbd-client -d /dev/nbd0")
    stop(guest, "/run/disk.pid")

    attach = re.search(r"rdma-nbd-client attach .*", server.log)[0]
    device = guest.run(shell(guest, attach, prefix / "sbin")).stdout.strip()
    guest.run([guest.client_binary, "detach", device])
    finish(server)
    guest.fsck(guest.path("disk.img"))

    export, serve = over_tcp.splitlines()
    server, client = start(export, "listening on"), start(serve, "serving nbd+unix")
    size = guest.run(["nbdinfo", "--size", f"nbd+unix:///?socket={guest.path('disk.sock')}"])
    assert int(size.stdout) == 1024 * MiB
    finish(client, server)


def detach(site, *names):
    for name in names:
        site.run([site.client_binary, "detach", f"/dev/disk/by-id/rdma-nbd-{name}"])


def test_a_mirror_survives_the_loss_of_a_server_and_is_mended(site, servers):
    (_, second), addresses = servers
    create, mend = blocks(RECIPES, "A mirror over two servers", **addresses)
    site.run("modprobe raid1")
    site.run(shell(site, create))
    wait_for(lambda: site.read_text("/sys/block/md0/md/sync_action") == "idle\n", "the first sync")
    load = site.start_load("/dev/md0", size=4 * MiB)

    second.kill()
    wait_for(lambda: "[U_]" in site.read_text("/proc/mdstat"), "md to drop the disk")
    load.wait_for_progress()
    load.stop()

    second.start()
    site.run(shell(site, mend))
    wait_for(lambda: "[UU]" in site.read_text("/proc/mdstat"), "the mirror to be whole")
    start = 512 * int(site.read_text("/sys/block/md0/md/rd0/offset"))
    site.run("mdadm --stop /dev/md0")
    detach(site, "left", "right")
    halves = [site.read(site.path(name), start, 4 * MiB) for name in ("one", "two")]
    assert halves[0] == halves[1] != bytes(4 * MiB)


def test_lvm_stripes_over_two_servers(site, servers):
    both, addresses = servers
    site.run(shell(site, blocks(RECIPES, "Striping with LVM", **addresses)[0]))
    site.load("/dev/mapper/remote-wide", size=4 * MiB)
    site.run("vgchange --activate n remote")
    detach(site, "one", "two")
    for server in both:
        assert server.status()["exports"][0]["counters"]["written_bytes"] >= 2 * MiB


def test_a_qemu_disk_is_handed_over_between_two_clients(site, servers):
    (server, _), addresses = servers
    two_writers, one_writer = (
        f"{block.strip()} --control {server.options['control']}"
        for block in blocks(RECIPES, "Live migration"))

    def qemu(socket, command):
        site.run(["qemu-io", "-f", "raw", f"nbd+unix:///?socket={socket}", "-c", command])

    site.run(shell(site, blocks(RECIPES, "A qemu guest's disk", **addresses)[0]))
    qemu("/run/vm.sock", "write -P 1 0 64k")
    site.run(shell(site, two_writers))
    new = site.start_client(server)
    qemu("/run/vm.sock", "write -P 2 0 32k")
    stop(site, "/run/vm.pid")
    site.run(shell(site, one_writer))
    qemu(new.socket, "write -P 3 0 4k")

    assert site.read(site.path("one"), 0, 65536) == b"\3" * 4096 + b"\2" * 28672 + b"\1" * 32768
    late = site.run([site.client_binary, "serve", server.address, "--run", "true"], check=False)
    assert because("lease-held") in late.stderr


def test_many_clients_read_one_image(site):
    site.image(name="golden.img", data=pattern(MiB))
    server = site.spawn(shell(site, "exec " + blocks(RECIPES, "Many readers of one image")[0]))
    wait_for(lambda: "listening on" in server.log, "the server")
    clients = [site.start_client(site.address, key=None) for _ in range(4)]
    for client in clients:
        disk = client.connect()
        assert disk.is_read_only() and disk.pread(65536, 4096) == pattern(MiB)[4096:4096 + 65536]
    for client in clients:
        client.stop()
    server.signal(15)
    server.check()
