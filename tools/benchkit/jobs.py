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
        order = "random" if self.options["rw"].startswith("rand") else "sequential"
        manner = f"depth {self.depth}" if self.options["direct"] == "1" else "buffered"
        return f"{self.options['bs'].upper()} {order} {self.direction}, {manner}"
