"""The package and its units, under a real systemd."""

import signal

import pytest

from harness import MiB, pattern
from harness.manual import blocks
from harness.node import CHECKOUT
from labkit import wait_for

GUIDE = "docs/getting-started.md"
INSTALL = "docs/install.md"
DISK = "/dev/disk/by-id/rdma-nbd-data"
# A guest has neither a package mirror nor sshd, and plays both hosts. It would take minutes to read
# the host's list of installed files, so dpkg gets a list of its own.
STAND_INS = """
set -e
apt-get() {
    shift; mkdir -p /run/dpkg/updates /run/dpkg/info; touch /run/dpkg/status
    dpkg --admindir /run/dpkg --force-depends --install "$@"
}
scp() { test -f "${2#*:}"; }
"""


@pytest.fixture(scope="module")
def package_directory():
    assert list(CHECKOUT.glob("build/rdma-nbd_*.deb")), "run 'make deb' first"
    return CHECKOUT / "build"


def follow(node, directory, commands):
    process = node.run(["bash", "-c", f"{STAND_INS}cd {directory}\n{commands}"], check=False,
                       timeout=300)
    if process.status != 0:
        node.run(["journalctl", "--lines=40"])  # for the report
    return process.check()


def install(node, directory):
    return follow(node, directory, blocks(GUIDE, "Install")[0].splitlines()[0])


def main_pid(node, unit):
    return int(node.run(["systemctl", "show", "--value", "-p", "MainPID", unit]).stdout)


def runs_replaced_binary(node, pid):
    return node.os("readlink", f"/proc/{pid}/exe").endswith("(deleted)")


def journal(node, unit):
    return node.run(["journalctl", "-o", "cat", "-u", unit]).stdout


def unit_state(node, unit):
    return node.run(["systemctl", "is-active", unit], check=False).stdout.strip()


def kill_and_await_successor(node, unit):
    pid = main_pid(node, unit)
    node.os("kill", pid, 9)
    wait_for(lambda: main_pid(node, unit) not in (0, pid) and unit_state(node, unit) == "active",
             "a new client")


@pytest.mark.soak
def test_the_guide_leads_to_a_mounted_disk_that_outlasts_upgrades(systemd_guest, package_directory):
    guest = systemd_guest
    follow(guest, package_directory, blocks(GUIDE, "Install")[0])
    assert main_pid(guest, "rdma-nbd-server") == 0
    for heading in "On the server", "On the client":
        for block in blocks(GUIDE, heading, HOST=guest.address):
            follow(guest, package_directory, block)
    assert guest.run(["findmnt", "-no", "SOURCE", "/mnt/data"]).stdout.startswith("/dev/nbd")
    server, client = main_pid(guest, "rdma-nbd-server"), main_pid(guest, "rdma-nbd-disk@data")
    # At full speed it would leave dpkg and systemd a fifth of the only CPU.
    load = guest.start_load("/mnt/data/file", size=4 * MiB, rate="800k")

    assert f"rdma-nbd-client restart {DISK}" in install(guest, package_directory).stdout
    assert main_pid(guest, "rdma-nbd-server") not in (0, server)
    assert runs_replaced_binary(guest, client)
    load.wait_for_progress()

    for block in blocks(GUIDE, "Maintenance, with the disk mounted"):
        follow(guest, package_directory, block)
        load.wait_for_progress()
    assert not runs_replaced_binary(guest, client)
    assert int(guest.run(["blockdev", "--getsize64", DISK]).stdout) == 2048 * MiB
    load.stop()

    server = main_pid(guest, "rdma-nbd-server")
    for obstacle in ("rdma-nbd-server add scratch=memory:1M",
                     "rdma-nbd-server remove scratch; echo slip >>/etc/rdma-nbd/server.conf"):
        upgrade = guest.run(f"{obstacle}; sh /run/dpkg/info/rdma-nbd.postinst configure 0")
        assert "keeps running the old release" in upgrade.stdout
    assert main_pid(guest, "rdma-nbd-server") == server

    guest.os("sync")
    kill_and_await_successor(guest, "rdma-nbd-disk@data")
    assert "Unmount" not in journal(guest, "mnt-data.mount")
    guest.write("/mnt/data/after", "the client came back")
    guest.run(["systemctl", "stop", "rdma-nbd-disk@data"])
    assert guest.run(["findmnt", "/mnt/data"], check=False).status == 1
    guest.run(["systemctl", "stop", "rdma-nbd-server"])
    assert guest.run("debugfs -R 'cat after' /srv/data.img").stdout == "the client came back"
    guest.fsck("/srv/data.img")


@pytest.mark.soak
def test_the_server_moves_to_its_own_user_and_back_under_a_mounted_disk(systemd_guest,
                                                                        package_directory):
    guest, unit = systemd_guest, "rdma-nbd-server"
    install(guest, package_directory)
    follow(guest, package_directory, "cp /usr/share/doc/rdma-nbd/examples/server.conf /etc/rdma-nbd"
           f"; systemctl start {unit}; cp -p /etc/rdma-nbd/key.psk /etc/rdma-nbd/client1.psk")
    describe, mount = blocks(GUIDE, "On the client", HOST=guest.address)
    follow(guest, package_directory,
           describe.replace("/data'", "/data\nkey = /etc/rdma-nbd/client1.psk'") + mount)
    load = guest.start_load("/mnt/data/file", size=4 * MiB, rate="800k")

    def credentials():
        return guest.read_text(f"/proc/{main_pid(guest, unit)}/status")

    follow(guest, package_directory, *blocks(INSTALL, "The server as its own user"))
    user = guest.run("id -u rdma-nbd").stdout.strip()
    assert f"Uid:\t{user}\t{user}" in credentials() and "CapBnd:\t" + "0" * 16 in credentials()
    load.wait_for_progress()

    device = guest.loop(guest.image(MiB))
    guest.run(f"set -e; chown rdma-nbd {device}; {unit} add loop={device} --save; "
              f"{unit} add pinned=memory:16M --data-path one-sided; systemctl reload {unit}; "
              f"{unit} status; rdma-nbd-client doctor {guest.address}; {unit} remove pinned")
    assert guest.exists("/etc/rdma-nbd/server.conf.d/export-loop.conf")
    # The host's client keeps its lease beside the server's state, out of the server's reach.
    kill_and_await_successor(guest, "rdma-nbd-disk@data")
    lease = guest.run("find /var/lib/rdma-nbd -type f -user root").stdout.split()[0]
    assert guest.run(["runuser", "-u", "rdma-nbd", "--", "rm", "-f", lease], check=False).status

    upgrade, server = "sh /run/dpkg/info/rdma-nbd.postinst configure 0", main_pid(guest, unit)
    assert "keeps running" in guest.run(f"chown root /etc/rdma-nbd/key.psk; {upgrade}").stdout
    assert main_pid(guest, unit) == server
    guest.run(f"chown rdma-nbd /etc/rdma-nbd/key.psk; {upgrade}")
    assert main_pid(guest, unit) not in (0, server)
    load.wait_for_progress()

    follow(guest, package_directory, *blocks(INSTALL, "Back to root"))
    assert "Uid:\t0\t0" in credentials()
    load.wait_for_progress()
    load.stop()
    guest.run(f"systemctl stop rdma-nbd-disk@data && {unit} status && systemctl stop {unit}")


def test_units_wait_for_an_address_a_server_and_the_last_user(systemd_guest, package_directory):
    guest = systemd_guest
    install(guest, package_directory)
    guest.run(["rdma-nbd-server", "keygen", "/etc/rdma-nbd/key.psk"])
    guest.write("/etc/rdma-nbd/server.conf",
                "[server]\nlisten = 192.0.2.77\n[export data]\nsource = memory:4M\n")
    guest.write("/etc/rdma-nbd/disks/data.conf", "target = 192.0.2.77/data\n")
    guest.run("mkdir /run/systemd/system/rdma-nbd-disk@.service.d")
    guest.write("/run/systemd/system/rdma-nbd-disk@.service.d/hasty.conf",
                "[Service]\nTimeoutStopSec=200ms\n")
    guest.run("systemctl start --no-block rdma-nbd-disk@data")
    wait_for(lambda: "waiting for 192.0.2.77" in journal(guest, "rdma-nbd-disk@data"), "the client")
    guest.run("systemctl start --no-block rdma-nbd-server")
    wait_for(lambda: "waiting: " in journal(guest, "rdma-nbd-server"), "the server")
    assert "192.0.2.77" in journal(guest, "rdma-nbd-server")

    guest.run("ip address add 192.0.2.77/24 dev lab0")
    guest.run("systemctl start rdma-nbd-server rdma-nbd-disk@data")
    assert guest.read(DISK, 0, 512) == bytes(512)

    # The shell holds the disk while systemd loses patience, and sends SIGTERM again.
    guest.run(f"exec 3<{DISK}; systemctl stop rdma-nbd-disk@data; "
              f"dd if=/dev/zero of={DISK} bs=4k count=1 oflag=direct")
    assert "'final-sigterm' timed out" in journal(guest, "rdma-nbd-disk@data")
    wait_for(lambda: guest.run(["test", "-e", DISK], check=False).status == 1, "the disk to go")


@pytest.mark.soak
def test_a_unit_takes_a_disks_name_plain_or_escaped(systemd_guest, package_directory):
    guest, disk = systemd_guest, "/dev/disk/by-id/rdma-nbd-my-vm"
    install(guest, package_directory)
    guest.write("/etc/rdma-nbd/key.psk", guest.trial.key_line, mode=0o600)
    server = guest.start_server(guest.image(MiB))
    guest.write("/etc/rdma-nbd/disks/my-vm.conf", f"target = {server.address}\n")
    escaped = guest.run(["systemd-escape", "my-vm"]).stdout.strip()
    assert escaped != "my-vm"
    for unit in "rdma-nbd-disk@my-vm", f"rdma-nbd-disk@{escaped}":
        guest.run(["systemctl", "start", unit])
        guest.run(["systemctl", "reload", unit])
        if escaped in unit:
            kill_and_await_successor(guest, unit)
        assert len(guest.read(disk, 0, 512)) == 512
        guest.run(["systemctl", "stop", unit])
        assert not guest.exists(disk)


@pytest.mark.soak
def test_a_killed_client_comes_back_each_time(systemd_guest, package_directory):
    guest, unit = systemd_guest, "rdma-nbd-disk@data"
    install(guest, package_directory)
    guest.write("/etc/rdma-nbd/key.psk", guest.trial.key_line, mode=0o600)
    image = guest.image(16 * MiB)
    guest.mkfs(image)
    server = guest.start_server(image)
    guest.write("/etc/rdma-nbd/disks/data.conf", f"target = {server.address}\nfrontend = ublk\n")
    guest.write("/etc/systemd/system/mnt.mount",
                f"[Unit]\nRequires={unit}.service\nAfter={unit}.service\n"
                f"[Mount]\nWhat={DISK}\nWhere=/mnt\nOptions=_netdev\n")
    guest.run("systemctl start mnt.mount")
    for count in range(1, 8):
        kill_and_await_successor(guest, unit)
        guest.run(["dd", "if=/dev/zero", f"of=/mnt/{count}", "count=1", "conv=fsync"])
    assert unit_state(guest, "mnt.mount") == "active"
    assert "Unmount" not in journal(guest, "mnt.mount")

    # A forced detach kills a client that hangs, and that must not bring another.
    guest.run("systemctl stop mnt.mount")
    guest.os("kill", main_pid(guest, unit), int(signal.SIGSTOP))
    guest.run(["rdma-nbd-client", "detach", "--force", "data"])
    wait_for(lambda: unit_state(guest, unit) == "failed", "systemd to notice")
    wait_for(lambda: guest.run("systemctl list-jobs --no-legend").stdout == "", "systemd to settle")
    assert unit_state(guest, unit) == "failed" and not guest.exists(DISK)


@pytest.mark.soak
def test_a_socket_unit_starts_serve(systemd_guest, package_directory):
    guest, unit = systemd_guest, "rdma-nbd-serve@vm"
    install(guest, package_directory)
    guest.write("/etc/rdma-nbd/key.psk", guest.trial.key_line, mode=0o600)
    server = guest.start_server("data=memory:4M")
    block, = blocks("docs/client.md", "As a service", HOST=server.address)
    assert "4194304" in follow(guest, package_directory, block).stdout

    guest.run(["systemctl", "reload", unit])
    assert "restarting as" in journal(guest, unit)
    guest.os("kill", main_pid(guest, unit), 9)
    wait_for(lambda: main_pid(guest, unit) == 0, "systemd to notice")
    assert "4194304" in guest.run(block.splitlines()[-1]).stdout
    guest.run(["systemctl", "stop", f"{unit}.socket"])
    assert main_pid(guest, unit) == 0 and server.status()["exports"][0]["sessions"] == []


@pytest.mark.soak
def test_a_failed_start_is_tried_again_and_a_stack_comes_and_goes_with_its_disks(
        systemd_guest, package_directory):
    guest, disks = systemd_guest, "rdma-nbd-disk@left rdma-nbd-disk@right"
    install(guest, package_directory)
    server = guest.start_server("left=memory:32M", "right=memory:32M")
    guest.run("mkdir /run/systemd/system/rdma-nbd-recover@.service.d; modprobe -a raid1 dm_mod")
    guest.write("/run/systemd/system/rdma-nbd-recover@.service.d/hasty.conf",
                "[Service]\nRestartSec=1\n")
    for side in "left", "right":
        guest.write(f"/etc/rdma-nbd/disks/{side}.conf", f"target = {server.target(side)}\n")
    assert guest.run(f"systemctl start {disks}", check=False).status == 1
    wait_for(lambda: journal(guest, "rdma-nbd-disk@left").count("key.psk") > 1, "another try")
    guest.write("/etc/rdma-nbd/key.psk", guest.trial.key_line, mode=0o600)
    wait_for(lambda: unit_state(guest, "rdma-nbd-disk@left") == "active", "the disk")

    guest.run("set -e; vgcreate group /dev/disk/by-id/rdma-nbd-left; lvcreate -yn lv -L8M group; "
              "udevadm settle; systemctl stop rdma-nbd-disk@left; udevadm settle; "
              "test ! -e /dev/group/lv; rm -f /run/lvm/*_online/*; "  # as a reboot does
              f"systemctl start {disks}", timeout=200)
    wait_for(lambda: guest.exists("/dev/group/lv"), "LVM to activate the volume", timeout=100)

    guest.run("set -e; udevadm settle; vgremove -fy group; mdadm --create /dev/md0 --run -l1 -n2 "
              "--metadata 1.2 --assume-clean /dev/disk/by-id/rdma-nbd-left "
              "/dev/disk/by-id/rdma-nbd-right; udevadm settle; "
              f"systemctl stop {disks}", timeout=200)
    assert not guest.exists("/sys/block/md0/md/dev-nbd0")
    assert "timed out" not in journal(guest, "rdma-nbd-disk@*")
    assert server.status()["exports"][0]["sessions"] == []


@pytest.mark.soak
def test_a_reboot_unmounts_what_the_readmes_lines_have_mounted(systemd_pair):
    host, client = systemd_pair.server, systemd_pair.client
    server = host.start_server(host.image(64 * MiB))
    client.write("/etc/systemd/system/cable.service",
                 "[Unit]\nBefore=network.target\nWants=network.target\n[Service]\n"
                 "RemainAfterExit=yes\nExecStop=/bin/ip link set lab0 down\n")
    client.run("systemctl start cable; modprobe nbd; mkdir -p /etc/rdma-nbd")
    client.write("/etc/rdma-nbd/key.psk", client.trial.key_line, mode=0o600)
    lines = blocks("README.md", "Through nbd-client", HOST=server.address)[0]
    client.run(["systemd-run", "--wait", "-p", "Type=oneshot", "sh", "-ec",
                f"PATH={client.binaries}:$$PATH; {lines}"], timeout=200)
    client.write("/mnt/dirty", pattern(MiB))
    reboot(client)
    assert_cleanly_unmounted(server)


@pytest.mark.soak
def test_a_reboot_is_prompt_with_a_stack_that_was_mounted_by_hand(systemd_pair, package_directory):
    client, server = systemd_pair.client, mount_through_units(systemd_pair, package_directory)
    client.run("set -e; systemctl stop /mnt/data; modprobe dm_mod; "
               f"dmsetup create top --table \"0 {64 * MiB // 512} linear {DISK} 0\"; "
               "mount /dev/mapper/top /mnt/data; touch /mnt/data/more")
    reboot(client)
    assert "timed out" not in client.kernel_messages()
    assert_cleanly_unmounted(server)


def mount_through_units(pair, package_directory):
    """Gives the server, with a client that holds unwritten data and a network that will go."""
    server = pair.server.start_server("data=" + pair.server.image(64 * MiB))
    client = pair.client
    install(client, package_directory)
    client.write("/etc/rdma-nbd/key.psk", client.trial.key_line, mode=0o600)
    client.write("/etc/systemd/system/cable.service",
                 "[Unit]\nBefore=network.target\nWants=network.target\n[Service]\n"
                 "RemainAfterExit=yes\nExecStop=/bin/ip link set lab0 down\n")
    client.run("systemctl start cable")
    for block in blocks(GUIDE, "On the client", HOST=server.address):
        follow(client, package_directory, block.replace("scp", ": scp"))
    client.write("/mnt/data/dirty", pattern(MiB))
    return server


def reboot(node):
    node.machine.spawn(["systemctl", "reboot"])
    wait_for(lambda: not node.alive, "the guest to shut down", timeout=200)
    assert "reboot: Restarting system" in node.kernel_messages()


@pytest.mark.soak
def test_a_reboot_unmounts_and_detaches_before_the_network_goes(systemd_pair, package_directory):
    server = mount_through_units(systemd_pair, package_directory)
    reboot(systemd_pair.client)
    assert_cleanly_unmounted(server)


def assert_cleanly_unmounted(server):
    server.wait_for_log("has left")
    server.stop()
    host, image = server.node, server.node.path("disk")
    assert "needs_recovery" not in host.run(["dumpe2fs", "-h", image]).stdout
    host.fsck(image)
    host.run(["debugfs", "-R", f"dump dirty {host.path('dirty')}", image])
    assert host.read(host.path("dirty")) == pattern(MiB)


@pytest.mark.soak
def test_a_reboot_ends_with_the_server_off(systemd_pair, package_directory):
    mount_through_units(systemd_pair, package_directory).kill()
    reboot(systemd_pair.client)
    assert "I/O error, dev nbd" in systemd_pair.client.kernel_messages()
