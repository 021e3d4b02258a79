"""Every wait of a run, so that each ends by a time limit, by Ctrl-C, or by a program's death."""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from pathlib import PurePath
from typing import Callable

from labkit import LabError, Process, TimedOut

PAUSE = 0.02
GRACE = 15  # seconds that a process gets to end, in a clean-up


class Interrupted(Exception):
    """The user wants the run to end."""


def title(process: Process) -> str:
    program, *rest = process.argv
    name = PurePath(program).name
    return f"{name} {rest[0]}" if name.startswith("rdma-nbd-") else name


def last_words(process: Process, count: int = 4) -> str:
    return "".join(f"\n{line}" for line in process.stderr.splitlines()[-count:])


def how_it_ended(process: Process) -> str:
    if process.status is None:
        return f"the host of {title(process)} stopped answering; see its console and its dmesg"
    how = f"by signal {-process.status}" if process.status < 0 else f"with {process.status}"
    return f"{title(process)} ended {how}{last_words(process)}"


def end(process: Process) -> None:
    """For a clean-up: asks first, then kills."""
    for number in signal.SIGTERM, signal.SIGKILL:
        process.signal(signal.SIGCONT, group=True)
        process.signal(number, group=True)
        with suppress(TimedOut):
            process.wait(GRACE)
            return
    raise LabError(f"{title(process)} (process {process.pid}) is stuck in the kernel; see dmesg, "
                   "and reboot if it stays")


class Watch:
    """A signal only sets a flag, so it can neither cut a clean-up short nor come before one."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.is_interrupted = False
        self.must_run: list[Process] = []
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, self._interrupt)

    def until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + self.limit
        while True:
            self.check()
            if condition():
                return
            if time.monotonic() > deadline:
                raise TimedOut(f"waited {self.limit:g} s for {what}; see dmesg for why it hangs, "
                               "or raise --limit on a slow host")
            time.sleep(PAUSE)

    def wait(self, process: Process) -> Process:
        self.until(lambda: not process.running, f"{title(process)} to end")
        return process

    def output(self, process: Process) -> str:
        """Waits for it to succeed."""
        if self.wait(process).status != 0:
            raise LabError(how_it_ended(process))
        return process.stdout

    def check(self) -> None:
        if self.is_interrupted:
            raise Interrupted
        for process in self.must_run:
            if not process.running:
                raise LabError(how_it_ended(process))

    def _interrupt(self, *_: object) -> None:
        self.is_interrupted = True
