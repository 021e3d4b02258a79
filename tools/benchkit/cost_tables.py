"""The results of the cost suites as Markdown: a summary, and a breakdown of each figure."""

from __future__ import annotations

from collections import Counter

from .jobs import Job
from .markdown import NOTHING, Row, measured, table, title_of
from .results import Result, Results
from .stacks import Ours, Stack
from .suites import SUITES, Suite

FUNCTIONS_SHOWN = 30


def figures_of(result: Result, stack: Stack, build: str, job: str) -> dict[str, float]:
    """Of the peer's cheapest run, or of our median one. Empty if there is none."""
    runs = sorted((each.figures for each in result.samples
                   if (each.stack, each.build, each.job) == (stack.name, build, job)),
                  key=lambda figures: figures["hosts"])
    return runs[len(runs) // 2 if isinstance(stack, Ours) else 0] if runs else {}


def thousands(count: float | None) -> str:
    return NOTHING if count is None else f"{count / 1e3:,.{int(count < 1e5)}f}"


def ratio_row(result: Result, ours: tuple[Stack, str], baseline: tuple[Stack, str]) -> Row:
    def cell(job: str) -> str:
        own, other = figures_of(result, *ours, job), figures_of(result, *baseline, job)
        if not own or not other:
            return NOTHING
        return f"{own['hosts'] / other['hosts']:.2f}"

    return [f"{title_of(*ours)} / {title_of(*baseline)}", *map(cell, result.jobs)]


def cost_tables(suite: Suite, result: Result) -> list[str]:
    header = ["", *(Job(job).title for job in result.jobs)]
    stacks = measured(suite, result)
    peer = suite.stacks[-1]
    ratios = [ratio_row(result, each, (peer, "")) for each in stacks if each[0] != peer]
    ratios += [ratio_row(result, (stack, build), (stack, first)) for stack, build in stacks
               if build != (first := result.builds(stack.name)[0])]

    def rows(figure: str) -> list[Row]:
        return [[title_of(*each), *(thousands(figures_of(result, *each, job).get(figure))
                                    for job in result.jobs)] for each in stacks]

    return [*table("Ratios of the hosts' instructions for a request; lower is better:",
                   header, ratios),
            *table("The hosts' instructions for a request, in thousands:", header, rows("hosts")),
            *table("Of those, the server's alone:", header, rows("server")),
            *table("Soft-RoCE's, which a card would take over:", header, rows("card")),
            *table("99th percentile of latency, in thousands of instructions, Soft-RoCE's "
                   "included:", header, rows("p99"))]


def breakdown_table(caption: str, kind: str, runs: dict[str, dict[str, float]]) -> list[str]:
    """A column for each build, of the figures whose names begin with `kind`."""
    costs = Counter({name: sum(run.get(name, 0) for run in runs.values())
                     for figures in runs.values() for name in figures if name.startswith(kind)})
    return table(caption, ["", *(build or "Thousands" for build in runs)],
                 [[f"`{name.removeprefix(kind)}`", *(thousands(run.get(name))
                                                     for run in runs.values())]
                  for name, _ in costs.most_common(FUNCTIONS_SHOWN)])


def breakdown(results: Results) -> str:
    blocks = []
    for name, result in results.items():
        suite = SUITES[name]
        for stack in suite.stacks if suite.kind == "cost" else ():
            for job in result.jobs if result.builds(stack.name) else ():
                runs = {build: figures_of(result, stack, build, job)
                        for build in result.builds(stack.name)}
                blocks += [f"## {name}: {stack.name}, {job}",
                           *breakdown_table("By thread:", "thread ", runs),
                           *breakdown_table("By function, without its callees:", "self ", runs),
                           *breakdown_table("By kernel function, with its callees:", "total ",
                                            runs)]
    return "".join(f"{block}\n\n" for block in blocks)
