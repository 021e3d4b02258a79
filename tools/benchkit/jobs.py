"""The fio job files in jobs/."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

DIRECTORY = Path(__file__).parent / "jobs"
UNITS = {"k": 1 << 10, "m": 1 << 20}


def job_names() -> list[str]:
    return sorted(path.stem for path in DIRECTORY.glob("*.fio"))


def read_options(path: Path) -> dict[str, str]:
    options = {}
    for line in path.read_text().splitlines():
        if line.startswith("include "):
            options.update(read_options(path.with_name(line.split()[1])))
        elif "=" in line and line[0] not in "#;":
            name, _, value = line.partition("=")
            options[name] = value
    return options


@dataclass(frozen=True)
class Job:
    name: str

    @property
    def options(self) -> dict[str, str]:
        return read_options(DIRECTORY / f"{self.name}.fio")

    @property
    def direction(self) -> str:
        """One of "read", "write", or "rw" for both."""
        return self.options["rw"].removeprefix("rand")

    @property
    def depth(self) -> int:
        return int(self.options["iodepth"])

    @property
    def block_bytes(self) -> int:
        size = self.options["bs"].lower()
        return int(size.rstrip("km")) * UNITS.get(size[-1], 1)

    @property
    def title(self) -> str:
        options = self.options
        order = "random" if options["rw"].startswith("rand") else "sequential"
        kind = f"{options['rwmixread']}% read" if self.direction == "rw" else self.direction
        manner = f"depth {self.depth}" if options["direct"] == "1" else "buffered"
        if "sync" in options:
            manner += ", FUA"
        if every := options.get("fdatasync"):
            manner += f", a flush after {'each' if every == '1' else every}"
        if "random_distribution" in options:
            manner += ", 90% in a tenth"
        return f"{options['bs'].upper()} {order} {kind}, {manner}"
