"""The manual lists the reason codes that the programs have."""

import re

from harness import CHECKOUT
from harness.reasons import CLASSES

OUTCOMES = {"RETRY": "May pass", "DENIED": "Needs a change", "LOST": "Final", "STOPPED": "Stopped"}


def test_the_manual_gives_each_code_with_its_outcome():
    manual = (CHECKOUT / "docs/troubleshooting.md").read_text()
    section = manual.partition("\n## Reason codes\n")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `([a-z-]+)` \| ([^|]+) \|", section, re.M)
    assert sorted(listed) == sorted((code, OUTCOMES[error_class])
                                    for code, error_class in CLASSES.items())


def test_every_reason_has_a_code():
    names = re.findall(r"^\tREASON_\w+", (CHECKOUT / "common/base/error.h").read_text(), re.M)
    assert len(names) == len(CLASSES) > 0
