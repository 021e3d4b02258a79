"""The fabric's own rate for a job's size and depth: one RDMA READ or WRITE for each request."""

from __future__ import annotations

import math
import re
from contextlib import ExitStack

from .hosts import Testbed, stop, wait_until
from .jobs import Job
from .stacks import PERFTEST_PORT


def run_perftest(bed: Testbed, job: Job, seconds: float) -> dict[str, float]:
    port = bed.port + PERFTEST_PORT
    command = [f"ib_{job.direction}_bw", "--rdma_cm", "--CPU-freq", f"--port={port}",
               f"--size={job.block_bytes}", f"--tx-depth={job.depth}",
               f"--cq-mod={max(job.depth // 4, 1)}", f"--duration={math.ceil(seconds)}",
               "--output=bandwidth"]
    with ExitStack() as cleanup:
        server = bed.server.spawn(command)
        cleanup.callback(stop, server)
        wait_until(server, lambda: re.search(rf"LISTEN.*:{port}\b",
                                             bed.server.run("rdma", "resource", "show", "cm_id")))
        mebibytes_per_second = float(bed.client.run(*command, bed.address).split()[-1])
    return {"iops": mebibytes_per_second * (1 << 20) / job.block_bytes}
