"""The ways to reach a backing file from the client: ours, and each peer's."""

from __future__ import annotations

import re
import secrets
from contextlib import ExitStack
from dataclasses import dataclass, field

from labkit import LabError, Process, wait_for
from labkit.guest import CHECKOUT

from .hosts import Host, Testbed

FioOptions = dict[str, str]

NVMET = "/sys/kernel/config/nvmet"
# Above Testbed.port.
OUR_PORT, NVME_PORT, NBDKIT_PORT, SERIAL_NBDKIT_PORT, QEMU_PORT, PERFTEST_PORT = range(6)


def bracketed(address: str) -> str:
    return f"[{address}]" if ":" in address else address


def attach_nbd(host: Host, cleanup: ExitStack, *arguments: object) -> FioOptions:
    host.load_module("nbd")
    numbers = sorted(int(name[3:]) for name in host.machine.os("listdir", "/sys/block")
                     if name.startswith("nbd"))
    for number in numbers:
        if not host.machine.exists(f"/sys/block/nbd{number}/pid"):
            device = f"/dev/nbd{number}"
            host.run("nbd-client", *arguments, device)
            cleanup.callback(host.run, "nbd-client", "-d", device)
            return {"filename": device}
    raise LabError(f"every /dev/nbdN of {host.machine.name} is in use; detach one")


def attach_nbd_peer(bed: Testbed, cleanup: ExitStack, port: int, per_cpu: int) -> FioOptions:
    return attach_nbd(bed.client, cleanup, "-C", min(per_cpu * bed.client.cpu_count, 16),
                      "-N", "disk", bed.address, port)


def vhost_options(socket: str) -> FioOptions:
    return {"ioengine": f"{CHECKOUT}/build/tools/vhost-fio.so", "filename": socket}


@dataclass(frozen=True)
class Build:
    """One build of our programs, with any flags that a run adds to their defaults."""

    label: str
    directory: str | None  # None: on the PATH
    server_flags: tuple[str, ...] = ()
    client_flags: tuple[str, ...] = ()

    def program(self, role: str) -> str:
        return f"{self.directory}/rdma-nbd-{role}" if self.directory else f"rdma-nbd-{role}"


@dataclass
class Stack:
    name: str
    title: str

    def attach(self, bed: Testbed, file: str, cleanup: ExitStack) -> FioOptions:
        """Returns the options that point fio at it."""
        raise NotImplementedError

    @property
    def storage(self) -> "Stack":
        """The stack that serves the file."""
        return self


@dataclass
class Ours(Stack):
    """Our server locks its file, so only one of these can be attached at a time."""

    front_end: str  # "nbd" for nbd-client, "attach", "ublk"; or fio's "socket", "vhost", "library"
    data_path: str  # "auto" is the default, and so gets no flag
    link: str = "rdma"
    security: str = "key"  # or "none", or "plain" for a key without encryption
    server_flags: tuple[str, ...] = ()
    build: Build = Build("", None)
    env: dict[str, dict[str, str]] = field(default_factory=dict)  # by role
    processes: dict[str, Process] = field(default_factory=dict)  # by role, the latest

    def attach(self, bed: Testbed, file: str, cleanup: ExitStack) -> FioOptions:
        self.start_server(bed, file, cleanup)
        return self.start_client(bed, cleanup)

    def start_server(self, bed: Testbed, file: str, cleanup: ExitStack) -> Process:
        flags = [] if self.data_path == "auto" else ["--data-path", self.data_path]
        return self._start(bed.server, "server", cleanup, "export", f"disk={file}", "--listen",
                           self._address(bed), *flags, *self.server_flags,
                           *self.build.server_flags)

    def start_client(self, bed: Testbed, cleanup: ExitStack, *flags: str) -> FioOptions:
        if self.front_end == "library":
            return self._engine_options(bed)
        host, arguments = bed.client, [self._address(bed), *flags, *self.build.client_flags]
        if self.front_end in ("ublk", "attach"):
            driver = "ublk" if self.front_end == "ublk" else "nbd"
            host.load_module({"ublk": "ublk_drv", "nbd": "nbd"}[driver])
            process = self._start(host, "client", cleanup, "attach", *arguments, "--frontend",
                                  driver, "--foreground")
            path = wait_for(lambda: process.stdout.strip(), "the device's path")
            return {"filename": path}
        socket = host.new_path("sock")
        if self.front_end == "vhost":
            self._start(host, "client", cleanup, "serve", *arguments, "--vhost-user", socket)
            return vhost_options(socket)
        self._start(host, "client", cleanup, "serve", *arguments, "--socket", socket)
        if self.front_end == "nbd":
            return attach_nbd(host, cleanup, "-u", socket)
        return {"ioengine": "nbd", "uri": f"nbd+unix:///?socket={socket}"}

    def _engine_options(self, bed: Testbed) -> FioOptions:
        host, engine = bed.client, f"{self.build.directory}/../lib/rdma-nbd-fio.so"
        if not host.machine.exists(engine):
            raise LabError(f"{host.machine.name} has no {engine}; run `make fio-engine`")
        return {"ioengine": engine, "target": self._address(bed), "key": host.key,
                "state_dir": host.new_path("state")}

    def _address(self, bed: Testbed) -> str:
        return f"{self.link}://{bracketed(bed.address)}:{bed.port + OUR_PORT}"

    def _start(self, host: Host, role: str, cleanup: ExitStack, *arguments: str) -> Process:
        security = {"none": ["--no-auth"], "key": ["--key", host.key],
                    "plain": ["--key", host.key, "--encrypt=off"]}[self.security]
        command = [self.build.program(role), *arguments, *security,
                   "--state-dir", host.new_path("state"), "--control", host.new_path("control")]
        self.processes[role] = host.start(cleanup, command, "--pidfile", self.env.get(role))
        return self.processes[role]


@dataclass
class NvmeOf(Stack):
    is_direct: bool = False  # for a file; a device always is

    def attach(self, bed: Testbed, file: str, cleanup: ExitStack) -> FioOptions:
        name = f"nqn.2014-08.org.example:bench-{secrets.token_hex(4)}"
        self._export(bed, file, name, cleanup)
        client = bed.client
        client.load_module("nvme_rdma")
        client.run("nvme", "connect", "-t", "rdma", "-a", bed.address, "-s", bed.port + NVME_PORT,
                   "-n", name)
        cleanup.callback(client.run, "nvme", "disconnect", "-n", name)
        device = wait_for(lambda: self._find_device(client, name), "its device")
        return {"filename": device}

    def _export(self, bed: Testbed, file: str, name: str, cleanup: ExitStack) -> None:
        machine = bed.server.machine

        def create(directory: str, **attributes: object) -> None:
            machine.os("mkdir", directory)
            cleanup.callback(machine.os, "rmdir", directory)
            for attribute, value in attributes.items():
                machine.write(f"{directory}/{attribute}", f"{value}\n", offset=0)

        bed.server.load_module("nvmet_rdma")
        if not machine.exists(NVMET):
            bed.server.run("mount", "-t", "configfs", "configfs", "/sys/kernel/config")
            cleanup.callback(bed.server.run, "umount", "/sys/kernel/config")
        subsystem, port = f"{NVMET}/subsystems/{name}", f"{NVMET}/ports/{bed.port + NVME_PORT}"
        create(subsystem, attr_allow_any_host=1)
        is_buffered = not self.is_direct and not machine.stat(file).st_rdev
        create(f"{subsystem}/namespaces/1", buffered_io=int(is_buffered), device_path=file,
               enable=1)
        create(port, addr_trtype="rdma", addr_adrfam="ipv6" if ":" in bed.address else "ipv4",
               addr_traddr=bed.address, addr_trsvcid=bed.port + NVME_PORT)
        machine.os("symlink", subsystem, f"{port}/subsystems/{name}")
        cleanup.callback(machine.os, "unlink", f"{port}/subsystems/{name}")

    @staticmethod
    def _find_device(host: Host, name: str) -> str | None:
        """By the subsystem's name, so that no other disk is ever taken for it."""
        machine = host.machine
        for disk in machine.os("listdir", "/sys/block"):
            if (re.fullmatch(r"nvme\d+n\d+", disk) and machine.exists(f"/dev/{disk}")
                    and machine.read_text(f"/sys/block/{disk}/device/subsysnqn").strip() == name):
                return f"/dev/{disk}"
        return None


@dataclass
class Nbdkit(Stack):
    has_device: bool = True
    is_serial: bool = False  # faster on a cached file, and slower on any other

    def attach(self, bed: Testbed, file: str, cleanup: ExitStack) -> FioOptions:
        port = bed.port + (SERIAL_NBDKIT_PORT if self.is_serial else NBDKIT_PORT)
        # nbdkit 1.32 ends with the thread that started it, so it gets a parent that stays.
        bed.server.start(cleanup, ["timeout", 0, "nbdkit", "--foreground", "--ipaddr", bed.address,
                                   "--port", port, "--threads", 1 if self.is_serial else 16,
                                   "file", f"file={file}"], "--pidfile")
        if self.has_device:
            return attach_nbd_peer(bed, cleanup, port, per_cpu=2)
        return {"ioengine": "nbd", "uri": f"nbd://{bracketed(bed.address)}:{port}"}


class QemuNbd(Stack):
    def attach(self, bed: Testbed, file: str, cleanup: ExitStack) -> FioOptions:
        port = bed.port + QEMU_PORT
        driver = "host_device" if bed.server.machine.stat(file).st_rdev else "file"
        # Without locking=off, it and our server would each refuse the other's file.
        image = (f"driver=raw,file.driver={driver},file.locking=off,"
                 f"file.filename={file.replace(',', ',,')}")
        bed.server.start(cleanup, ["qemu-nbd", "--persistent", "--shared=0", "--cache=writeback",
                                   "--aio=io_uring", "--export-name=disk", "--bind", bed.address,
                                   "--port", port, "--image-opts", image], "--pid-file")
        return attach_nbd_peer(bed, cleanup, port, per_cpu=1)


@dataclass
class StorageDaemon(Stack):
    """qemu-storage-daemon's vhost-user-blk export of another stack's device or NBD socket."""

    below: Stack

    @property
    def storage(self) -> Stack:
        return self.below

    def attach(self, bed: Testbed, file: str, cleanup: ExitStack) -> FioOptions:
        disk, socket = self.below.attach(bed, file, cleanup), bed.client.new_path("sock")
        source = (f"driver=nbd,server.type=unix,server.path={disk['uri'].partition('=')[2]}"
                  if "uri" in disk else
                  f"driver=host_device,filename={disk['filename']},cache.direct=on,aio=native")
        bed.client.start(cleanup, [
            "qemu-storage-daemon", "--blockdev", f"node-name=disk,{source}", "--export",
            "type=vhost-user-blk,id=disk,node-name=disk,writable=on,addr.type=unix,"
            f"addr.path={socket}"], "--pidfile")
        return vhost_options(socket)


class Perftest(Stack):
    """Bare RDMA between two buffers: it has no file, and perftest.py drives it."""
