"""The machines that a run uses, and what it starts and creates on them."""

from __future__ import annotations

import itertools
import shlex
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from labkit import LabError, Machine, MachineDied, Process, TimedOut, agent, wait_for
from labkit.channel import Channel
from labkit.machine import SYSTEM_PATH

# The agent expects one descriptor for both directions, and ssh gives it two.
START_AGENT = f"""
import os
os.environ["PATH"] += ":{SYSTEM_PATH}"
send = send_message
send_message = lambda _, message: send(1, message)
Agent(0).serve()
"""


class SshHost(Machine):
    """A host with Python 3.9 or later. Whatever we started dies with the connection."""

    def __init__(self, ssh: Sequence[str], name: str) -> None:
        self.name = name
        source = Path(agent.__file__).read_text().partition("\nif __name__")[0] + START_AGENT
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that it outlives Ctrl-C and can clean up.
            self._ssh = subprocess.Popen([*ssh, name, f"python3 -Ic {shlex.quote(source)}"],
                                         stdin=theirs.fileno(), stdout=theirs.fileno(),
                                         start_new_session=True)
        self.channel = Channel(ours, name)

    def __enter__(self) -> SshHost:
        try:
            self.os("getpid")
        except MachineDied:
            raise LabError(f"cannot run python3 on {self.name}; check that ssh logs in there "
                           "without a prompt") from None
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
        self._ssh.wait()


@contextmanager
def scratch_directory(machine: Machine, parent: str, tool: str = "bench") -> Iterator[str]:
    directory = machine.run(
        ["mktemp", "-d", "-p", parent, f"rdma-nbd-{tool}.XXXXXX"]).stdout.strip()
    try:
        yield directory
    finally:
        machine.run(["rm", "-rf", "--one-file-system", directory])


def stop(process: Process) -> None:
    process.signal(signal.SIGTERM)
    try:
        process.wait(30)
    except TimedOut:
        process.kill()
        raise


def wait_until(process: Process, condition: Callable[[], object]) -> None:
    """Fails at once if the process ends first."""
    wait_for(lambda: not process.running or condition(), f"{process.argv[0]} to start")
    if not process.running:
        raise LabError(f"ended too early: {process!r}")


class Host:
    """A machine, with a directory for our own files."""

    def __init__(self, machine: Machine, cleanup: ExitStack, tool: str = "bench") -> None:
        self.machine = machine
        self.directory = cleanup.enter_context(scratch_directory(machine, "/tmp", tool))
        self.key = f"{self.directory}/key"
        self.cpu_count: int = machine.os("cpu_count")
        self._numbers = itertools.count()

    def new_path(self, suffix: str) -> str:
        return f"{self.directory}/{next(self._numbers)}.{suffix}"

    def spawn(self, command: Sequence[object], **options: Any) -> Process:
        try:
            return self.machine.spawn(command, **options)
        except FileNotFoundError:
            raise LabError(f"{self.machine.name} has no {command[0]}; build or install it "
                           "(`tools/setup --list bench` names the packages)") from None

    def run(self, *command: object) -> str:
        return self.spawn(command).check().stdout

    def start(self, cleanup: ExitStack, command: Sequence[object], pidfile_flag: str,
              env: dict[str, str] | None = None) -> Process:
        """Starts a daemon in the foreground, and waits for its pid file."""
        pidfile = self.new_path("pid")
        process = self.spawn([*command, f"{pidfile_flag}={pidfile}"], env=env)
        cleanup.callback(stop, process)
        wait_until(process, lambda: self.machine.exists(pidfile))
        return process

    def load_module(self, name: str) -> None:
        if not self.machine.exists(f"/sys/module/{name}"):
            self.run("modprobe", name)

    def cpu_ticks(self) -> tuple[int, int]:
        """Busy and total ticks, over all CPUs."""
        ticks = list(map(int, self.machine.read("/proc/stat", 0, 256).split()[1:9]))
        idle, iowait, steal = ticks[3], ticks[4], ticks[7]
        return sum(ticks) - idle - iowait - steal, sum(ticks)

    def threads(self, process: Process) -> list[int]:
        return list(map(int, self.machine.os("listdir", f"/proc/{process.pid}/task")))


@dataclass
class Testbed:
    """In the lab, and for the native suite, the server and the client are one host."""

    server: Host
    client: Host
    address: str
    port: int  # the first of those that we may listen on
    description: str
    is_lab: bool
    share: Path | None = None  # a directory that a guest and this host both write to

    @property
    def hosts(self) -> list[Host]:
        return [self.server] if self.server is self.client else [self.server, self.client]

    def share_key(self, server_program: str) -> None:
        self.server.run(server_program, "keygen", self.server.key)
        if self.client is not self.server:
            key = self.server.machine.read(self.server.key)
            self.client.machine.write(self.client.key, key, mode=0o600)

    @contextmanager
    def new_file(self, parent: str, mebibytes: int) -> Iterator[str]:
        """A backing file with every block written, in a directory of its own."""
        with scratch_directory(self.server.machine, parent) as directory:
            self.server.run("dd", "if=/dev/zero", f"of={directory}/disk", "bs=1M",
                            f"count={mebibytes}", "conv=fsync")
            yield f"{directory}/disk"
