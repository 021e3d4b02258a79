"""What all tables of results share."""

from __future__ import annotations

from typing import Sequence

from .results import Result
from .stacks import Stack
from .suites import Suite

Row = list[str]
NOTHING = "-"


def table(caption: str, header: Row, rows: Sequence[Row]) -> list[str]:
    rows = [row for row in rows if set(row[1:]) != {NOTHING}]
    rule = ["---"] + ["---:"] * (len(header) - 1)
    lines = ["| " + " | ".join(row) + " |" for row in (header, rule, *rows)]
    return [caption, "\n".join(lines)] if rows else []


def title_of(stack: Stack, build: str) -> str:
    return f"{stack.title} ({build})" if build else stack.title


def measured(suite: Suite, result: Result) -> list[tuple[Stack, str]]:
    return [(stack, build) for stack in suite.stacks for build in result.builds(stack.name)]
