"""The three ways to a block device. Each makes a new device, and removes only that one."""

from __future__ import annotations

import re
import secrets
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from benchkit.hosts import Host
from labkit import LabError, Process, TimedOut, wait_for

from .facts import has_program, kernel_version, read_line
from .rig import Daemon, Rig, Server
from .watch import GRACE, end, last_words


class Client(Daemon):
    device: str

    def __init__(self, server: Server) -> None:
        super().__init__(server.rig, server.rig.site.client, "client")
        self.server = server

    def connect(self, command: str, *flags: str) -> None:
        self.launch(command, self.server.address, self.server.path.encrypt_flag, *flags)

    def _has_device(self) -> bool:
        raise NotImplementedError

    def _await_removal(self, remover: Process) -> None:
        """Not through the watch, which ends every wait after Ctrl-C."""
        try:
            wait_for(lambda: not remover.running and not self._has_device(), "it", 2 * GRACE)
        except TimedOut:
            raise LabError(f"the scratch device {self.device} is left; remove it with: "
                           f"{shlex.join(remover.argv)}{last_words(remover)}") from None


class Served(Client):
    """`serve`, with nbd-client."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._owner = ""
        socket = self.host.new_path("nbd")
        self.connect("serve", f"--socket={socket}")
        # Given no device, nbd-client has the kernel pick a free one.
        self._attacher = self.rig.spawn(self.host, "nbd-client", "-u", socket)
        self.rig.callback(self._force_detach)
        self.rig.watch.output(self._attacher)
        self._note_device()
        if not self._has_device():
            raise LabError("nbd-client gave no device; install one that is built with netlink"
                           + last_words(self._attacher))

    def stop(self) -> None:
        self.rig.run(self.host, "nbd-client", "-d", self.device)
        self.rig.watch.until(lambda: not self._has_device(), f"{self.device} to go")
        super().stop()

    def _note_device(self) -> None:
        if match := re.search(r"Connected (/dev/nbd\d+)", self._attacher.log):
            self.device = match[1]
            self._owner = self._present_owner()

    def _present_owner(self) -> str:
        return read_line(self.host, f"/sys/block/{PurePath(self.device).name}/pid")

    def _has_device(self) -> bool:
        """Once it is released, its number may be another program's."""
        return bool(self._owner) and self._present_owner() == self._owner

    def _force_detach(self) -> None:
        if not self._owner:
            with suppress(TimedOut):
                self._attacher.wait(GRACE)
            self._note_device()
        self.process.kill()  # so that the kernel fails what is in flight
        if self._has_device():
            self._await_removal(self.rig.spawn(self.host, "nbd-client", "-d", self.device))


class Attached(Client):
    """`attach`, under a name that no other device has."""

    def __init__(self, server: Server, driver: str) -> None:
        super().__init__(server)
        name = f"qualify-{secrets.token_hex(6)}"
        self.device = f"/dev/disk/by-id/rdma-nbd-{name}"
        self.rig.callback(self._force_detach)
        self.connect("attach", f"--frontend={driver}", f"--name={name}", "--foreground")

    def _has_device(self) -> bool:
        return self.host.machine.exists(self.device)

    def _force_detach(self) -> None:
        if hasattr(self, "process") and not self._has_device():
            end(self.process)  # it may be about to make one
        if self._has_device():
            self._await_removal(
                self.rig.spawn_ours(self.host, "client", "detach", "--force", self.device))


@dataclass(frozen=True)
class FrontEnd:
    name: str
    driver: str | None  # of `attach`; None for `serve`
    module: str
    sign_of_life: str
    oldest_kernel: tuple[int, int]

    def start(self, server: Server) -> Client:
        return Attached(server, self.driver) if self.driver else Served(server)

    def obstacle(self, rig: Rig) -> str | None:
        """Why the client's host cannot have it. Loads the module if need be."""
        host = rig.site.client
        if not self.driver and not has_program(host, "nbd-client"):
            return "there is no nbd-client; install it"
        if kernel_version(host) < self.oldest_kernel:
            return "it needs Linux {}.{} or later; boot such a kernel".format(*self.oldest_kernel)
        if self.driver == "ublk" and read_line(host, "/proc/sys/kernel/io_uring_disabled") == "2":
            return "io_uring is turned off; set the sysctl kernel.io_uring_disabled to 0 or 1"
        if not self._is_loaded(host):
            process = rig.watch.wait(rig.spawn(host, "modprobe", self.module))
            if not self._is_loaded(host):
                return (f"the kernel lacks the module {self.module}; install it, or boot a kernel "
                        f"that has it{last_words(process)}")
        return None

    def _is_loaded(self, host: Host) -> bool:
        return host.machine.exists(self.sign_of_life)


FRONT_ENDS = [FrontEnd("nbd-client", None, "nbd", "/sys/module/nbd", (0, 0)),
              FrontEnd("attach nbd", "nbd", "nbd", "/sys/module/nbd", (5, 14)),
              FrontEnd("attach ublk", "ublk", "ublk_drv", "/sys/class/misc/ublk-control", (6, 4))]
