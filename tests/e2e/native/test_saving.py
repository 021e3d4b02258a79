"""`add`, `remove` and `set` for scripts: what is kept, --json, repeats, and the ssh recipe."""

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
    server.control("set", "vm", writers=3, temporary=True)
    assert "Changed 'vm'" in server.control("set", "vm", max_iops=500, save=True).stdout
    server.control("reload")
    assert exports_of(server)["vm"]["writers"] == 3

    server.kill()
    export = exports_of(server.start())["vm"]
    assert (export["id"], export["writers"], export["limits"]["iops"]) == (added["id"], 2, 500)
    server.control("remove", "vm", temporary=True)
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
    first = change(server, *words, **options, temporary=True)
    assert change(server, *words, **options, temporary=True) == {**first, "changed": False}
    for other in {"size": "2M"}, {"allow": None}, {"read_only": True}, {"max_iops": 9}:
        assert_explains(server.refusal(*words, **{**options, **other}), "other settings")
    assert_explains(server.refusal("set", "vm", writers=2, save=True), "repeat its 'add'")
    server.control(*words, **options, save=True)
    server.stop()
    assert exports_of(server.start())["vm"]["id"] == first["id"]
    server.control("remove", "vm", save=True)
    assert set(exports_of(server)) == {"fixed"} and drop_ins(server) == []


def test_a_save_that_fails_changes_nothing(native, server):
    assert_explains(server.refusal("add", native.path("missing"), save=True), "does not exist")
    assert_explains(server.refusal("add", "a]b=memory:1M", save=True), "cannot hold")
    assert_explains(server.refusal("add", "memory:1M", id="x\n[server]", save=True), "cannot hold")
    assert drop_ins(server) == []
    os.symlink("nowhere", server.options["config"] + ".d")
    assert_explains(server.refusal("add", native.path("vm"), size="1M", save=True), "cannot write")
    assert not native.exists(native.path("vm"))
    assert {name: each["writers"] for name, each in exports_of(server).items()} == {"fixed": 1}
    assert_explains(native.start_server("memory:1M").refusal("remove", "memory", save=True),
                    "no config file")


def define(server, **exports):
    server.node.write(server.options["config"], f"[server]\nlisten = {server.address}\n" + "".join(
        f"[export {name}]\n{settings}\n" for name, settings in exports.items()))


def settings_of(server, *names, export="vm"):
    return [exports_of(server)[export]["settings"][name] for name in names]


def restart(server):
    server.kill()
    return server.start()


@pytest.mark.parametrize("read_again", [restart, lambda server: server.control("reload")],
                         ids=["restart", "reload"])
def test_an_edit_of_the_config_changes_only_what_was_edited(native, server, read_again):
    source = f"source = {native.image(MiB)}\n"
    define(server, vm=source + "max-iops = 100")
    server.control("reload")
    server.control("set", "vm", max_iops=500, allow=["tester", "127.0.0.0/8,ro"])
    rules = ["tester", "127.0.0.0/8,ro"]
    server.control("status", safe_to_restart=True)

    for lines, expected in [("max-iops = 100\nmax-bandwidth = 10M", ["500", "10M"]),
                            ("max-iops = 200", ["200", "0"]), ("max-iops = 100", ["100", "0"])]:
        define(server, vm=source + lines)
        read_again(server)
        assert settings_of(server, "max-iops", "max-bandwidth", "allow") == [*expected, rules]
    assert "127.0.0.0/8,ro" in server.control("status", "vm").stdout

    define(server)
    read_again(server)
    assert exports_of(server) == {} and drop_ins(server) == []


def test_a_configured_export_stays_removed_until_it_is_added_or_gets_another_source(native, server):
    image = native.image(MiB)
    define(server, vm=f"source = {image}\nallow = tester")
    server.control("reload")
    server.control("set", "vm", max_iops=500)
    assert [change(server, "remove", "vm")["changed"] for _ in range(2)] == [True, False]
    define(server, vm=f"source = {image}\nallow = tester\nwriters = 2")
    server.control("reload")
    assert exports_of(server) == exports_of(restart(server)) == {}

    assert [change(server, "add", f"vm={image}")["changed"] for _ in range(2)] == [True, False]
    assert settings_of(restart(server), "allow", "max-iops", "writers") == [["tester"], "500", "2"]
    server.control("remove", "vm")
    define(server, vm=f"source = {native.image(MiB, 'other')}\nallow = tester")
    server.control("reload")
    assert settings_of(server, "source", "max-iops") == [native.path("other"), "500"]


def test_remove_and_reload_applies_an_edit_that_needs_a_reopen(native, server):
    source = f"source = {native.image(MiB)}\n"
    define(server, vm=source)
    server.control("reload")
    define(server, vm=source + "data-path = staged")
    assert_explains(server.control("reload").stderr, "data-path", "remove the export and reload")
    assert_explains(server.control("remove", "vm").stderr, "new settings")
    server.control("reload")
    assert settings_of(server, "data-path") == ["staged"]


def test_an_added_export_can_be_written_into_the_config(native, server):
    server.control("add", f"vm={native.image(MiB)}", allow="tester")
    define(server, vm=f"source = {native.path('disk')}\nwriters = 2")
    server.control("reload")
    assert settings_of(restart(server), "allow", "writers") == [["tester"], "2"]


@pytest.mark.parametrize("words", [("set", "vm", "--allow=tester"), ("remove", "vm"),
                                   ("add", "more=memory:1M")], ids=lambda words: words[0])
@pytest.mark.parametrize("why", ["asked", "unwritable", "no config"])
def test_a_change_that_is_not_kept_makes_a_restart_unsafe(native, server, words, why):
    image = native.image(MiB)
    if why == "no config":
        server = native.start_server(f"vm={image}")
    else:
        define(server, vm=f"source = {image}")
        server.control("reload")
    if why == "unwritable":
        os.symlink("nowhere/at/all", server.options["config"] + ".d")
    server.control("status", safe_to_restart=True)
    result = change(server, *words, temporary=why == "asked")
    assert result["temporary"] and len(result["notes"]) == (why != "asked")
    assert_explains(server.refusal("status", safe_to_restart=True), "a restart would")
    assert server.status()["healthy"]


def test_a_command_or_reload_that_fails_leaves_no_file(native, server):
    def files():
        return {str(path) for path in Path(native.directory).rglob("*") if path.is_file()}

    before = files()
    define(server, fixed="source = memory:1M", new="source = new\nsize = 1M", bad="source = gone")
    assert_explains(server.refusal("reload"), "gone")
    assert_explains(server.refusal("add", f"a]={native.path('a')}", size="1M", save=True), "hold")
    assert files() == before and set(exports_of(server)) == {"fixed"}


def test_a_config_that_has_lost_its_sections_is_refused(native, server):
    server.control("add", "more=memory:1M")
    native.write(server.options["config"], "# nothing\n")
    assert_explains(server.refusal("reload"), "no section")
    assert set(exports_of(server)) == {"fixed", "more"}
    server.stop()
    drop_ins(server)[0].unlink()
    assert_explains(server.refused(), "no section")


def test_an_id_is_taken_in_any_spelling_and_before_its_source_is_there(native, server):
    define(server, late="source = late\nid = " + "ab" * 16, named="source = named\nid = text")
    native.image(MiB, "named")
    named_id = exports_of(restart(server))["named"]["id"]
    for taken in "AB" * 16, named_id.upper():
        assert_explains(server.refusal("add", native.path("x"), size="1M", id=taken), "same id")
    define(server, a="source = a\nid = " + "ab" * 16, b="source = b\nid = " + "aB" * 16)
    assert_explains(server.refusal("reload"), "same --id")


def test_each_command_answers_in_json_and_can_be_repeated(native, server):
    commands = [("add", f"vm={native.path('a')}", "--size=1M"), ("set", "vm", "--writers=2"),
                ("resize", "vm", "2M"), ("move", "vm", native.path("b")),
                ("evict", "vm", "tester"), ("remove", "vm")]
    for words in commands:
        if words[0] == "evict":
            native.start_client(server, export="vm").kill()
        assert [change(server, *words)["changed"] for _ in range(2)] == [True, False], words
    assert not change(restart(server), "remove", "vm")["changed"]
    assert change(server, "reload") == {"notes": []}
    assert server.control("reload").stdout == "Reloaded.\n"
    assert [export["name"] for export in change(server, "list")["exports"]] == ["fixed"]
    assert server.control("list").stdout.split()[:2] == ["fixed", "serving"]

    for words in [("remove", "mv"), ("status", "vm"), ("set", "vm", "--writer=2"), ("resize",),
                  ("evict", "fixed", "nobody"), ("run", "--config=/nowhere"), ("lst",)]:
        failed = server.control(*words, json=True, check=False)
        assert failed.status != 0 and json.loads(failed.stdout)["error"] in failed.stderr, words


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
    server.control("set", "disk", allow="192.0.2.1", temporary=True)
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
