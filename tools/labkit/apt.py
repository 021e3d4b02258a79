"""Unpacks Debian's packages into a directory. Nothing is installed."""

from __future__ import annotations

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from .errors import LabError
from .programs import output_of

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# On top of the host's settings, of which we want the proxy but not the hooks, pins or leniency.
SETTINGS = """
#clear APT::Update;
APT::Default-Release "{preferred}";
APT::Update::Error-Mode "any";
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
Dir::Etc::SourceList "{directory}/sources.list";
Dir::Etc::SourceParts "{directory}/empty";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "{directory}/empty";
Dir::State::Lists "{directory}/lists";
Dir::State::status "/dev/null";
Dir::Cache "{directory}";
"""


class Apt:
    def __init__(self, *options: str) -> None:
        """With no options, it has the host's own sources."""
        self._options = options

    def dependencies(self, package: str) -> list[str]:
        """Empty for a package that apt does not know."""
        try:
            listing = output_of("apt-cache", *self._options, "depends", package)
        except LabError:
            return []
        return re.findall(r"Depends: (\S+)", listing)

    def unpack(self, packages: Sequence[str], directory: Path) -> None:
        output_of("apt-get", *self._options, "download", *packages, cwd=directory)
        for archive in list(directory.glob("*.deb")):
            output_of("dpkg-deb", "--extract", archive, directory)
            archive.unlink()
        if not (directory / "lib").exists():
            (directory / "lib").symlink_to("usr/lib")


def debian_mirror() -> str:
    mirrors = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)",
                        "Origin: Debian", "Label: Debian").split()
    if not mirrors:
        raise LabError("apt knows no mirror of Debian's main archive; add one to its sources and "
                       "run `apt-get update` as root")
    return mirrors[0]


@contextmanager
def open_apt(suites: Sequence[str]) -> Iterator[Apt]:
    """Those of Debian's suites, on the host's mirror; the last wins. With none, the host's own."""
    if not suites:
        yield Apt()
        return
    mirror = debian_mirror()
    with tempfile.TemporaryDirectory(prefix="rdma-nbd-apt-") as scratch:
        directory = Path(scratch)
        (directory / "empty").mkdir()
        (directory / "lists" / "partial").mkdir(parents=True)
        (directory / "sources.list").write_text("".join(
            f"deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n"
            for suite in suites))
        (directory / "apt.conf").write_text(
            SETTINGS.format(directory=directory, preferred=suites[-1]))
        option = f"--config-file={directory}/apt.conf"
        try:
            output_of("apt-get", option, "update")
        except LabError as error:
            raise LabError(f"{error}; check that your mirror has {suites[-1]}, and that "
                           "debian-archive-keyring is up to date") from None
        yield Apt(option)
