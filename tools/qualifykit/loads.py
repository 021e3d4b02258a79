"""The I/O of a step: rounds that verify data, and jobs that measure speed."""

from __future__ import annotations

import json
import secrets
from typing import Any, Sequence

from benchkit.fio import Step, job_file
from benchkit.hosts import Host
from benchkit.jobs import Job
from labkit import LabError, Process

from .front_ends import Client
from .watch import how_it_ended

# Small requests travel inside messages, and large ones by RDMA READ and WRITE. The two jobs run
# at once, so that they can use different queues.
VERIFY = """
[global]
filename={device}
ioengine=libaio
direct=1
thread=1
allow_file_create=0
disk_util=0
clocksource=clock_gettime
rw=randwrite
randseed={seed}
verify=crc32c
verify_fatal=1
verify_state_save=0
[small]
size={edge}k
bssplit=512/20:4k/60:8k/20
iodepth=32
[large]
offset={edge}k
size={rest}k
bssplit=4k/15:16k/25:64k/30:256k/20:1m/10
iodepth=16
"""


def start_fio(client: Client, jobs: str) -> Process:
    path = client.host.new_path("fio")
    client.host.machine.write(path, jobs)
    return client.rig.spawn(client.host, "fio", "--output-format=json", "--eta=never", path)


def reports_of(client: Client, fio: Process) -> list[Any]:
    """Waits for it to succeed, and gives one for each job."""
    if client.rig.watch.wait(fio).status != 0:
        cause = "data came back wrong" if "verify" in fio.stderr else "I/O failed"
        raise LabError(f"{cause}: {how_it_ended(fio)}")
    return list(json.JSONDecoder().raw_decode(fio.stdout, fio.stdout.index("{"))[0]["jobs"])


def checksum(client: Client, host: Host, path: str, *flags: str) -> str:
    return client.rig.run(host, "bash", "-o", "pipefail", "-c", 'dd bs=1M status=none "$@" | cksum',
                          "checksum", f"if={path}", *flags)


def start_round(client: Client) -> Process:
    """Blanks the image first: a block of the last round would pass for a write that was lost."""
    server = client.server
    client.rig.run(server.host, "dd", "if=/dev/zero", f"of={server.image}", "bs=1M",
                   f"count={server.mebibytes}", "conv=notrunc")
    edge = server.mebibytes * 1024 // 8
    return start_fio(client, VERIFY.format(device=client.device, seed=secrets.randbits(31),
                                           edge=edge, rest=7 * edge))


def finish_round(client: Client, fio: Process) -> int:
    """Returns how many bytes were written and verified."""
    verified = [report["read"]["io_bytes"] for report in reports_of(client, fio)]
    if not all(verified):
        raise LabError("fio verified nothing; try another version of it")
    # A card that misplaces reads and writes alike gives back just what was written.
    if (checksum(client, client.host, client.device, "iflag=direct")
            != checksum(client, client.server.host, client.server.image)):
        raise LabError("the server's image differs from what the device reads back, so data lands "
                       "in the wrong place; keep real data off this card")
    return int(sum(verified))


def measure(client: Client, jobs: Sequence[Job], seconds: float) -> list[float]:
    """The requests a second of each job."""
    steps = [Step(job, [{"filename": client.device}]) for job in jobs]
    fio = start_fio(client, job_file(steps, {
        "ioengine": "libaio", "runtime": f"{seconds * 1000:.0f}ms", "stonewall": "1", "thread": "1",
        "allow_file_create": "0", "disk_util": "0", "clocksource": "clock_gettime",
    }, has_marks=False))
    return [report[job.direction]["iops"] for job, report in zip(jobs, reports_of(client, fio))]
