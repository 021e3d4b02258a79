"""A Linux guest that sees the host's files, and keeps its own changes to them in memory."""

from __future__ import annotations

import hashlib
import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Sequence

from . import initramfs
from .cable import NETWORKS, Port
from .channel import Channel
from .errors import LabError, MachineDied, TimedOut
from .kernel import DEFAULT_VERSION, Kernel
from .machine import Machine
from .modules import SIW, built_module, needed_modules
from .qemu import Qemu, accelerator, escaped
from .tunnel import open_tunnel

CHECKOUT = Path(__file__).resolve().parents[2]
FABRICS = ("rxe", "siw")
BOOT_ATTEMPTS = 3
BOOT_TIMEOUT = 300
DISK_BYTES = 8 << 30
# At a random address, each start of a program would have the emulator translate its code anew.
KERNEL_OPTIONS = ("console=ttyS0 loglevel=4 panic=-1 oops=panic mitigations=off maxcpus=1 "
                  "no_timer_check cryptomgr.notests init_on_alloc=0 norandmaps "
                  "systemd.show_status=error")


class Guest(Machine):
    """Off until `boot`. Use it in a `with` block, which ends it and removes its files."""

    def __init__(self, *, kernel: str = DEFAULT_VERSION, fabric: str = "rxe", cpus: int = 2,
                 memory: str = "4G", number: int = 1, disks: Sequence[Path | None] = (None,),
                 shares: Sequence[Path] = (), modules: Sequence[str] = (),
                 systemd: bool = False, terminal: bool = False, parallel: bool = True,
                 counts_instructions: bool = False) -> None:
        """
        `fabric` is "rxe" for Soft-RoCE or "siw" for Soft-iWARP, and names its RDMA devices.
        `number` is the last part of its addresses. `disks` become /dev/vda and so on, and keep
        their contents across a power-off; None stands for a blank one. `shares` are host
        directories that it may write to. `modules` are loaded at boot, which is faster than
        modprobe later.
        `systemd` makes the host's systemd its init. `terminal` joins /dev/hvc0 to our stdin and
        stdout. Without `parallel`, emulated CPUs take turns on one host thread: a little slower on
        an idle host, and many times faster on a busy one, where they would wait for each other.
        With `counts_instructions` its clock advances 1 ns for each instruction that it runs.
        """
        if fabric not in FABRICS:
            raise LabError(f"unknown fabric '{fabric}'; give {' or '.join(FABRICS)}")
        self.kernel = Kernel(kernel)
        self.fabric = fabric
        self._siw = built_module(self.kernel, SIW) if fabric == "siw" else None
        self.number = number
        self.name = f"lab{number}"
        self.address = f"{NETWORKS[0]}.{number}"
        self.ports: list[Port] = []
        self.qemu: Qemu | None = None
        self._hardware = [*accelerator(parallel, counts_instructions), "-smp", str(cpus),
                          "-m", memory]
        self._shares = [share.resolve() for share in shares]
        self._modules = modules
        self._init = "systemd" if systemd else "shell"
        self._terminal = terminal
        self._scratch = tempfile.TemporaryDirectory(prefix="rdma-nbd-lab-")
        self._directory = Path(self._scratch.name)
        self._log = self._directory / "console"
        self._log.touch()
        self._disks = [disk or self._directory / f"disk{index}" for index, disk in enumerate(disks)]
        for disk in self._disks:
            if not disk.exists():
                disk.touch()
                os.truncate(disk, DISK_BYTES)

    def __enter__(self) -> Guest:
        return self

    def __exit__(self, *_: object) -> None:
        self.power_off()
        for port in self.ports:
            port.listen()
            port.socket.close()
        self._scratch.cleanup()

    @property
    def addresses(self) -> list[str]:
        """One for each cable, or the one of its dummy interface."""
        return [f"{network}.{self.number}" for network in NETWORKS[:max(len(self.ports), 1)]]

    @property
    def console(self) -> str:
        """What its kernel and QEMU have printed, over all boots."""
        return self._log.read_text(errors="replace")

    def boot(self) -> None:
        """Returns once it takes commands. Only a kernel that crashes on the way is tried again."""
        for attempt in range(1, BOOT_ATTEMPTS + 1):
            seen = len(self.console)
            if not self.alive:
                self.power_on()
            try:
                self.channel.call("os", "getpid", timeout=BOOT_TIMEOUT)
                break
            except (MachineDied, TimedOut) as error:
                self.power_off()
                console = self.console[seen:]
                if "Oops" not in console and "int3" not in console or attempt == BOOT_ATTEMPTS:
                    raise LabError(f"{error} while booting; its console:\n{console}") from None
                print(f"lab: {self.name} crashed while booting; trying again", file=sys.stderr)
        for port in self.ports:
            port.listen()
        self.update_carriers()

    def power_on(self) -> None:
        """Starts booting without waiting, for guests that boot side by side. Call `boot` next."""
        self.power_off()
        modules = self._boot_modules()
        (self._directory / "initramfs").write_bytes(initramfs.build(self.kernel, modules, {
            "name": self.name,
            "fabric": self.fabric,
            "init": self._init,
            "machine_id": hashlib.sha256(self.name.encode()).hexdigest()[:32],
            "addresses": " ".join(self.addresses),
            "checkout": str(CHECKOUT),
            "directory": os.getcwd(),
            "shares": "\n".join(map(str, self._shares)),
        }))
        self.qemu = Qemu(self._arguments(), [port.socket.fileno() for port in self.ports],
                         self._log, self._terminal)
        self.channel = Channel(self.qemu.agent_socket, self.name)

    def power_off(self) -> None:
        """Pulls the plug: all that has not reached a disk is lost."""
        if self.qemu:
            self.qemu.kill()
            self.qemu = None
            self.channel.close()
            for port in self.ports:
                port.go_deaf()

    def update_carriers(self) -> None:
        assert self.qemu
        for index, port in enumerate(self.ports):
            self.qemu.command("set_link", name=f"card{index}", up=port.cable.plugged)

    def connect(self, path: str) -> socket.socket:
        return open_tunnel(self.channel, path)

    def _boot_modules(self) -> dict[str, bytes]:
        if not self._siw:
            return self.kernel.boot_modules(["rdma_rxe", *self._modules])
        return {**self.kernel.boot_modules([*needed_modules(self._siw), *self._modules]),
                self._siw.name: self._siw.read_bytes()}

    def _arguments(self) -> list[str]:
        arguments = [
            *self._hardware, "-kernel", str(self.kernel.image), "-append", KERNEL_OPTIONS,
            "-initrd", str(self._directory / "initramfs"),
            "-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,"
                       "multidevs=remap"]
        for index, share in enumerate(self._shares):
            arguments += ["-virtfs",
                          f"local,path={escaped(share)},mount_tag=share{index},security_model=none"]
        for disk in self._disks:
            arguments += ["-drive",
                          f"file={escaped(disk)},format=raw,if=virtio,cache=unsafe,discard=unmap"]
        for index, port in enumerate(self.ports):
            arguments += [
                "-netdev", f"socket,id=cable{index},fd={port.socket.fileno()}",
                "-device", f"virtio-net-pci,id=card{index},netdev=cable{index},romfile=,"
                           f"mac=52:54:00:00:{index:02x}:{self.number:02x}"]
        return arguments
