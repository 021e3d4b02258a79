"""Reads perf's samples, and tells whose instructions each one stands for."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Iterator

from labkit.programs import output_of

CARD, IDLE, SERVER = "card", "idle", "server"
HEADING = re.compile(r"(?P<thread>.*?) +(?P<pid>-?\d+)/-?\d+ +(?P<time>[\d.]+):")
KERNEL_START = 1 << 63


@dataclass(frozen=True)
class Frame:
    function: str
    place: str  # "kernel", a module, or a program's or library's file name
    is_kernel: bool = True

    def __str__(self) -> str:
        return f"{self.function} [{self.place}]"


@dataclass
class Stop:
    """One sample: where the CPU was when the profiling timer stopped it."""

    time: float
    pid: int
    thread: str
    frames: list[Frame]  # the innermost first


class KernelSymbols:
    """The host's perf would look the guest's addresses up in the host's kernel."""

    def __init__(self, kallsyms: str) -> None:
        rows = sorted((int(row[0], 16), row[2], row[3].strip("[]") if row[3:] else "kernel")
                      for row in map(str.split, kallsyms.splitlines()) if row[1] in "tTwW")
        self._starts = [start for start, _, _ in rows]
        self._frames = [Frame(function, place) for _, function, place in rows]

    def frame(self, address: int) -> Frame:
        return self._frames[bisect.bisect_right(self._starts, address) - 1]


def parse_stops(script: str, symbols: KernelSymbols) -> Iterator[Stop]:
    for block in script.split("\n\n"):
        heading, *lines = block.strip().split("\n")
        if not (match := HEADING.match(heading)):
            continue
        frames = []
        for line in lines:
            address, function, *_, file = line.split()
            if int(address, 16) < KERNEL_START:
                # Programs have no frame pointers, so only their innermost frame is right.
                frames.append(Frame(function, Path(file.strip("()")).name, is_kernel=False))
                break
            frames.append(symbols.frame(int(address, 16)))
        # Now and then the kernel cannot record a stack.
        yield Stop(float(match["time"]), int(match["pid"]), match["thread"],
                   frames or [Frame("[unknown]", "kernel")])


def read_stops(data: Path, symbols: KernelSymbols) -> list[Stop]:
    return list(parse_stops(output_of("perf", "script", "--force", "--no-inline", "--input", data,
                                      "--fields", "comm,pid,tid,time,ip,sym,dso"), symbols))


def owner_of(stop: Stop, programs: dict[int, str]) -> str:
    """CARD, IDLE, or a thread and its mode. `programs` names processes by their pid."""
    # Soft-RoCE's doorbell is a write(2), where a card's is a store to its registers.
    if any(each.place == "rdma_rxe" or each.function == "ib_uverbs_write" for each in stop.frames):
        return CARD
    if stop.pid == 0:
        is_halted = any(each.function == "default_idle" for each in stop.frames[:2])
        return IDLE if is_halted else "interrupts and the idle task"
    if stop.thread.startswith("kworker"):
        return "kworker"
    thread = re.sub(r"-\d+$", "", stop.thread)  # io_uring's workers carry a thread's id
    if stop.pid in programs:
        thread = f"{programs[stop.pid]}: {thread}"
    return f"{thread}, {'in the kernel' if stop.frames[0].is_kernel else 'own code'}"


def is_servers(stop: Stop, programs: dict[int, str]) -> bool:
    """NVMe-oF's target has no process, and borrows the kernel's threads."""
    return (programs.get(stop.pid) == SERVER
            or any(each.place in ("nvmet", "nvmet_rdma") for each in stop.frames))


def innermost(frames: list[Frame]) -> Frame:
    """A sample that falls due under a spin lock is taken in the unlock, so skip that."""
    return next((each for each in frames if not each.function.startswith("_raw_spin_unlock")),
                frames[0])


def tally(stops: Iterable[Stop], programs: dict[int, str]) -> Counter[str]:
    """Counts samples as "hosts" or "card", and the hosts' as the server's, by thread and by
    function."""
    counts: Counter[str] = Counter({"hosts": 0, CARD: 0, SERVER: 0})
    for stop in stops:
        owner = owner_of(stop, programs)
        if owner == CARD:
            counts[CARD] += 1
        elif owner != IDLE:
            counts[SERVER] += is_servers(stop, programs)
            counts.update(["hosts", f"thread {owner}", f"self {innermost(stop.frames)}",
                           *{f"total {frame}" for frame in stop.frames if frame.is_kernel}])
    return counts
