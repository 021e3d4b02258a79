"""Unpacks Debian's packages into a folder. Nothing is installed."""

from __future__ import annotations

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from .errors import LabError
from .programs import output_of

RELEASE = "trixie"
BACKPORTS = f"{RELEASE}-backports"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# On top of the host's settings, of which we want the proxy but not the hooks, pins or leniency.
SETTINGS = """
#clear APT::Update;
APT::Default-Release "{preferred}";
APT::Update::Error-Mode "any";
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
Dir::Etc::SourceList "{folder}/sources.list";
Dir::Etc::SourceParts "{folder}/empty";
Dir::Etc::Preferences "/dev/null";
Dir::Etc::PreferencesParts "{folder}/empty";
Dir::State::Lists "{folder}/lists";
Dir::State::status "/dev/null";
Dir::Cache "{folder}";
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

    def unpack(self, packages: Sequence[str], folder: Path) -> None:
        output_of("apt-get", *self._options, "download", *packages, cwd=folder)
        for archive in list(folder.glob("*.deb")):
            output_of("dpkg-deb", "--extract", archive, folder)
            archive.unlink()
        if not (folder / "lib").exists():
            (folder / "lib").symlink_to("usr/lib")


def debian_mirror() -> str:
    mirrors = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)",
                        "Origin: Debian", "Label: Debian").split()
    if not mirrors:
        raise LabError("apt knows no mirror of Debian's main archive; add one to its sources and "
                       "run `apt-get update` as root")
    return mirrors[0]


@contextmanager
def open_apt(backports: bool) -> Iterator[Apt]:
    """The host's sources, or else Debian 13 and its backports on the host's mirror."""
    if not backports:
        yield Apt()
        return
    mirror = debian_mirror()
    with tempfile.TemporaryDirectory(prefix="rdma-nbd-apt-") as scratch:
        folder = Path(scratch)
        (folder / "empty").mkdir()
        (folder / "lists" / "partial").mkdir(parents=True)
        (folder / "sources.list").write_text("".join(
            f"deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n"
            for suite in (RELEASE, BACKPORTS)))
        (folder / "apt.conf").write_text(SETTINGS.format(folder=folder, preferred=BACKPORTS))
        option = f"--config-file={folder}/apt.conf"
        try:
            output_of("apt-get", option, "update")
        except LabError as error:
            raise LabError(f"{error}; check that your mirror has {BACKPORTS}, and that "
                           "debian-archive-keyring is up to date") from None
        yield Apt(option)
