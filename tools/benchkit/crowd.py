"""The speeds of many clients, over a time in which all of them are running."""

from __future__ import annotations

import statistics
from contextlib import ExitStack

from .fio import Step, read_reports, start_fio
from .hosts import Testbed


def run_crowd(bed: Testbed, step: Step, mebibytes: int, seconds: float) -> dict[str, float]:
    """The ramp outlasts the jobs' staggered start, and the first to end stops the others."""
    seconds *= 2 + len(step.targets) / 8
    with ExitStack() as cleanup:
        process = start_fio(bed.client, cleanup, [step], {"exitall": "1"}, mebibytes, seconds,
                            ramp_share=0.4)
        speeds = [report[step.job.direction]["iops"] for report in read_reports(process, seconds)]
    mean = statistics.mean(speeds)
    return {"iops": sum(speeds), "slowest_share": min(speeds) / mean,
            "jain_index": mean ** 2 / statistics.mean(each ** 2 for each in speeds)}
