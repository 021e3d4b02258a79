"""The host's programs that the lab runs for itself."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import Mapping

from .errors import LabError
from .machine import SYSTEM_PATH


def find_program(name: str) -> str:
    path = shutil.which(name, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")
    if not path:
        raise LabError(f"the lab needs {name}, which is missing; run `tools/setup lab`")
    return path


def output_of(program: str, *arguments: str | Path, cwd: Path | None = None,
              environment: Mapping[str, str] = os.environ) -> str:
    done = subprocess.run([find_program(program), *arguments], cwd=cwd, text=True,
                          stdin=subprocess.DEVNULL, capture_output=True,
                          env={**environment, "LC_ALL": "C"})
    if done.returncode != 0:
        raise LabError(f"{program} failed: {done.stderr.strip()}")
    return done.stdout
