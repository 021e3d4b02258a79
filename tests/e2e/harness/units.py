"""Sizes and test data."""

import random

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30
TiB = 1 << 40


def pattern(length, seed=0):
    """Bytes that never repeat, and are the same for the same seed."""
    return random.Random(seed).randbytes(length)
