"""What a run has measured, in the form that its JSON file has."""

from __future__ import annotations

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path


def rival_figure(peer: str) -> str:
    """Names the IOPS of a peer that ran the same job right before or after."""
    return f"iops_of_{peer}"


@dataclass
class Sample:
    stack: str
    build: str  # its label; empty for a peer, and where a run has one build
    job: str
    round: int
    figures: dict[str, float]
    clients: int = 1


@dataclass
class Result:
    """Of one suite."""

    setting: str  # the hosts, the date and the sizes, as a sentence
    samples: list[Sample] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def jobs(self) -> list[str]:
        return list(dict.fromkeys(sample.job for sample in self.samples))

    def builds(self, stack: str) -> list[str]:
        """Those in which the stack was measured."""
        return list(dict.fromkeys(each.build for each in self.samples if each.stack == stack))

    def values(self, stack: str, build: str, job: str, figure: str,
               clients: int = 1) -> list[float]:
        wanted = (stack, build, job, clients)
        return [each.figures[figure] for each in self.samples if figure in each.figures
                and (each.stack, each.build, each.job, each.clients) == wanted]

    def median(self, stack: str, build: str, job: str, figure: str,
               clients: int = 1) -> float | None:
        values = self.values(stack, build, job, figure, clients)
        return statistics.median(values) if values else None

    def ratios(self, job: str, stack: tuple[str, str], baseline: tuple[str, str]) -> list[float]:
        """Of IOPS, between two (stack, build): one for each pair of runs, or of the medians."""
        figure = rival_figure(baseline[0])
        paired = [each.figures["iops"] / each.figures[figure] for each in self.samples
                  if (each.stack, each.build, each.job) == (*stack, job) and figure in each.figures]
        ours, theirs = self.median(*stack, job, "iops"), self.median(*baseline, job, "iops")
        return paired or ([ours / theirs] if ours is not None and theirs else [])


Results = dict[str, Result]  # by suite


def save(results: Results, path: Path) -> None:
    path.write_text(json.dumps({name: asdict(each) for name, each in results.items()}, indent=1))


def load(path: Path) -> Results:
    return {name: Result(each["setting"], [Sample(**sample) for sample in each["samples"]],
                         each["failures"])
            for name, each in json.loads(path.read_text()).items()}
