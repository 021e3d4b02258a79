"""Directories that are slow to make, in a cache that all checkouts and test workers share."""

from __future__ import annotations

import fcntl
import os
import shutil
from pathlib import Path
from typing import Callable


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rdma-nbd" / "lab"


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """Returns the directory, which appears only once `fill` has completed it under another name."""
    directory = cache_directory() / name
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{directory}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not directory.exists():
                partial = Path(f"{directory}.partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                fill(partial)
                partial.rename(directory)
    return directory
