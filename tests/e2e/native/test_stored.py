"""Today's programs on the files that each release wrote, as tests/stored/record kept them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness import Client, MiB, Server, assert_explains, because, pattern
from harness.node import CHECKOUT
from harness.release import COMPATIBLE_RELEASES, FIRST_RELEASE, RELEASES

DIGITS = "0123456789abcdef0123456789abcdef"
NAMED_ID = "62c00ffba322b70e22f07f3b726eb723"
HASHED_DIGITS = "6ed2977b543d4e215c1a0103289450f4"
SAVED_ID = "648ac97c5ce3c15636320e46d708c167"


class Site:
    """A copy of a release's files, which the programs see at /media, where they were written."""

    def __init__(self, node, release):
        self.node = node
        self.path = Path(shutil.copytree(CHECKOUT / "tests/stored" / release, node.path("site")))
        for private in "site.psk", "server.state", "client.state":
            (self.path / private).chmod(0o700)
        self.ids = {"named": NAMED_ID, "digits": HASHED_DIGITS}
        if release != FIRST_RELEASE:
            self.ids.update(digits=DIGITS, saved=SAVED_ID)
        for name in self.ids:
            modified = self.export_state(name)["modified_ns"]
            os.utime(node.image(MiB, f"{name}.img", directory=self.path), ns=(modified, modified))
        user = ["--map-root-user"] if os.geteuid() != 0 else []
        self.wrapper = ["unshare", *user, "--mount", "sh", "-c",
                        f'mount --bind {self.path} /media && exec "$@"', "sh"]

    def export_state(self, name):
        return json.loads((self.path / f"server.state/export-{self.ids[name]}.json").read_text())

    def writer_state(self, name):
        return json.loads((self.path / f"client.state/writer-{self.ids[name]}-0.json").read_text())

    def server(self):
        server = Server(self.node, command="run", config="/media/server.conf", key=None,
                        state_dir=None, wrapper=self.wrapper)
        server.options["listen"] = server.address
        return server

    def client(self, server, name, **options):
        return Client(self.node, server, export=name, key=self.path / "site.psk", **options)

    def check(self, binary, command, name):
        return self.node.run([*self.wrapper, binary, command, "--config", f"/media/{name}",
                              "--check"]).stdout


def exports_of(server):
    return {export["name"]: export for export in server.status()["exports"]}


@pytest.mark.parametrize("release", RELEASES)
def test_the_config_means_what_it_did_and_each_export_keeps_its_id(native, release):
    site = Site(native, release)
    printed = site.check(native.server_binary, "run", "server.conf")
    assert printed.startswith((site.path / "server.conf").read_text())
    exports = exports_of(site.server().start())
    assert {name: export["id"] for name, export in exports.items()} == site.ids


@pytest.mark.parametrize("name", ["named", "digits"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_lease_waits_for_its_holder_and_for_nobody_else(native, release, name):
    site = Site(native, release)
    before, history = site.writer_state(name), site.export_state(name).get("branches", [])
    server = site.server().start()
    away, = exports_of(server)[name]["sessions"]
    assert (away["host"], away["address"], away["identity"]) == ("compute1", "127.0.0.1", "web 1")
    assert_explains(site.client(server, name).refused(), because("lease-held"), "compute1")

    holder = site.client(server, name, state_dir=site.path / "client.state").start()
    holder.connect().pwrite(pattern(4096), 0)
    assert native.read(site.path / f"{name}.img", 0, 4096) == pattern(4096)
    lease, = site.export_state(name)["leases"]
    assert (lease["token"], lease["run"]) == (before["token"], before["run"] + 1)
    assert site.export_state(name)["branches"][:-1] == history


@pytest.mark.parametrize("release", COMPATIBLE_RELEASES)
def test_a_saved_export_and_a_disks_config_keep_their_settings(native, release):
    site = Site(native, release)
    saved = exports_of(site.server().start())["saved"]
    assert (saved["writers"], saved["limits"]["iops"]) == (2, 5000)
    printed = site.check(native.client_binary, "attach", "disk.conf")
    assert printed == (site.path / "disk.conf").read_text()


@pytest.mark.parametrize("release", COMPATIBLE_RELEASES)
def test_an_image_that_was_noted_is_not_replaced_by_a_blank_one(native, release):
    site = Site(native, release)
    (site.path / "named.img").unlink()
    site.server().start().wait_for_log("/media/named.img has existed and is gone")
    assert not (site.path / "named.img").exists()
