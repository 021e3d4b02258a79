"""Hosts whose OpenSSL has only what FIPS approves, and so no X25519."""

import subprocess
from pathlib import Path

import pytest

from harness import MiB, pattern
from harness.wiretap import TO_CLIENT, Wiretap

CONFIGURATION = """
openssl_conf = start
[start]
providers = providers
[providers]
approved = approved
[approved]
module = {module}
activate = 1
"""
# The start of the key_share extension in a ServerHello, by the group's name.
KEY_SHARES = {"X25519": bytes.fromhex("00330024001d0020"),
              "P-256": bytes.fromhex("0033004500170041")}


@pytest.fixture(scope="module")
def fips(tmp_path_factory):
    """The environment of a program on such a host."""
    directory = tmp_path_factory.mktemp("fips")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", directory / "provider.so",
                    Path(__file__).with_name("fips_provider.c"), "-lcrypto"], check=True)
    (directory / "openssl.cnf").write_text(CONFIGURATION.format(module=directory / "provider.so"))
    return {"OPENSSL_CONF": str(directory / "openssl.cnf")}


@pytest.mark.parametrize("limited", ["neither", "server", "client", "server and client"])
def test_an_encrypted_session_needs_only_approved_algorithms(native, fips, limited):
    server = native.start_server(native.image(MiB), env=fips if "server" in limited else {})
    tap = Wiretap(server)
    disk = native.start_client(tap.target, env=fips if "client" in limited else {}).connect()
    disk.pwrite(pattern(MiB), 0)
    assert disk.pread(MiB, 0) == pattern(MiB)
    groups = [name for name, start in KEY_SHARES.items() if tap.has_seen(start, TO_CLIENT)]
    assert groups == ["X25519" if limited == "neither" else "P-256"]
