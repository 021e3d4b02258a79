"""The codes that say why a session was refused, interrupted or ended."""

import re

from .node import CHECKOUT

# Each code, with its error class: "RETRY", "DENIED", "LOST" or "STOPPED".
CLASSES = dict(re.findall(r'\{"([a-z-]+)", ERROR_(\w+)\}',
                          (CHECKOUT / "common/base/error.c").read_text()))


def because(code):
    """The text that marks a message as having that reason, whatever its wording."""
    assert code in CLASSES, f"common/base/error.c has no code '{code}'"
    return f"[{code}]"
