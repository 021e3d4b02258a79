"""A node in the lab, where a test is root and has RDMA, block devices and a power switch."""

import itertools
import json
from contextlib import ExitStack
from typing import NamedTuple

from labkit import Cable, Guest, wait_for

from .node import Node, binaries_directory

MODULES = ["dm-mod", "dm-flakey", "dm-delay", "sch_netem"]
DETOUR_MODULES = ["ifb", "sch_ingress", "cls_matchall", "act_mirred"]
MKFS = {"ext4": ["mkfs.ext4", "-qF", "-E", "lazy_journal_init=1"], "xfs": ["mkfs.xfs", "-qf"]}
FSCK = {"ext4": ["e2fsck", "-fn"], "xfs": ["xfs_repair", "-n", "-f"]}
# The most that one packet carries, at the lab's MTU.
PACKET_BYTES = 4096
PORTS = itertools.count(11000)


class GuestNode(Node):
    link = "rdma"
    binaries = binaries_directory("RDMA_NBD_LAB_BIN", "build/bin")
    tmpfs = "/dev/shm/test"
    directory = "/dev/shm/test"
    disk = "/dev/vda"  # the test's to overwrite
    _tidy = f"rm -rf --one-file-system {tmpfs}"

    def __init__(self, machine, trial):
        super().__init__(machine, trial)
        self._console_start = len(machine.console)
        self._held = {}  # by device or mount point: the command that releases it
        self.os("mkdir", self.tmpfs)
        self.prepare_directory()

    def prepare_directory(self):
        self.write(self.key, self.trial.key_line, mode=0o600)

    def free_port(self):
        return next(PORTS)

    def kernel_messages(self):
        return f"\n{self.name}'s kernel:\n{self.console[self._console_start:]}"

    def end_processes(self):
        self.machine.power_off()

    def release(self, clean):
        """A guest in an unknown state is not mended: the next test boots it anew."""
        reusable = False
        try:
            if clean and self.alive:
                self.machine.run(self._tidy)
                reusable = True
        finally:
            if not reusable:
                self.machine.power_off()

    def power_off(self):
        self.machine.power_off()
        self._held.clear()

    def boot(self):
        self.machine.boot()
        self.os("mkdir", self.tmpfs)

    def hold(self, name, command):
        """Has `undo(name)`, or else the end of the test, run the command. Returns the name."""
        self._held[name] = command
        self.defer(lambda: self._held.get(name) is command and self.undo(name))
        return name

    def undo(self, name):
        self.run(self._held.pop(name))

    def attach(self, client, *options, connections=1):
        """Runs nbd-client on the client's socket, unless it has a device. Returns that."""
        if client.command == "attach":
            return client.device
        device = next(f"/dev/nbd{number}" for number in range(16)
                      if not self.exists(f"/sys/block/nbd{number}/pid"))
        self.run(["nbd-client", "-u", client.socket, device, "-C", connections, *options])
        return self.hold(device, ["nbd-client", "-d", device])

    def detach(self, device):
        self.undo(device)
        wait_for(lambda: not self.exists(f"/sys/block/{device[5:]}/pid"), f"{device} to be free")

    def mkfs(self, device, kind="ext4"):
        self.run([*MKFS[kind], device])

    def fsck(self, device, kind="ext4"):
        """Fails unless the file system is clean. Changes nothing."""
        self.run([*FSCK[kind], device])

    def mount(self, device, *options):
        """Returns the new mount point. The options are mount's own."""
        directory = f"{self.tmpfs}/{self.unique('mount')}"
        self.os("mkdir", directory)
        self.run(["mount", *options, device, directory])
        return self.hold(directory, ["umount", directory])

    def unmount(self, directory):
        self.undo(directory)

    def filesystem(self, kind="ext4", device=None):
        """Makes and mounts a file system, by default on the guest's disk. Returns its directory."""
        self.mkfs(device or self.disk, kind)
        return self.mount(device or self.disk, "-t", kind)

    def loop(self, path, sector_size=512):
        device = self.run(["losetup", "--find", "--show", f"--sector-size={sector_size}", path])
        return self.hold(device.stdout.strip(), ["losetup", "--detach", device.stdout.strip()])

    def dm(self, table):
        """Creates a device-mapper device from lines like "0 2048 linear /dev/vda 0"."""
        name = self.unique("dm")
        self.run(["dmsetup", "create", name], input=table.encode())
        return self.hold(f"/dev/mapper/{name}", ["dmsetup", "remove", "--retry", name])

    def dm_reload(self, device, table):
        self.run(["dmsetup", "load", device], input=table.encode())
        self.run(["dmsetup", "resume", "--nolockfs", device])

    def sysctl(self, name, value):
        path = "/proc/sys/" + name.replace(".", "/")
        old = self.read_text(path).strip()
        self.write(path, str(value))
        self.hold(self.unique("sysctl"), f"echo {old} >{path}")

    def drop_caches(self):
        self.os("sync")
        self.write("/proc/sys/vm/drop_caches", "1")

    def enable_netem(self):
        """Call it before any traffic: a packet sent while a qdisc is swapped can kill Soft-RoCE."""
        for cable in range(len(self.addresses)):
            self.run(f"tc qdisc add dev lab{cable} root netem")
            self.hold(f"qdisc{cable}", f"tc qdisc del dev lab{cable} root")

    def netem(self, *settings, cable=0):
        """Impairs what this guest sends, as in netem("loss", "5%"). Returns a name for `undo`."""
        change = ["tc", "qdisc", "change", "dev", f"lab{cable}", "root", "netem"]
        self.run([*change, *settings])
        return self.hold(f"netem{cable}", change)

    def rdma_counters(self, device="rxe0"):
        """The device's own counters: "sent_pkts", "rcvd_pkts" and so on."""
        output = self.run(["rdma", "-j", "statistic", "show", "link", f"{device}/1"]).stdout
        return json.loads(output)[0]

    def rdma_bytes(self):
        """No less than the bytes that its device has carried from this guest to itself."""
        if self.fabric == "siw":
            return int(self.read_text("/sys/class/net/lo/statistics/rx_bytes"))
        counters = self.rdma_counters()
        return min(counters["sent_pkts"], counters["rcvd_pkts"]) * PACKET_BYTES

    def rdma_resources(self, device="rxe0"):
        """How many of each there are: "pd", "cq", "qp", "cm_id", "mr", "ctx"."""
        counts = json.loads(self.run(["rdma", "-j", "resource", "show", device]).stdout)[0]
        return {name: count for name, count in counts.items() if not name.startswith("if")}


class PersistentNode(GuestNode):
    """A guest whose `directory`, with the key and the programs' state, outlives a power-off."""

    directory = "/run/persistent"
    _directory_disk = "/dev/vdb"
    _tidy = f"umount {directory}; {GuestNode._tidy}"

    def prepare_directory(self):
        self.mkfs(self._directory_disk)
        self._mount_directory()
        super().prepare_directory()
        self.os("sync")
        self._hide_send_errors()

    def boot(self):
        super().boot()
        self._mount_directory()
        self._hide_send_errors()

    def _hide_send_errors(self):
        """
        As the carrier goes or comes, the kernel refuses packets for a moment. Soft-RoCE then fails
        its management queue pair for good, where a card would only lose them. On a detour through
        an ifb device, every send succeeds.
        """
        if not self.exists("/run/detour"):
            self.machine.run("set -e; " + "".join(
                f"ip link set ifb{cable} up; tc qdisc add dev lab{cable} clsact; tc filter add dev "
                f"lab{cable} egress matchall action mirred egress redirect dev ifb{cable}; "
                for cable in range(len(self.addresses))) + ": >/run/detour")

    def _mount_directory(self):
        self.machine.run(["mount", "--mkdir", "-t", "ext4", self._directory_disk, self.directory])


class DisposableNode(GuestNode):
    """A guest that the test changes past mending, as by installing a package."""

    def release(self, clean):
        self.machine.power_off()


class Pair(NamedTuple):
    """Two guests, named for their usual jobs, and the two cables between them."""

    server: PersistentNode
    client: PersistentNode
    cables: list


class Lab(ExitStack):
    """The guests of a test run. Each is made at its first use, and booted whenever it is off."""

    def __init__(self):
        super().__init__()
        self._guests = {}
        self._cables = []

    def single(self, kernel, trial, fabric="rxe"):
        guest = self._guest((kernel, fabric), kernel=kernel, fabric=fabric)
        guest.boot()
        return GuestNode(guest, trial)

    def counting(self, trial):
        guest = self._guest("counting", cpus=1, counts_instructions=True)
        guest.boot()
        return GuestNode(guest, trial)

    def with_systemd(self, trial):
        guest = self._guest("systemd", systemd=True, cpus=1, memory="2G")
        guest.boot()
        return DisposableNode(guest, trial)

    def pair_with_systemd(self, trial):
        """One cable, and systemd on the client."""
        server = self._guest("plain server", number=1, cpus=1, memory="1G")
        client = self._guest("systemd client", number=2, cpus=1, memory="2G", systemd=True)
        if not server.ports:
            Cable(server, client)
        client.power_on()
        server.boot()
        client.boot()
        return Pair(GuestNode(server, trial), DisposableNode(client, trial), [])

    def pair(self, trial):
        guests = [self._guest(number, number=number, cpus=1, memory="1G", disks=[None, None],
                              modules=MODULES + DETOUR_MODULES)
                  for number in (1, 2)]
        self._cables = self._cables or [Cable(*guests), Cable(*guests)]
        for cable in self._cables:
            cable.plug()
        for guest in guests:
            if not guest.alive:
                guest.power_on()
        for guest in guests:
            guest.boot()
        return Pair(*(PersistentNode(guest, trial) for guest in guests), self._cables)

    def _guest(self, key, modules=MODULES, **settings):
        if key not in self._guests:
            self._guests[key] = self.enter_context(
                Guest(modules=modules, parallel=False, **settings))
        return self._guests[key]
