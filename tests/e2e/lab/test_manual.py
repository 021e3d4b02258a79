"""The commands of the README and the recipes, as written."""

import re
import subprocess

import pytest

from harness import MiB, Server, because, pattern
from harness.hosts import as_plain_user, verify
from harness.manual import blocks
from harness.node import CHECKOUT
from harness.strict_card import StrictCard
from labkit import wait_for

RECIPES, VMS = "docs/recipes.md", "docs/vms.md"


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
    export, attach, detach = blocks("README.md", "A block device", HOST=guest.address)
    use, undo, over_tcp = blocks("README.md", "Through nbd-client", HOST=guest.address)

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
    guest.run(shell(guest, undo, prefix / "sbin"))
    assert not guest.exists("/run/disk.pid") and not guest.exists("/sys/block/nbd0/pid")

    guest.run(shell(guest, f"{attach}touch /mnt/file\n{detach}", prefix / "sbin"))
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


@pytest.mark.soak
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


@pytest.mark.soak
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
    arrive, leave = blocks(VMS, "Live migration", **addresses)

    def qemu(socket, command):
        site.run(["qemu-io", "-f", "raw", f"nbd+unix:///?socket={socket}", "-c", command])

    site.run(shell(site, blocks(VMS, "Through an NBD socket", **addresses)[0]))
    qemu("/run/vm.sock", "write -P 1 0 64k")
    site.run(shell(site, arrive.replace("--vhost-user /run/vm.sock", "--socket /run/new.sock")))
    qemu("/run/vm.sock", "write -P 2 0 32k")
    qemu("/run/new.sock", "write -P 3 0 4k")
    site.run(shell(site, leave))

    assert site.read(site.path("one"), 0, 65536) == b"\3" * 4096 + b"\2" * 28672 + b"\1" * 32768
    late = site.run([site.client_binary, "serve", server.address, "--run", "true"], check=False)
    assert because("lease-held") in late.stderr
    site.run([site.client_binary, "stop", "/run/new.sock"])


@pytest.mark.soak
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


def on_lvm(site):
    """Returns the source, the snapshot, and the command that deletes the snapshot."""
    site.run(f"modprobe dm-snapshot; wipefs -a {site.disk}; vgcreate vg0 {site.disk}; "
             "lvcreate --yes --size 32M --name disk vg0")
    site.hold("vg0", "vgremove --yes vg0")
    return "/dev/vg0/disk", "/dev/vg0/snap", "lvremove --yes vg0/snap"


def on_xfs(site):
    site.mkfs(site.disk, "xfs")
    site.run(["mount", "--mkdir", site.disk, "/srv"])
    site.hold("/srv", "umount /srv")
    return site.image(32 * MiB, "disk.img", "/srv"), "/srv/snap.img", "rm /srv/snap.img"


@pytest.mark.soak
@pytest.mark.parametrize("heading, prepare", [("With LVM", on_lvm), ("With reflinks", on_xfs)])
def test_a_disk_in_use_is_snapshotted_backed_up_and_rolled_back(site, heading, prepare):
    source, snapshot, delete_snapshot = prepare(site)
    site.write(site.path("server.conf"), f"[export disk]\nsource = {source}\n")
    site.run(["mount", "--mkdir", "-t", "tmpfs", "tmpfs", "/backup"])
    site.hold("/backup", "umount /backup")
    server = Server(site, command="run", config=site.path("server.conf"),
                    control="/run/rdma-nbd/server-recipe.sock")
    server.options["listen"] = server.address
    site.run("mkdir -p -m 700 /run/rdma-nbd")
    server.start()
    take, roll_back = (shell(site, block) for block in blocks(RECIPES, heading))
    full, incremental, restore = (
        shell(site, block) for block in blocks(RECIPES, "Backing up a disk in use",
                                               SNAPSHOT=snapshot))

    client = site.start_client(server, command="attach")
    directory = site.filesystem(device=client.device)
    site.write(f"{directory}/first", pattern(8 * MiB))
    site.os("sync")
    load = site.start_load(f"{directory}/load", size=MiB)
    load.wait_for_progress()
    site.run(take)
    site.run(full)
    site.run(f"qemu-img compare -f raw {snapshot} /backup/full.qcow2; {delete_snapshot}")

    site.write(f"{directory}/second", pattern(4096))
    site.run(["fsfreeze", "--freeze", directory])
    site.run(take)
    site.run(["fsfreeze", "--unfreeze", directory])
    site.run(incremental)
    load.wait_for_progress()
    load.stop()
    assert site.stat("/backup/day1.qcow2").st_size < site.stat("/backup/full.qcow2").st_size / 2

    site.run(f"mv {directory}/second {directory}/third; sync")
    refused = site.run(roll_back, check=False)
    assert refused.status == 1 and "is in use" in refused.stderr
    site.unmount(directory)
    client.stop()
    site.run(roll_back)

    # The backup must not depend on the snapshot.
    site.run(delete_snapshot, check=False)
    assert not site.exists(snapshot)
    site.run(restore)
    device = client.start().device
    site.run(f"cmp /srv/restored.img {device}; rm /srv/restored.img")
    site.fsck(device)
    directory = site.mount(device)
    assert sorted(site.os("listdir", directory)) == ["first", "load", "lost+found", "second"]
    assert site.read(f"{directory}/first") == pattern(8 * MiB)


def test_each_node_keeps_its_changes_to_a_golden_image_in_overlayfs(site):
    image = site.image(16 * MiB, "golden.img")
    site.run(["mkfs.ext4", "-q", "-d", CHECKOUT / "docs/man", image])
    site.write("/etc/rdma-nbd/key.psk", site.trial.key_line, mode=0o600)
    server = site.start_server(image, read_only=True)
    recipe, = blocks(RECIPES, "Under overlayfs", HOST1=server.address)
    site.run(shell(site, recipe.replace("/var/lib/node", site.path("node"))))
    site.run("echo mine >/mnt/node/rdma-nbd.conf.5")
    assert site.read_text("/mnt/golden/rdma-nbd.conf.5") != "mine\n"
    assert site.read_text(site.path("node/upper/rdma-nbd.conf.5")) == "mine\n"
    site.run("umount /mnt/node /mnt/golden; rmdir /mnt/node /mnt/golden")
    detach(site, "golden")


@pytest.mark.soak
def test_containers_use_a_hosts_mount_or_a_client_of_their_own(site, servers):
    (server, _), addresses = servers
    # The guest's own root stands in for an image. It has no init system and no network to bridge.
    root = site.mount("/", "--bind")
    site.run("mount -t cgroup2 cgroup2 /sys/fs/cgroup")
    site.hold("cgroups", "umount /sys/fs/cgroup")
    site.write(site.path("containers.conf"), '[containers]\nnetns = "none"\ncgroups = "disabled"\n'
               f'env = ["PATH={site.binaries}:/usr/bin:/bin"]\n'
               '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n')
    site.write(site.path("storage.conf"), '[storage]\ndriver = "vfs"\n'
               'graphroot = "/run/podman-graph"\nrunroot = "/run/podman-run"\n')
    env = {"CONTAINERS_CONF": site.path("containers.conf"),
           "CONTAINERS_STORAGE_CONF": site.path("storage.conf")}
    on_host, inside = blocks(RECIPES, "A container", IMAGE=f"--rootfs {root}", **addresses)

    site.run([site.client_binary, "serve", server.address, "--run",
              f"mkfs.ext4 -q {site.image(32 * MiB, 'blank')} && nbdcopy {site.path('blank')} $uri"])
    site.run(shell(site, on_host), env=env)
    assert "export-size: 33554432" in site.run(shell(site, inside), env=env).stdout
    site.run("umount /mnt/data")
    detach(site, "data")
    assert "hello" in site.run(["debugfs", "-R", "ls", site.path("one")]).stdout


@pytest.mark.soak
def test_the_manuals_sizes_of_memlock_are_enough_and_not_far_more(guest):
    page = (CHECKOUT / "docs/troubleshooting.md").read_text()
    server_mib, client_mib = (4 * float(re.search(rf"^\| {row}.*? \| ([.\d]+) MiB", page, re.M)[1])
                              + 1 for row in ("The server", "`serve`"))
    env = StrictCard(guest, "pinned-queues").env
    for on_server, on_client in (1, 1), (0.9, 1), (1, 0.9):
        server_limit, client_limit = on_server * 2 * server_mib * MiB, on_client * client_mib * MiB
        server = guest.start_server("memory:1M", data_path="staged", env=env,
                                    wrapper=as_plain_user(guest, int(server_limit)))
        client = guest.start_client(server, queues=4, env=env,
                                    wrapper=as_plain_user(guest, int(client_limit)))
        verify(client)
        assert ("grants smaller buffers" in client.log) == (on_server < 1)
        assert ("using smaller buffers" in client.log) == (on_client < 1)
        client.stop()
        server.stop()
