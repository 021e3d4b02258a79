"""The steps of a run. Each raises if it fails, and otherwise notes what it showed."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from functools import partial
from typing import Callable, Sequence

from benchkit.hosts import Host
from benchkit.jobs import Job
from labkit import LabError

from .front_ends import FRONT_ENDS, Client, FrontEnd
from .loads import finish_round, measure, start_round
from .report import Result
from .rig import DATA_PATHS, DataPath, Rig, Server, Site
from .watch import how_it_ended


class NotRun(Exception):
    """The message says what the host lacks."""


@dataclass(frozen=True)
class Effort:
    mebibytes: int
    seconds: float  # for which a step begins new rounds; it always does one
    speed_jobs: Sequence[Job]
    speed_seconds: float
    kill_paths: Sequence[DataPath]


FULL = Effort(128, 12, [Job(name) for name in ("randread-4k-1", "randread-4k-32", "randwrite-4k-32",
                                               "read-1m-4", "write-1m-4")], 2, DATA_PATHS)
SHORT = Effort(4, 0, [Job("randread-4k-32")], 0.2, DATA_PATHS[:2])

Step = Callable[[Rig, Result], None]


def doctor(host: Host, rig: Rig, result: Result, *arguments: str) -> None:
    process = rig.watch.wait(rig.spawn_ours(host, "client", "doctor", *arguments, "--json",
                                            f"--key={host.key}"))
    try:
        findings = json.loads(process.stdout)["findings"]
    except ValueError:
        raise LabError(f"it gave no findings: {how_it_ended(process)}") from None
    for finding in findings:
        if finding["topic"] == "libraries":
            rig.site.libraries[host] = finding["text"]
        if finding["verdict"] in ("warning", "failure"):
            result.notes.append("{verdict}: {topic}: {text}".format(**finding))
    if process.status != 0:
        raise LabError(how_it_ended(process))


def doctor_with_server(effort: Effort, rig: Rig, result: Result) -> None:
    server = Server(rig, DATA_PATHS[0], effort.mebibytes)
    doctor(rig.site.client, rig, result, server.address)
    server.stop()


def check_path(client: Client) -> None:
    """A pass must be that of the data path which it is listed under."""
    status, wanted = client.status(), client.server.path
    path, transfers = status["paths"][0], status["counters"]["one_sided_transfers"]
    if (path["data_path"], path["encrypted"], transfers > 0) != (
            wanted.kind, wanted.is_encrypted, wanted.kind == "one-sided"):
        raise LabError(f"I/O did not take the {wanted.name} path ({path['data_path']}, with "
                       f"{transfers} one-sided transfers); the programs' logs say why")
    client.rig.site.used_devices.setdefault(client.host, set()).add(path["rdma_device"])


def note_servers_device(server: Server) -> None:
    server.rig.site.used_devices.setdefault(server.host, set()).update(
        path["rdma_device"] for session in server.status()["exports"][0]["sessions"]
        for path in session["paths"])


def check_no_reconnect(client: Client) -> None:
    """The client hides a broken connection from fio, but a sound card breaks none."""
    status = client.status()
    if count := status["counters"]["reconnects"]:
        raise LabError(f"the connection broke {count} times under load; check the network's "
                       f"counters and dmesg\nthe last error: {status['last_error']}")


def verified_io(effort: Effort, front_end: FrontEnd, path: DataPath, rig: Rig,
                result: Result) -> None:
    if obstacle := front_end.obstacle(rig):
        raise NotRun(obstacle)
    client = front_end.start(Server(rig, path, effort.mebibytes))
    deadline, verified = time.monotonic() + effort.seconds, 0
    while not verified or time.monotonic() < deadline:
        verified += finish_round(client, start_round(client))
    check_path(client)
    if client.server.host not in rig.site.used_devices:
        note_servers_device(client.server)
    rates = measure(client, effort.speed_jobs, effort.speed_seconds)
    check_no_reconnect(client)
    client.stop()
    client.server.stop()
    result.summary = f"{verified / 2 ** 20:.0f} MiB verified"
    result.speeds = dict(zip(effort.speed_jobs, rates))


def kill_in_a_round(client: Client) -> bool:
    """Returns whether the load was still going when the server died."""
    def writes() -> int:
        return int(client.status()["counters"]["writes"])

    before = writes()
    fio = start_round(client)
    client.rig.watch.until(lambda: not fio.running or writes() > before, "the load")
    client.server.kill()
    client.rig.watch.until(lambda: client.status()["state"] != "live", "the client to notice")
    was_loaded = fio.running and bool(client.status()["oldest_request_seconds"])
    client.server.start()
    finish_round(client, fio)
    return was_loaded


def server_kill(effort: Effort, path: DataPath, rig: Rig, result: Result) -> None:
    front_end = next((each for each in FRONT_ENDS if not each.obstacle(rig)), None)
    if not front_end:
        raise NotRun("the client's host has no front end; run 'modprobe nbd' there to see why")
    client = front_end.start(Server(rig, path, effort.mebibytes))
    deadline, hits = time.monotonic() + effort.seconds, 0

    def has_had_enough() -> bool:
        nonlocal hits
        hits += kill_in_a_round(client)
        return hits > 0 and time.monotonic() >= deadline

    rig.watch.until(has_had_enough, "a kill that meets requests in flight")
    check_path(client)
    client.stop()
    client.server.stop()
    result.summary = f"resumed after {hits} {'kill' if hits == 1 else 'kills'} under load"


def host_steps(site: Site) -> dict[str, Step]:
    return {f"doctor, {name}": partial(doctor, host) for name, host in site.hosts.items()}


def link_steps(effort: Effort) -> dict[str, Step]:
    """Those that need the server's address."""
    steps: dict[str, Step] = {"doctor, with a server": partial(doctor_with_server, effort)}
    for front_end in FRONT_ENDS:
        for path in DATA_PATHS:
            steps[f"{front_end.name}, {path.name}"] = partial(verified_io, effort, front_end, path)
    for path in effort.kill_paths:
        steps[f"server kill, {path.name}"] = partial(server_kill, effort, path)
    return steps
