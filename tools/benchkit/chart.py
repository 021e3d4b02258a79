"""The cost-disk suite as an SVG chart: a panel of bars for each job."""

from __future__ import annotations

import math
import textwrap
from html import escape

from .cost_tables import figures_of
from .jobs import Job
from .markdown import NOTHING, measured, title_of
from .results import Result
from .stacks import Ours, Stack
from .suites import NVME_OF, SUITES

MARGIN, LABEL_WIDTH, PANEL_WIDTH, VALUE_WIDTH = 16, 236, 216, 64
HEADING_HEIGHT, ROW_HEIGHT, BAR_HEIGHT, PANEL_TITLE_HEIGHT = 40, 20, 14, 34
OURS, BASELINE = "#0969da", "#bc4c00"

Rows = list[tuple[Stack, str]]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def row_top(panel_top: int, row: int) -> int:
    return panel_top + PANEL_TITLE_HEIGHT + row * ROW_HEIGHT


def ratio(result: Result, row: tuple[Stack, str], job: str) -> float:
    ours, peers = (figures_of(result, *each, job) for each in (row, (NVME_OF, "")))
    return ours["hosts"] / peers["hosts"] if ours and peers else 0


def panel(result: Result, rows: Rows, job: str, left: int, top: int) -> list[str]:
    """All panels have one scale."""
    largest = max(ratio(result, row, each) for row in rows for each in result.jobs)
    shapes = [text(left, row_top(top, 0) - 8, Job(job).title, 'font-weight="bold"')]
    for index, row in enumerate(rows):
        value, y = ratio(result, row, job), row_top(top, index)
        width = value / largest * (PANEL_WIDTH - VALUE_WIDTH)
        shapes += [f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" '
                   f'fill="{OURS if isinstance(row[0], Ours) else BASELINE}"/>',
                   text(left + width + 4, y + 11, f"{value:.1f}×" if value else NOTHING,
                        'font-size="11"')]
    return shapes


def chart(result: Result) -> str | None:
    """None if the peer was not measured."""
    rows = measured(SUITES["cost-disk"], result)
    if not result.builds(NVME_OF.name):
        return None
    bands = [jobs for direction in ("read", "write")
             if (jobs := [job for job in result.jobs if Job(job).direction == direction])]
    width = 2 * MARGIN + LABEL_WIDTH + PANEL_WIDTH * max(2, *map(len, bands))
    shapes = [text(MARGIN, 28, "Instructions for a request, cached on ext4; lower is better",
                   'font-size="16" font-weight="bold"')]
    top = HEADING_HEIGHT
    for jobs in bands:
        shapes += [text(MARGIN + LABEL_WIDTH - 8, row_top(top, index) + 11, title_of(*row),
                        'text-anchor="end"') for index, row in enumerate(rows)]
        for column, job in enumerate(jobs):
            shapes += panel(result, rows, job, MARGIN + LABEL_WIDTH + column * PANEL_WIDTH, top)
        top = row_top(top, len(rows))
    top += 8
    for line in textwrap.wrap(result.setting, math.floor(width / 6.4)):
        top += 15
        shapes.append(text(MARGIN, top, line, 'font-size="11" fill="#57606a"'))
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top + MARGIN}" '
        f'viewBox="0 0 {width} {top + MARGIN}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="12" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"])
