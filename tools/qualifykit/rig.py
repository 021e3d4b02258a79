"""The hosts of a run, and the scratch files and processes of one step on them."""

from __future__ import annotations

import json
import signal
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from benchkit.hosts import Host, scratch_directory
from benchkit.stacks import Build, bracketed
from labkit import Process

from .watch import Watch, end


@dataclass(frozen=True)
class DataPath:
    name: str
    kind: str  # as --data-path and `status` call it
    is_encrypted: bool

    @property
    def encrypt_flag(self) -> str:
        return "--encrypt=on" if self.is_encrypted else "--encrypt=off"


DATA_PATHS = [DataPath("staged", "staged", False), DataPath("one-sided", "one-sided", False),
              DataPath("encrypted", "staged", True)]


@dataclass
class Site:
    """What all steps share. On one host, `server` is `client`."""

    server: Host
    client: Host
    build: Build
    env: dict[str, str]  # for our two programs alone
    watch: Watch
    address: str = ""
    libraries: dict[Host, str] = field(default_factory=dict)  # as `doctor` describes them
    used_devices: dict[Host, set[str]] = field(default_factory=dict)

    @property
    def hosts(self) -> dict[str, Host]:
        if self.server is self.client:
            return {"this host": self.server}
        return {"server": self.server, "client": self.client}


class Rig(ExitStack):
    """Whatever a step starts or makes through it is gone at the end of the `with` block."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site, self.watch = site, site.watch
        self.daemons: list[Process] = []
        # A process that waits for a device cannot end before the device does, so these go last.
        self._last = self.enter_context(ExitStack())
        self.callback(self.watch.must_run.clear)

    def spawn(self, host: Host, *command: object, env: dict[str, str] | None = None) -> Process:
        process = host.spawn(command, env=env)
        self._last.callback(end, process)
        return process

    def run(self, host: Host, *command: object) -> str:
        return self.watch.output(self.spawn(host, *command))

    def spawn_ours(self, host: Host, role: str, *arguments: object) -> Process:
        """A client that is killed leaves a file in its runtime directory, so that is ours."""
        env = {"RDMA_NBD_RUNTIME_DIR": f"{host.directory}/run", **self.site.env}
        return self.spawn(host, self.site.build.program(role), *arguments, env=env)

    def new_image(self, mebibytes: int) -> str:
        """In memory and allocated, as one-sided writes need."""
        server = self.site.server
        directory = self._last.enter_context(
            scratch_directory(server.machine, "/dev/shm", "qualify"))
        self.run(server, "fallocate", "-l", f"{mebibytes}M", f"{directory}/disk")
        return f"{directory}/disk"


class Daemon:
    """One of our programs, with a state directory and a control socket of its own."""

    process: Process

    def __init__(self, rig: Rig, host: Host, role: str) -> None:
        self.rig, self.host, self.role = rig, host, role
        self._control = f"--control={host.new_path('control')}"
        self._state = f"--state-dir={host.new_path('state')}"

    def launch(self, *arguments: str) -> None:
        pidfile = self.host.new_path("pid")
        self.process = self.rig.spawn_ours(self.host, self.role, *arguments, self._control,
                                           self._state, f"--key={self.host.key}",
                                           f"--pidfile={pidfile}")
        self.rig.daemons.append(self.process)
        self.rig.watch.must_run.append(self.process)
        self.rig.watch.until(lambda: self.host.machine.exists(pidfile), f"the {self.role} to start")

    def status(self) -> Any:
        """Healthy or not."""
        process = self.rig.watch.wait(self.rig.spawn_ours(self.host, self.role, "status", "--json",
                                                          self._control))
        return json.loads(process.stdout or self.rig.watch.output(process))

    def stop(self) -> None:
        """It must end cleanly."""
        self._signal(signal.SIGTERM)
        self.rig.watch.output(self.process)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.rig.watch.wait(self.process)

    def _signal(self, number: int) -> None:
        self.rig.watch.check()
        self.rig.watch.must_run.remove(self.process)
        self.process.signal(number)


class Server(Daemon):
    """Exports a new image, on a port that the kernel picks."""

    def __init__(self, rig: Rig, path: DataPath, mebibytes: int) -> None:
        super().__init__(rig, rig.site.server, "server")
        self.path, self.mebibytes = path, mebibytes
        self.image = rig.new_image(mebibytes)
        self.address = f"rdma://{bracketed(rig.site.address)}:0"
        self.start()
        self.address = self.status()["listeners"][0]["address"]

    def start(self) -> None:
        self.launch("export", self.image, f"--listen={self.address}",
                    f"--data-path={self.path.kind}", self.path.encrypt_flag)
