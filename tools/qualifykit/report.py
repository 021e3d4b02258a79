"""The report that a run prints, in plain text to paste."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field

from benchkit.jobs import Job

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


@dataclass
class Result:
    name: str
    verdict: str = NOT_RUN
    summary: str = ""
    notes: list[str] = field(default_factory=list)
    speeds: dict[Job, float] = field(default_factory=dict)  # requests a second

    def lines(self) -> list[str]:
        notes = [line for note in self.notes for line in note.splitlines()]
        return [f"  {self.verdict:<8} {self.name:<24} {self.summary}".rstrip(),
                *(textwrap.fill(line, 100, initial_indent=" " * 11, subsequent_indent=" " * 13,
                                break_long_words=False, break_on_hyphens=False) for line in notes)]


def speed_text(job: Job, rate: float) -> str:
    if job.depth == 1:
        return f"{1e6 / rate:.0f} us" if rate else "none"
    if job.block_bytes >= 2 ** 20:
        return f"{rate * job.block_bytes / 2 ** 20:.0f} MiB/s"
    return f"{rate:.0f} IOPS"


@dataclass
class Report:
    sections: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # facts, by heading
    results: list[Result] = field(default_factory=list)

    def count(self, verdict: str) -> int:
        return sum(result.verdict == verdict for result in self.results)

    @property
    def has_passed(self) -> bool:
        return not self.count(FAILED)

    def text(self) -> str:
        lines = []
        for heading, facts in self.sections.items():
            lines += [heading, *(f"  {name:<10} {value}" for name, value in facts), ""]
        lines += ["Steps", *(line for result in self.results for line in result.lines()), ""]
        return "\n".join([*lines, *self._speeds(), self._verdict()])

    def _speeds(self) -> list[str]:
        measured = [result for result in self.results if result.speeds]
        if not measured:
            return []
        rows = [["Speeds", *(job.name for job in measured[0].speeds)],
                *([f"  {result.name}", *(speed_text(*each) for each in result.speeds.items())]
                  for result in measured)]
        return [*(f"{name:<24}" + "".join(f"{cell:>17}" for cell in cells)
                  for name, *cells in rows), ""]

    def _verdict(self) -> str:
        counts = ", ".join(f"{self.count(verdict)} {verdict.lower()}"
                           for verdict in (PASSED, FAILED, NOT_RUN))
        if not self.has_passed:
            return f"FAILED: {counts}. Mend what is named above, or send us this report."
        return f"PASSED{' as far as it ran' * bool(self.count(NOT_RUN))}: {counts}."
