"""Results as Markdown."""

from __future__ import annotations

import statistics
from typing import Callable, Iterator

from .cost_tables import cost_tables
from .jobs import Job
from .markdown import NOTHING, Row, measured, table, title_of
from .results import Result, Results
from .stacks import Stack
from .suites import SUITES, Comparison, Suite


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}" if value >= 10 else f"{value:.1f}"


def spread(values: list[float]) -> str:
    half_range = (max(values) - min(values)) / 2
    return f" ±{half_range / statistics.median(values):.0%}" if len(values) > 1 else ""


def with_spread(values: list[float]) -> str:
    return number(statistics.median(values)) + spread(values) if values else NOTHING


def ratio_row(result: Result, comparison: Comparison, build: str, baseline_build: str) -> Row:
    stack, baseline = comparison.stack, comparison.baseline
    row = [f"{title_of(stack, build)} / {title_of(baseline, baseline_build)}"]
    for job in result.jobs:
        ratios = result.ratios(job, (stack.name, build), (baseline.name, baseline_build))
        if not ratios:
            row.append(NOTHING)
            continue
        row.append(f"{statistics.median(ratios):.2f}{spread(ratios)}")
    return row


def ratio_rows(suite: Suite, result: Result) -> Iterator[Row]:
    for comparison in suite.comparisons:
        baseline_builds = result.builds(comparison.baseline.name)
        for build in result.builds(comparison.stack.name):
            yield ratio_row(result, comparison, build, build if build in baseline_builds else "")
    for stack in suite.stacks:
        builds = result.builds(stack.name)
        for build in builds[1:]:
            yield ratio_row(result, Comparison(stack, stack), build, builds[0])


def speed_tables(suite: Suite, result: Result) -> list[str]:
    header = ["", *(Job(job).title for job in result.jobs)]

    def rows(figure: str, cell: Callable[[list[float]], str]) -> list[Row]:
        return [[title_of(stack, build),
                 *(cell(result.values(stack.name, build, job, figure)) for job in result.jobs)]
                for stack, build in measured(suite, result)]

    def median(values: list[float]) -> str:
        return number(statistics.median(values) if values else None)

    return [*table("Ratios of IOPS:", header, list(ratio_rows(suite, result))),
            *table("IOPS:", header, rows("iops", with_spread)),
            *table("99th percentile of latency, in µs:", header, rows("p99_us", median)),
            *table("CPU time for each request, in µs:", header, rows("cpu_us", median))]


def count_tables(suite: Suite, result: Result) -> list[str]:
    busy, idle = [], []
    roles = ("client", "server")
    stacks = {stack.name: stack for stack in suite.stacks}
    for sample in result.samples:
        title, figures = title_of(stacks[sample.stack], sample.build), sample.figures
        if sample.job == "idle":
            idle.append([title, *(f"{figures[f'{role}_cpu_percent']:.2f}%" for role in roles)])
            continue
        busy.append([f"{title}: {Job(sample.job).title}",
                     *(" / ".join(f"{figures[f'{role}_{name}'] / figures['requests']:.2f}"
                                  for role in roles)
                       for name in ("syscalls", "card_syscalls", "doorbells")),
                     " / ".join(f"{figures[f'{role}_allocations']:,.0f}" for role in roles),
                     f"{figures['requests']:,.0f}"])
    header = ["", "System calls", "Less those that arm a queue",
              "Doorbells", "Allocations, in all", "Requests"]
    return [*table("In the client / in the server:", header, busy),
            *table("Share of one CPU while attached and idle:",
                   ["", "Client", "Server"], idle)]


def crowd_table(result: Result, stack: Stack, build: str, job: str) -> list[str]:
    def median(figure: str, clients: int) -> float:
        return statistics.median(result.values(stack.name, build, job, figure, clients))

    counts = sorted({sample.clients for sample in result.samples})
    best = max(median("iops", count) for count in counts)
    memory = max(result.values(stack.name, build, job, "server_bytes_per_client", counts[-1]))
    return table(
        f"{title_of(stack, build)}; {Job(job).title} on each client. The server holds "
        f"{memory / (1 << 20):.1f} MiB for each client.",
        ["Busy clients", "Total IOPS", "Of the best", "Jain's index",
         "Slowest client, of the mean"],
        [[str(count), with_spread(result.values(stack.name, build, job, "iops", count)),
          f"{median('iops', count) / best:.0%}", f"{median('jain_index', count):.3f}",
          f"{median('slowest_share', count):.0%}"] for count in counts])


def crowd_tables(suite: Suite, result: Result) -> list[str]:
    return [block for stack, build in measured(suite, result) for job in result.jobs
            for block in crowd_table(result, stack, build, job)]


def markdown(results: Results) -> str:
    blocks = []
    for name, suite in SUITES.items():
        if result := results.get(name):
            tables = {"speed": speed_tables, "counts": count_tables, "clients": crowd_tables,
                      "cost": cost_tables}[suite.kind]
            blocks += [f"### {suite.title}", f"{suite.note} {result.setting}".strip(),
                       *tables(suite, result)]
            if result.failures:
                blocks.append(f"**Failed during this run:** {', '.join(result.failures)}.")
    return "\n\n".join(blocks) + "\n"
