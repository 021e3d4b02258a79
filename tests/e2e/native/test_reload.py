"""A server that runs from a config file, and reloads it."""

import os
import signal

import pytest

from harness import MiB, assert_explains, because, pattern
from harness.programs import Client, Server


def configure(server, exports, own=""):
    text = f"[server]\nlisten = {server.address}\n{own}\n" + "".join(
        f"[export {name}]\n{settings}\n" for name, settings in exports.items())
    server.node.write(server.options["config"], text.encode())


def start_configured(node, exports, own=""):
    server = Server(node, command="run", config=node.path("server.conf"))
    configure(server, exports, own)
    return server.start()


def exports_of(server):
    return {export["name"]: export for export in server.status()["exports"]}


def wait_for_refusal(client, *codes):
    def is_refused():
        status = client.status()
        return status["state"] == "reconnecting" and any(
            because(code) in status["reason"] for code in codes)
    client.wait_for(is_refused, f"a refusal with one of {codes}")


def test_reloads_good_and_bad_leave_a_load_alone(native):
    busy = {"busy": "source = busy.img\nsize = 16M"}
    server = start_configured(native, {**busy, "old": "source = memory:1M"})
    server.control("add", "by-hand=memory:1M")
    client = native.start_client(server, export="busy")
    load = native.start_load(client)
    load.wait_for_progress()

    configure(server, {**busy, "new": "source = memory:1M", "bad": "sorce = x"})
    server.signal(signal.SIGHUP)
    server.wait_for_log("not reloaded")
    assert not server.status()["healthy"] and "server.conf:10" in server.status()["reason"]

    configure(server, {"busy": busy["busy"] + "\nallow = 192.0.2.1",
                       "new": "source = memory:1M", "bad": "source = missing.img"})
    assert_explains(server.control("reload", check=False).stderr, "missing.img")
    assert set(exports_of(server)) == {"busy", "old", "by-hand"}

    configure(server, {**busy, "new": "source = memory:1M"})
    assert server.control("reload").stderr == ""
    assert set(exports_of(server)) == {"busy", "new", "by-hand"} and server.status()["healthy"]
    load.wait_for_progress()
    load.stop()
    assert client.status()["counters"]["reconnects"] == 0


def test_what_needs_a_restart_is_named_and_the_rest_is_applied(native):
    server = start_configured(native, {"a": "source = memory:1M"}, "workers = 1\nkey = overruled")
    configure(server, {"a": "source = memory:2M\nid = new\nwriters = 3"}, "workers = 2")
    workers, source, identity = server.control("reload").stderr.splitlines()
    assert_explains(workers, "workers", "restart")
    assert_explains(source, "a: source", "restart")
    assert_explains(identity, "a: id", "restart")
    assert exports_of(server)["a"]["writers"] == 3

    server.control("set", "a", writers=2)
    server.control("reload")
    assert exports_of(server)["a"]["writers"] == 2


@pytest.mark.parametrize("source, own, word", [
    ("/dev/null", "", "another source"),
    ("memory:1M", "no-auth = on", "no-auth"),
    ("memory:1M", "encrypt = off", "encrypt"),
    ("memory:1M", "listen = tcp://127.0.0.2", "listen"),
])
def test_a_rule_is_not_lifted_without_the_change_that_it_came_with(native, source, own, word):
    server = Server(native, command="run", config=native.path("server.conf"), key=None,
                    listen=None, encrypt=None)
    key = f"key = {native.key}"
    configure(server, {"a": "source = memory:1M\nallow = 192.0.2.1"}, key)
    server.start()
    configure(server, {"a": f"source = {source}"}, own if "no-auth" in own else f"{key}\n{own}")
    assert_explains(server.control("reload", check=False).stderr, "not reloaded", word, "restart")
    assert because("no-such-export") in Client(native, server, export="a", key=native.key).refused()


def test_an_export_that_was_added_stays_under_a_name_from_the_file(native):
    server = start_configured(native, {"a": "source = memory:1M"})
    server.control("remove", "a")
    server.control("add", "a=memory:2M")
    configure(server, {})
    server.control("reload")
    assert exports_of(server)["a"]["size_bytes"] == 2 * MiB


def test_a_lower_limit_of_writers_is_tried_again(native):
    server = start_configured(native, {"a": "source = memory:1M\nwriters = 2"})
    clients = [native.start_client(server) for _ in range(2)]
    configure(server, {"a": "source = memory:1M"})
    assert_explains(server.control("reload").stderr, "2 clients")
    clients[0].stop()
    assert server.control("reload").stderr == ""
    assert exports_of(server)["a"]["writers"] == 1


def test_new_rules_bind_clients_that_are_connected(native):
    source = "source = disk.img\nsize = 1M\n"
    server = start_configured(native, {"a": source})
    writer = native.start_client(server)
    reader = native.start_client(server, read_only=True, shared=True)

    configure(server, {"a": source + "read-only = on"})
    server.control("reload")
    wait_for_refusal(writer, "not-allowed")
    assert reader.status()["healthy"] and reader.status()["last_error"] is None
    assert exports_of(server)["a"]["read_only"]
    assert_explains(server.control("resize", "a", "2M", check=False).stderr, "read-only")

    configure(server, {"a": source + "allow = 192.0.2.0/24"})
    server.control("reload")
    # Once cut off, it is no longer told that the export exists.
    wait_for_refusal(reader, "not-allowed", "no-such-export")

    configure(server, {"a": source})
    server.control("reload")
    writer.connect().pwrite(pattern(512), 0)
    assert reader.connect().pread(512, 0) == pattern(512)


def test_a_key_that_is_withdrawn_or_changed_stops_working(native):
    keys = {"tester": native.read_text(native.key),
            **{name: f"{name}:{digit * 64}\n" for name, digit in [("gone", "1"), ("leaked", "2")]}}
    native.write(native.key, "".join(keys.values()).encode(), mode=0o600)
    server = start_configured(native, {"a": "source = memory:1M\n" + "".join(
        f"allow = {name}\n" for name in keys)})
    clients = {}
    for name, line in keys.items():
        native.write(native.path(name), line.encode(), mode=0o600)
        clients[name] = native.start_client(server, key=native.path(name), read_only=True)

    native.write(native.key, f"{keys['tester']}leaked:{'3' * 64}\n".encode(), mode=0o600)
    assert_explains(server.control("reload").stderr, "gone", "rule")
    wait_for_refusal(clients["gone"], "key-rejected")
    wait_for_refusal(clients["leaked"], "key-rejected")
    assert clients["tester"].status()["last_error"] is None

    native.os("unlink", native.key)
    assert_explains(server.control("reload", check=False).stderr, native.key)
    assert Client(native, server, key=native.path("tester"), read_only=True).start().running


def test_a_reload_never_erases_a_memory_export_in_use(native):
    server = start_configured(native, {"a": "source = memory:1M"})
    disk = native.start_client(server).connect()
    disk.pwrite(pattern(512), 0)
    configure(server, {})
    assert_explains(server.control("reload", check=False).stderr, "erase")
    assert disk.pread(512, 0) == pattern(512)


def test_a_reload_never_erases_a_source_that_has_just_been_deleted(native):
    images = {name: native.image(MiB, name) for name in "abc"}
    server = start_configured(native, {name: f"source = {path}" for name, path in images.items()})
    configure(server, {"a": f"source = {images['a']}"})
    os.unlink(images["c"])
    assert_explains(server.refusal("reload"), "erase 'c'", "cp --sparse", "remove --force")
    assert set(exports_of(server)) == {"a", "b", "c"}

    assert_explains(server.refusal("remove", "c", force=True), "data is gone")
    server.control("reload")
    assert set(exports_of(server)) == {"a"}
