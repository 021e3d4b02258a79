"""`add`, `remove` and `set` for scripts: --save, --json, repeats, and the ssh recipe."""

import json
import os
import re
import textwrap
from pathlib import Path

import pytest

from harness import MiB, Server, assert_explains, because, finish, pattern, start_write
from harness.node import CHECKOUT
from harness.programs import flags


@pytest.fixture
def server(native):
    server = Server(native, command="run", config=native.path("server.conf"))
    native.write(server.options["config"],
                 f"[server]\nlisten = {server.address}\n[export fixed]\nsource = memory:1M\n")
    return server.start()


def drop_ins(server):
    return sorted(Path(server.options["config"] + ".d").glob("*"))


def exports_of(server):
    return {export["name"]: export for export in server.status()["exports"]}


def change(server, *words, **options):
    return json.loads(server.control(*words, json=True, **options).stdout)


def test_a_reload_applies_edits_that_a_save_has_carried_along(native, server):
    saved = Path(change(server, "add", f"vm={native.path('vm')}", size="1M", save=True)["saved"])
    saved.write_text(saved.read_text() + "allow = 192.0.2.1\nwriters = 2\nmax-iops = 700\n")
    server.control("set", "vm", max_bandwidth="10M", save=True)
    assert "vm" in server.list().stdout.split()
    server.control("reload")
    export = exports_of(server)["vm"]
    assert (export["writers"], export["limits"]["iops"]) == (2, 700)
    assert "vm" not in server.list().stdout.split()


def test_saved_changes_outlast_a_reload_and_a_kill(native, server):
    added = change(server, "add", f"vm={native.path('vm')}", size="1M", writers=2, save=True)
    assert drop_ins(server) == [Path(added["saved"])] and added["changed"]
    assert not exports_of(server)["vm"]["added"]
    server.control("set", "vm", writers=3)
    assert "Changed 'vm'" in server.control("set", "vm", max_iops=500, save=True).stdout
    server.control("reload")
    assert exports_of(server)["vm"]["writers"] == 3

    server.kill()
    export = exports_of(server.start())["vm"]
    assert (export["id"], export["writers"], export["limits"]["iops"]) == (added["id"], 2, 500)
    server.control("remove", "vm")
    assert "Removed 'vm'" in server.control("remove", "vm", save=True).stdout
    server.kill()
    assert set(exports_of(server.start())) == {"fixed"} and drop_ins(server) == []


def test_a_saved_image_that_has_gone_is_not_made_anew(native, server):
    server.control("add", native.path("vm"), size="1M", save=True)
    server.stop()
    os.unlink(native.path("vm"))
    assert exports_of(server.start())["vm"]["state"] == "failed"
    server.control("remove", "vm", save=True)
    assert drop_ins(server) == [] and not native.exists(native.path("vm"))


def test_the_same_add_twice_succeeds_and_may_save(native, server):
    words, options = ("add", native.path("vm")), {"size": "1M", "allow": native.address}
    first = change(server, *words, **options)
    assert change(server, *words, **options) == {**first, "changed": False}
    for other in {"size": "2M"}, {"allow": None}, {"read_only": True}, {"max_iops": 9}:
        assert_explains(server.refusal(*words, **{**options, **other}), "other settings")
    assert_explains(server.refusal("set", "vm", writers=2, save=True), "repeat its 'add'")
    server.control(*words, **options, save=True)
    server.stop()
    assert exports_of(server.start())["vm"]["id"] == first["id"]
    server.control("remove", "vm", save=True)
    assert set(exports_of(server)) == {"fixed"} and drop_ins(server) == []


def test_a_save_that_fails_changes_nothing(native, server):
    assert_explains(server.refusal("set", "fixed", writers=2, save=True), "server.conf:3")
    assert_explains(server.refusal("remove", "fixed", save=True), "server.conf:3")
    assert_explains(server.refusal("add", native.path("missing"), save=True), "does not exist")
    assert_explains(server.refusal("add", "a]b=memory:1M", save=True), "cannot hold")
    assert_explains(server.refusal("add", "memory:1M", id="x\n[server]", save=True), "cannot hold")
    assert drop_ins(server) == []
    os.rmdir(server.options["config"] + ".d")
    os.symlink("nowhere", server.options["config"] + ".d")
    assert_explains(server.refusal("add", native.path("vm"), size="1M", save=True), "cannot write")
    assert not native.exists(native.path("vm"))
    assert {name: each["writers"] for name, each in exports_of(server).items()} == {"fixed": 1}
    assert_explains(native.start_server("memory:1M").refusal("remove", "memory", save=True),
                    "no config file")


def test_odd_names_are_saved_as_they_are(native, server):
    names = ['a "b" #c', "it's;", "..", "é" * 100]
    for name in names:
        server.control("add", f"{name}=memory:1M", save=True)
    server.stop()
    assert set(exports_of(server.start())) == {"fixed", *names}


def test_saves_and_reloads_at_once_lose_no_export(native, server):
    control = flags({"control": server.options["control"]})
    commands = [native.spawn([server.binary, *words, *control]) for number in range(6)
                for words in (["add", f"v{number}=memory:1M", "--save"], ["reload"])]
    assert [command.wait() for command in commands] == [0] * 12
    assert len(exports_of(server)) == 7 and len(drop_ins(server)) == 6


def test_set_allow_cuts_off_a_client_until_the_rule_is_dropped(native, server):
    server.control("add", native.image(MiB), allow=native.address, save=True)
    client = native.start_client(server, export="disk")
    disk = client.connect()
    assert_explains(server.refusal("set", "disk", allow="nobody"), "nobody")
    server.control("set", "disk", allow="192.0.2.1")
    client.wait_for_log(because("not-allowed"))
    waiting = start_write(disk, pattern(512), 0)
    server.control("reload")
    assert not change(server, "set", "disk", allow="192.0.2.1")["changed"]
    server.control("set", "disk", allow_all=True, save=True)
    finish((disk, waiting))
    assert "allow" not in drop_ins(server)[0].read_text()


def test_the_forced_command_recipe(native, server):
    page = (CHECKOUT / "docs/recipes.md").read_text()
    script = textwrap.dedent(re.search(r"^    #!/bin/sh\n(    .*\n)+", page, re.M)[0])
    script = script.replace("/srv/volumes", native.directory).replace(
        "--json", f"--json --control {server.options['control']}")

    def ssh(command):
        return native.run(["sh", "-c", script], check=False, env={
            "SSH_ORIGINAL_COMMAND": command, "PATH": f"{native.binaries}:/usr/bin:/bin"})

    assert [json.loads(ssh("create b7 1M").stdout)["changed"] for _ in range(2)] == [True, False]
    for wrong in "", "create ../x 1M", "create x 1M --read-only", "create * 1M", "status b7":
        assert ssh(wrong).status == 2
    assert ssh("remove fixed").status == 1 and set(exports_of(server)) == {"fixed", "ci-b7"}
    assert ssh("remove b7").status == 0 and set(exports_of(server)) == {"fixed"}
