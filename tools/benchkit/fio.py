"""Runs a series of jobs in one fio, and measures the hosts' CPUs during each."""

from __future__ import annotations

import json
import queue
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Callable, Sequence

from labkit import LabError, Process

from .hosts import Host, Testbed, stop
from .jobs import Job
from .stacks import FioOptions

RAMP_SHARE = 0.1  # of a job's time, run first and not counted
WARM_UP_SECONDS = 1.2  # the server takes up to a second to grant a cached file
MARK = "\a"  # what fio is made to print as a step begins


@dataclass
class Step:
    """One job, run on all its targets at once."""

    job: Job
    targets: Sequence[FioOptions]


@dataclass
class Outcome:
    request_count: int
    target_iops: list[float]
    p99_us: float  # of the slowest target
    busy_cpus: float

    def figures(self) -> dict[str, float]:
        iops = sum(self.target_iops)
        return {"iops": iops, "p99_us": self.p99_us, "cpu_us": self.busy_cpus / iops * 1e6}


def warm_up(jobs: Sequence[Job], target: FioOptions) -> list[Step]:
    """A step to run first and not count, if any job reads: the same reads, for longer."""
    return [Step(job, [{**target, "runtime": f"{WARM_UP_SECONDS * 1000:.0f}ms"}])
            for job in jobs if job.direction != "write"][:1]


def job_file(steps: Sequence[Step], common: FioOptions, has_marks: bool) -> str:
    lines = []
    for step in steps:
        for index, target in enumerate(step.targets):
            options = {**step.job.options, **common, **target}
            if index == 0 and has_marks:
                # fio sends the output of the last command to a file.
                options.update(stonewall="1", exec_prerun=r"printf '\a' >&2 && true")
            lines.append(f"[{step.job.name}]")
            # The engine goes first, since it defines options of its own.
            lines.append(f"ioengine={options.pop('ioengine')}")
            lines += [f"{name}={value}" for name, value in options.items()]
    return "\n".join(lines) + "\n"


def measure_busy_cpus(hosts: Sequence[Host], seconds: float) -> float:
    """Looks at the middle of a job that has just begun."""
    time.sleep(seconds * (RAMP_SHARE + 0.15))
    before = [host.cpu_ticks() for host in hosts]
    time.sleep(seconds * 0.7)
    after = [host.cpu_ticks() for host in hosts]
    return sum(host.cpu_count * (end[0] - start[0]) / max(end[1] - start[1], 1)
               for host, start, end in zip(hosts, before, after))


def wait_for_step(process: Process, marks: queue.SimpleQueue[str], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.running and time.monotonic() < deadline:
        try:
            marks.get(timeout=0.2)
            return
        except queue.Empty:
            pass
    if marks.empty():
        raise LabError(f"fio did not reach its next job: {process!r}")


def outcome_of(step: Step, reports: list[Any], busy_cpus: float) -> Outcome:
    sides = [report[direction] for report in reports for direction in ("read", "write")]
    request_count = sum(side["total_ios"] for side in sides)
    if request_count == 0:
        raise LabError(f"{step.job.name} completed no request; raise --seconds")
    p99 = max(side["lat_ns"]["percentile"]["99.000000"] for side in sides if side["total_ios"])
    target_iops = [report["read"]["iops"] + report["write"]["iops"] for report in reports]
    return Outcome(request_count, target_iops, p99 / 1e3, busy_cpus)


def start_fio(host: Host, cleanup: ExitStack, steps: Sequence[Step], options: FioOptions,
              mebibytes: int, seconds: float, ramp_share: float,
              echo: Callable[[str, bytes], None] | None = None) -> Process:
    """`echo` gets the output, with a mark as each step begins. That delays its first target."""
    path = f"{host.directory}/jobs.fio"
    host.machine.write(path, job_file(steps, {
        "size": f"{mebibytes}m", "runtime": f"{seconds * 1000:.0f}ms", "thread": "1",
        "ramp_time": f"{seconds * 1000 * ramp_share:.0f}ms", "allow_file_create": "0",
        "disk_util": "0", "clocksource": "clock_gettime", **options,
    }, has_marks=echo is not None))
    process = host.spawn(["env", "-C", host.directory, "fio", "--output-format=json", "--eta=never",
                          path], echo=echo)
    cleanup.callback(stop, process)
    return process


def read_reports(process: Process, seconds: float) -> list[Any]:
    """Waits for the end, and gives one for each job."""
    output = process.check(2 * seconds + 120).stdout
    return list(json.JSONDecoder().raw_decode(output, output.index("{"))[0]["jobs"])


def run_fio(bed: Testbed, steps: Sequence[Step], mebibytes: int, seconds: float,
            ramp: bool = True) -> list[Outcome]:
    """Without `ramp`, every request that fio made is counted."""
    marks: queue.SimpleQueue[str] = queue.SimpleQueue()

    def note_marks(stream: str, data: bytes) -> None:
        for _ in range(data.count(MARK.encode())):
            marks.put(MARK)

    with ExitStack() as cleanup:
        process = start_fio(bed.client, cleanup, steps, {}, mebibytes, seconds, RAMP_SHARE * ramp,
                            note_marks)
        busy_cpus = []
        for _ in steps:
            wait_for_step(process, marks, seconds + 120)
            busy_cpus.append(measure_busy_cpus(bed.hosts, seconds))
        reports = iter(read_reports(process, seconds))
    return [outcome_of(step, [next(reports) for _ in step.targets], busy)
            for step, busy in zip(steps, busy_cpus)]
