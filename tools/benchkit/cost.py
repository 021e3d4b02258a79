"""Counts the instructions of a request, in a guest whose clock counts them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from labkit import LabError

from .fio import WARM_UP_SECONDS, Step, job_file
from .hosts import Testbed
from .profile import SERVER, KernelSymbols, read_stops, tally

# Of three timers, in instructions. At depth 1 every request takes the same time, so a single timer
# can keep sampling the same few points of it.
PERIODS = (487_003, 601_021, 757_019)
INSTRUCTIONS_PER_SAMPLE = 1 / sum(1 / period for period in PERIODS)
RAMP_SHARE = 0.1  # of a job's time, left out
SHARE_MIN = 0.004  # of the hosts' cost; a function below it is not kept
SLOWDOWN_MAX = 200  # of the guest's clock against the host's


@dataclass
class Window:
    """The steady part of a job, in Unix time, and the requests that completed within it."""

    start: float
    end: float
    latencies: list[int]


def steady_window(log: str) -> Window:
    """Each line of fio's log is a completion: the time in whole ms, then the latency in ns."""
    rows = [tuple(map(int, line.split(",")[:2])) for line in log.splitlines()]
    times = sorted({time for time, _ in rows})
    if len(times) < 8:
        raise LabError("a job completed too few requests; raise --seconds")
    # The last requests complete in an emptying queue.
    start, end = times[int(len(times) * RAMP_SHARE)], times[int(len(times) * 0.95) - 1]
    return Window((start + 1) / 1e3, (end + 1) / 1e3,
                  sorted(latency for time, latency in rows if start < time <= end))


class Profiler:
    def __init__(self, bed: Testbed) -> None:
        assert bed.share
        self._host, self._share = bed.client, bed.share
        # The kernel would slow the sampling down, which takes it long by this clock.
        self._host.machine.write("/proc/sys/kernel/perf_cpu_time_max_percent", "0", offset=0)
        self._host.run("cp", "/proc/kallsyms", self._share)
        self._symbols = KernelSymbols((self._share / "kallsyms").read_text())

    def measure(self, warm_up: Sequence[Step], steps: Sequence[Step], programs: dict[int, str],
                mebibytes: int, seconds: float) -> list[dict[str, float]]:
        """For each step, the figures of `tally` as instructions for a request, and latencies."""
        results = self._record([*warm_up, *steps], mebibytes, seconds)
        stops = read_stops(results / "perf.data", self._symbols)
        all_figures = []
        for number, step in enumerate(steps, len(warm_up) + 1):
            window = steady_window((results / f"fio_lat.{number}.log").read_text())
            counts = tally((stop for stop in stops if window.start <= stop.time < window.end),
                           programs)
            if not counts["hosts"] or not counts["card"]:
                raise LabError(f"perf has no samples of {step.job.name}; check the guest's kernel")
            request_count = len(window.latencies)
            all_figures.append({
                "requests": request_count,
                "elapsed": (window.end - window.start) * 1e9 / request_count,
                "p99": window.latencies[int(request_count * 0.99)],
                **{name: round(count * INSTRUCTIONS_PER_SAMPLE / request_count)
                   for name, count in counts.items()
                   if count >= SHARE_MIN * counts["hosts"] or name == SERVER}})
        return all_figures

    def _record(self, steps: Sequence[Step], mebibytes: int, seconds: float) -> Path:
        """Writes to the guest's memory, and only then to the host, which takes the CPU long."""
        host, directory = self._host, self._host.new_path("profile")
        host.machine.os("mkdir", directory)
        host.machine.write(f"{directory}/jobs.fio", job_file(
            steps,
            {"size": f"{mebibytes}m", "runtime": f"{seconds * 1000:.0f}ms", "thread": "1",
             "stonewall": "1", "allow_file_create": "0", "disk_util": "0",
             "clocksource": "clock_gettime",
             "write_lat_log": "fio", "log_unix_epoch": "1", "log_entries": "65536"},
            has_marks=False))
        host.spawn(["env", "-C", directory, "perf", "record", "--quiet", "--all-cpus", "-g",
                    *(f"--event=cpu-clock/period={period}/" for period in PERIODS),
                    "--clockid=realtime", "--no-buildid",
                    "--no-bpf-event", "--mmap-pages=8M", "--output=perf.data",
                    "--", "fio", "--eta=never", "jobs.fio"]
                   ).check(120 + SLOWDOWN_MAX * (WARM_UP_SECONDS + seconds * len(steps)))
        host.run("mv", directory, self._share)
        return self._share / Path(directory).name
