"""One interface to run commands and reach files, on the host or in a guest."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Optional, Sequence, TypeVar, Union

from . import agent
from .channel import DEFAULT_TIMEOUT, Channel
from .errors import TimedOut
from .process import Echo, Process

# A string is a shell script that stops at its first failure. A list is run as it is.
Command = Union[str, Sequence[object]]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

T = TypeVar("T")


def wait_for(condition: Callable[[], Optional[T]], what: str,
             timeout: float = DEFAULT_TIMEOUT) -> T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimedOut(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)
    return result


class Machine:
    """Failures of file operations raise the same OSError as they would locally."""

    name: str
    address: str
    channel: Channel

    wait_for = staticmethod(wait_for)

    @property
    def alive(self) -> bool:
        return hasattr(self, "channel") and self.channel.alive

    def spawn(self, command: Command, *, env: dict[str, str] | None = None,
              input: bytes | None = b"", echo: Echo | None = None) -> Process:
        """Starts a command. With `input=None` its stdin stays open, for `Process.feed`."""
        argv = ["sh", "-ec", command] if isinstance(command, str) else list(map(str, command))
        process = Process(self.channel, argv, env or {}, echo)
        if input is not None:
            process.feed(input, last=True)
        return process

    def run(self, command: Command, *, check: bool = True,
            timeout: float | None = DEFAULT_TIMEOUT, **options: Any) -> Process:
        """Runs a command to its end. Takes the options of `spawn` too."""
        process = self.spawn(command, **options)
        try:
            process.wait(timeout)
        except TimedOut:
            process.signal(signal.SIGKILL, group=True)
            raise
        return process.check() if check else process

    def read(self, path: str, offset: int = 0, length: int = -1) -> bytes:
        return bytes(self.channel.call("read", str(path), offset, length))

    def read_text(self, path: str) -> str:
        return self.read(path).decode()

    def write(self, path: str, data: bytes | str, offset: int | None = None,
              mode: int = 0o644) -> None:
        """Replaces or creates the file or, given an offset, changes that part of it."""
        data = data.encode() if isinstance(data, str) else bytes(data)
        self.channel.call("write", str(path), data, offset, mode)

    def stat(self, path: str) -> SimpleNamespace:
        return SimpleNamespace(**self.channel.call("stat", str(path)))

    def exists(self, path: str) -> bool:
        return bool(self.os("access", str(path), os.F_OK))

    def os(self, function: str, *arguments: Any) -> Any:
        """Calls a function of the `os` module, such as "listdir", on the machine."""
        return self.channel.call("os", function, *arguments)

    def connect(self, path: str) -> socket.socket:
        """Returns a socket on the host that is connected to a Unix socket on the machine."""
        raise NotImplementedError


class Native(Machine):
    """The host itself. Whatever it started dies when it is closed, or when we die."""

    name = "host"
    address = "127.0.0.1"

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._agent = subprocess.Popen(
                [sys.executable, "-I", Path(agent.__file__)], stdin=theirs.fileno(),
                env={**os.environ, "PATH": f"{SYSTEM_PATH}:{os.environ.get('PATH', '')}"},
                start_new_session=True)
        self.channel = Channel(ours, self.name)

    def __enter__(self) -> Native:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()
        self._agent.wait()

    def connect(self, path: str) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(path)
        return connection
