"""The tmpfs suite as an SVG chart: a panel of bars for each job."""

from __future__ import annotations

import math
import statistics
import textwrap
from html import escape

from .jobs import Job
from .markdown import measured, title_of
from .results import Result
from .stacks import Ours, Perftest, Stack
from .suites import NVME_OF, SUITES
from .tables import number

MARGIN, LABEL_WIDTH, PANEL_WIDTH, VALUE_WIDTH = 16, 236, 216, 104
HEADING_HEIGHT, ROW_HEIGHT, BAR_HEIGHT, PANEL_TITLE_HEIGHT = 40, 20, 14, 34
OURS, BASELINE, PEER = "#0969da", "#bc4c00", "#8c959f"

Rows = list[tuple[Stack, str]]


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def row_top(panel_top: int, row: int) -> int:
    return panel_top + PANEL_TITLE_HEIGHT + row * ROW_HEIGHT


def panel(result: Result, rows: Rows, job: str, left: int, top: int) -> list[str]:
    medians = [result.median(stack.name, build, job, "iops") or 0 for stack, build in rows]
    shapes = [text(left, row_top(top, 0) - 8, Job(job).title, 'font-weight="bold"')]
    for row, ((stack, build), iops) in enumerate(zip(rows, medians)):
        width, y = iops / max(medians) * (PANEL_WIDTH - VALUE_WIDTH), row_top(top, row)
        colour = OURS if isinstance(stack, Ours) else BASELINE if stack is NVME_OF else PEER
        ratios = result.ratios(job, (stack.name, build), (NVME_OF.name, ""))
        ratio = f" ({statistics.median(ratios):.2f}×)" if ratios and stack is not NVME_OF else ""
        shapes += [f'<rect x="{left}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" '
                   f'fill="{colour}"/>',
                   text(left + width + 4, y + 11, number(iops) + ratio, 'font-size="11"')]
    return shapes


def chart(result: Result) -> str | None:
    """None if nothing was measured that it shows."""
    rows = [row for row in measured(SUITES["tmpfs"], result) if not isinstance(row[0], Perftest)]
    if not rows:
        return None
    bands = [jobs for direction in ("read", "write")
             if (jobs := [job for job in result.jobs if Job(job).direction == direction])]
    width = 2 * MARGIN + LABEL_WIDTH + PANEL_WIDTH * max(2, *map(len, bands))
    shapes = [text(MARGIN, 28, "IOPS on a tmpfs file, and the ratio to kernel NVMe-oF",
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
