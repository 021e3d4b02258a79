"""The programs of past releases, which `make releases` builds from the git history."""

from .node import CHECKOUT

RELEASES = [line for line in (CHECKOUT / "tests/releases").read_text().splitlines()
            if line and not line.startswith("#")]
FIRST_RELEASE, *COMPATIBLE_RELEASES = RELEASES


def release_binaries(commit=RELEASES[-1]):
    """Where a release's two programs are, for `binaries=`. By default the latest release's."""
    directory = CHECKOUT / "build/releases" / commit
    assert (directory / "rdma-nbd-server").exists(), f"{commit} is not built; run: make releases"
    return str(directory)
