"""Runs one suite on one testbed."""

from __future__ import annotations

import re
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Iterator

from labkit import LabError, MachineDied, Process

from .cost import Profiler
from .counts import Meter, idle_percents
from .crowd import run_crowd
from .fio import Step, run_fio, warm_up
from .hosts import Testbed
from .jobs import Job
from .perftest import run_perftest
from .results import Result, Sample, rival_figure
from .stacks import FioOptions, Ours, Perftest, Stack

IDLE_SECONDS = 3
PEER_ROUNDS_MIN = 3  # in a cost suite, since some of NVMe-oF's runs cost up to double


@dataclass
class Plan:
    stacks: list[Stack]
    jobs: list[Job]
    rounds: int
    seconds: float
    mebibytes: int
    client_counts: list[int]
    rivals: dict[str, list[Stack]]  # by stack: the peers that run beside it, job by job
    cache: str  # as in Suite


def build_of(stack: Stack) -> str:
    return stack.build.label if isinstance(stack, Ours) else ""


def label_of(stack: Stack) -> str:
    return f"{stack.name} {build_of(stack)}".strip()


class Runner:
    def __init__(self, bed: Testbed, file: str, peer_file: str, plan: Plan,
                 result: Result) -> None:
        """Peers stay attached to `peer_file`. We grant no file that another program has open."""
        self.bed, self.plan, self.result = bed, plan, result
        self.file, self.peer_file = file, peer_file
        self._failed: set[str] = set()
        self._started = time.monotonic()

    def compare(self) -> None:
        """Each round runs every stack, and starts one stack later than the round before."""
        stacks = self.plan.stacks
        with ExitStack() as cleanup:
            peers: dict[str, FioOptions] = {}
            for number in range(self.plan.rounds):
                turn = number % len(stacks)
                for stack in stacks[turn:] + stacks[:turn]:
                    if label_of(stack) not in self._failed:
                        with self._trying(stack):
                            self._take_turn(stack, number, peers, cleanup)

    def count(self) -> None:
        """Once, whatever the rounds: counts vary far less than speeds."""
        with ExitStack() as cleanup:
            meters = [Meter(self.bed, host, cleanup) for host in self.bed.hosts]
            for stack in self.plan.stacks:
                assert isinstance(stack, Ours)
                with self._trying(stack):
                    self._count(stack, {"server": meters[0], "client": meters[-1]})

    def crowd(self) -> None:
        for stack in self.plan.stacks:
            assert isinstance(stack, Ours)
            with self._trying(stack):
                self._crowd(stack)

    def cost(self) -> None:
        """Nothing else is attached meanwhile, since its idle work would be counted too."""
        profiler = Profiler(self.bed)
        for stack in self.plan.stacks:
            rounds = max(self.plan.rounds, 1 if isinstance(stack, Ours) else PEER_ROUNDS_MIN)
            with self._trying(stack):
                for number in range(rounds):
                    self._cost(stack, number, profiler)

    @contextmanager
    def _trying(self, stack: Stack) -> Iterator[None]:
        """A stack that fails is reported and left out, so that the others' figures are kept."""
        try:
            yield
        except MachineDied:
            raise
        except (LabError, OSError) as error:
            print(f"bench: {label_of(stack)} failed: {error}", file=sys.stderr)
            for role, process in stack.processes.items() if isinstance(stack, Ours) else ():
                print(f"The {role}'s log:\n{process.log}", file=sys.stderr)
            self._failed.add(label_of(stack))
            self.result.failures.append(label_of(stack))

    def _record(self, stack: Stack, number: int, samples: list[tuple[str, dict[str, float]]],
                clients: int = 1) -> None:
        self.result.samples += [Sample(stack.name, build_of(stack), job, number, figures, clients)
                                for job, figures in samples]
        speeds = "".join(f"{figures[name]:9.0f}" for _, figures in samples
                         for name in ("iops", "hosts") if name in figures)
        crowd = f" x {clients}" if clients > 1 else ""
        self._log(f"round {number + 1}  {label_of(stack) + crowd:24}{speeds}")

    def _log(self, line: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {line}", file=sys.stderr)

    def _warm_up(self, stack: Stack, target: FioOptions) -> list[Step]:
        storage = stack.storage
        may_grant = isinstance(storage, Ours) and storage.data_path != "staged"
        return warm_up(self.plan.jobs, target) if may_grant and self.plan.cache == "warm" else []

    def _cool_down(self) -> FioOptions:
        """Has fio empty the server's cache before a job, and come to no block twice."""
        if self.plan.cache != "cold":
            return {}
        return {"exec_prerun": f"sync {self.file} && dd if={self.file} iflag=nocache count=0",
                "norandommap": "0"}

    def _take_turn(self, stack: Stack, number: int, peers: dict[str, FioOptions],
                   peer_cleanup: ExitStack) -> None:
        plan = self.plan
        if isinstance(stack, Perftest):
            if number == 0:  # a yardstick only, and slow to start
                self._record(stack, number, [(job.name, run_perftest(self.bed, job, plan.seconds))
                                             for job in plan.jobs if job.direction != "rw"])
            return
        rivals = [rival for rival in plan.rivals.get(stack.name, ())
                  if rival.name not in self._failed]
        for peer in (stack, *rivals):
            if not isinstance(peer, Ours) and peer.name not in peers:
                peers[peer.name] = peer.attach(self.bed, self.peer_file, peer_cleanup)
        with ExitStack() as cleanup:
            own = peers.get(stack.name) or stack.attach(self.bed, self.file, cleanup)
            targets = {stack.name: own, **{rival.name: peers[rival.name] for rival in rivals}}
            order = list(targets)[::-1 if number % 2 else 1]
            steps = [Step(job, [targets[name]]) for job in plan.jobs for name in order]
            first = self._warm_up(stack, own)
            outcomes = iter(run_fio(self.bed, first + steps, plan.mebibytes,
                                    plan.seconds)[len(first):])
        # Or the next stack would pay for the write-back.
        self.bed.server.run("sync", self.file, self.peer_file)
        samples = []
        for job in plan.jobs:
            figures = {name: next(outcomes).figures() for name in order}
            samples.append((job.name, figures[stack.name] | {
                rival_figure(rival.name): figures[rival.name]["iops"] for rival in rivals}))
        self._record(stack, number, samples)

    def _cost(self, stack: Stack, number: int, profiler: Profiler) -> None:
        plan = self.plan
        with ExitStack() as cleanup:
            target = stack.attach(self.bed, self.file, cleanup)
            processes = stack.storage.processes if isinstance(stack.storage, Ours) else {}
            steps = [Step(job, [target | self._cool_down()]) for job in plan.jobs]
            figures = profiler.measure(self._warm_up(stack, target), steps,
                                       {each.pid: role for role, each in processes.items()},
                                       plan.mebibytes, plan.seconds)
        self.bed.server.run("sync", self.file)
        self._record(stack, number, [(job.name, each) for job, each in zip(plan.jobs, figures)])

    def _count(self, stack: Ours, meters: dict[str, Meter]) -> None:
        stack.env = {role: meter.new_env() for role, meter in meters.items()}
        samples = []
        with ExitStack() as cleanup:
            target = stack.attach(self.bed, self.file, cleanup)
            idle = idle_percents({"server": (self.bed.server, stack.processes["server"]),
                                  "client": (self.bed.client, stack.processes["client"])},
                                 IDLE_SECONDS)
            samples.append(("idle", {f"{role}_cpu_percent": idle[role] for role in idle}))
            for job in self.plan.jobs:
                before = {role: meter.read(stack.processes[role], stack.env[role])
                          for role, meter in meters.items()}
                outcome, = run_fio(self.bed, [Step(job, [target])], self.plan.mebibytes,
                                   self.plan.seconds, ramp=False)
                figures: dict[str, float] = {"requests": outcome.request_count}
                for role, meter in meters.items():
                    for name, total in meter.read(stack.processes[role], stack.env[role]).items():
                        figures[f"{role}_{name}"] = total - before[role][name]
                samples.append((job.name, figures))
        self._record(stack, 0, samples)

    def _crowd(self, stack: Ours) -> None:
        """All clients stay connected, so that the numbers of busy ones can be interleaved."""
        plan, most = self.plan, max(self.plan.client_counts)
        if any(job.direction != "read" for job in plan.jobs):
            raise LabError("the clients suite has only readers; choose other --jobs")
        with ExitStack() as cleanup:
            server = stack.start_server(self.bed, self.file, cleanup)
            empty = self._private_bytes(server)
            targets = []
            for started in range(1, most + 1):
                targets.append(stack.start_client(self.bed, cleanup, "--read-only"))
                if started in plan.client_counts:
                    self._log(f"{started} connected")
            steps = [Step(job, targets[:count]) for job in plan.jobs
                     for count in plan.client_counts]
            for number in range(plan.rounds):
                for step in steps:
                    figures = run_crowd(self.bed, step, plan.mebibytes, plan.seconds)
                    grown_bytes = self._private_bytes(server) - empty
                    figures["server_bytes_per_client"] = grown_bytes / most
                    self._record(stack, number, [(step.job.name, figures)], len(step.targets))

    def _private_bytes(self, server: Process) -> int:
        status = self.bed.server.machine.read_text(f"/proc/{server.pid}/status")
        return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) * 1024
