"""What our programs do for each request, counted from outside them."""

from __future__ import annotations

import re
import struct
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Iterator

from labkit import LabError, Process
from labkit.guest import CHECKOUT

from .hosts import Host, Testbed

LIBRARY = CHECKOUT / "build/tools/counter.so"
TRACING = "/sys/kernel/tracing"
EVENT = "events/raw_syscalls/sys_enter"


@contextmanager
def on_one_cpu(bed: Testbed) -> Iterator[None]:
    """A tracepoint patches the kernel's code, which a guest survives only on one CPU."""
    switches = [f"/sys/devices/system/cpu/cpu{number}/online"
                for number in range(1, bed.server.cpu_count) if bed.is_lab]
    with ExitStack() as cleanup:
        for switch in switches:
            bed.server.machine.write(switch, "0", offset=0)
            cleanup.callback(bed.server.machine.write, switch, "1", offset=0)
        yield


class Meter:
    """Counts for the programs on one host, in a tracing instance of its own."""

    def __init__(self, bed: Testbed, host: Host, cleanup: ExitStack) -> None:
        if not LIBRARY.exists():
            raise LabError(f"{LIBRARY} is missing; run `make bench-tools`")
        self._bed, self._host, machine = bed, host, host.machine
        self._library = host.new_path("so")
        machine.write(self._library, LIBRARY.read_bytes())
        if not machine.exists(f"{TRACING}/instances"):
            host.run("mount", "-t", "tracefs", "tracefs", TRACING)
            cleanup.callback(host.run, "umount", TRACING)
        self._instance = f"{TRACING}/instances/{Path(host.directory).name}"
        with on_one_cpu(bed):
            machine.os("mkdir", self._instance)
            cleanup.callback(self._remove_instance)
            machine.write(f"{self._instance}/{EVENT}/trigger", "hist:keys=common_pid:size=16384")

    def _remove_instance(self) -> None:
        with on_one_cpu(self._bed):
            self._host.machine.os("rmdir", self._instance)

    def new_env(self) -> dict[str, str]:
        return {"LD_PRELOAD": self._library, "BENCH_COUNTERS": self._host.new_path("counters")}

    def read(self, process: Process, env: dict[str, str]) -> Counter[str]:
        """The totals so far of a program that was started with `env`."""
        machine, threads = self._host.machine, self._host.threads(process)
        rows = re.findall(r"common_pid: +(\d+) \} hitcount: +(\d+)",
                          machine.read_text(f"{self._instance}/{EVENT}/hist"))
        calls = sum(int(count) for thread, count in rows if int(thread) in threads)
        counters = machine.read(env["BENCH_COUNTERS"])
        doorbells, soft, arms, allocations = struct.unpack("4Q", counters)
        if not (calls and doorbells and allocations):  # starting up takes some of each
            raise LabError(f"the counters do not see {process.argv[0]}; use a plain, dynamically "
                           "linked build, outside any container")
        return Counter(syscalls=calls - soft, card_syscalls=calls - soft - arms,
                       doorbells=doorbells, allocations=allocations)


def cpu_seconds(host: Host, process: Process) -> dict[int, float]:
    """By thread."""
    times = {}
    for thread in host.threads(process):
        try:
            schedstat = host.machine.read(f"/proc/{process.pid}/task/{thread}/schedstat")
        except (FileNotFoundError, ProcessLookupError):
            continue
        times[thread] = int(schedstat.split()[0]) / 1e9
    return times


def idle_percents(programs: dict[str, tuple[Host, Process]], seconds: float) -> dict[str, float]:
    before = {role: cpu_seconds(*program) for role, program in programs.items()}
    time.sleep(seconds)
    return {role: 100 / seconds * sum(spent - before[role].get(thread, 0)
                                      for thread, spent in cpu_seconds(*program).items())
            for role, program in programs.items()}
