"""The commands of the README and the manual, so that tests can run them as written."""

import re
import textwrap

from .node import CHECKOUT


def blocks(page, heading, **placeholders):
    """The indented blocks between a heading and the next, with HOST and the like filled in."""
    text = (CHECKOUT / page).read_text()
    section = re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", text, re.M | re.S)[1]
    for name, value in placeholders.items():
        section = re.sub(rf"\b{name}\b", value, section)
    indented = re.findall(r"(?<=\n\n)(?:    .*\n)+", "\n" + section)
    found = [textwrap.dedent(block) for block in indented]
    assert found, f"{page} has no commands under '{heading}'"
    return found
