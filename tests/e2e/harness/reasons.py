"""The codes that say why a session was refused, interrupted or ended."""

import re

from .node import CHECKOUT

# Each code, with its verdict: "RETRY", "DENIED", "LOST" or "STOPPED".
VERDICTS = dict(re.findall(r'\{"([a-z-]+)", VERDICT_(\w+)\}',
                           (CHECKOUT / "common/base/error.c").read_text()))


def because(code):
    """The text that marks a message as having that reason, whatever its wording."""
    assert code in VERDICTS, f"common/base/error.c has no code '{code}'"
    return f"[{code}]"
