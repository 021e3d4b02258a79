"""A configured source that is missing is waited for, and never made up."""

import fcntl
import os
import re
import signal

from harness import Client, KiB, MiB, Server, assert_explains, because, finish, pattern, start_write

DATA = pattern(4 * KiB)


def configure(server, **exports):
    server.node.write(server.options["config"], f"[server]\nlisten = {server.address}\n" + "".join(
        f"[export {name}]\n{settings}\n" for name, settings in exports.items()))
    return server


def configured(node, **exports):
    return configure(Server(node, command="run", config=node.path("server.conf")), **exports)


def check_config(server):
    options = server.options
    return server.node.run([server.binary, "run", "--check", "--config", options["config"], "--key",
                            server.node.key, "--state-dir", options["state_dir"]], check=False)


def exports_of(server):
    return {export["name"]: export for export in server.status()["exports"]}


def wait_until_served(server, name):
    server.wait_for(lambda: exports_of(server)[name]["state"] == "serving", f"{name} to be served")


def test_an_image_is_created_once_and_then_waited_for(native):
    directory, image = native.path("srv"), native.path("srv/data")
    os.mkdir(directory)
    server = configured(native, data="source = srv/data\nsize = 1M", other="source = memory:1M")
    assert f"created {image}" in server.start().log
    disk = native.start_client(server, export="data").connect()
    server.stop()
    os.rename(directory, native.path("unmounted"))
    os.mkdir(directory)

    assert_explains(check_config(server).stderr, "server.conf:3", "has existed", "afresh")
    waiting = start_write(disk, DATA, 0)
    assert_explains(server.start().status()["reason"], image, "has existed", "afresh")
    assert os.listdir(directory) == []
    os.rename(native.path("unmounted"), directory)
    finish((disk, waiting))
    assert native.read(image, 0, len(DATA)) == DATA and server.status()["healthy"]


def test_the_message_says_how_to_start_afresh(native):
    image = native.image(MiB)
    server = configured(native, data="source = disk\nsize = 1M")
    server.start().stop()
    os.unlink(image)
    os.unlink(re.search(r"remove (\S+)$", server.refused())[1])
    assert f"created {image}" in server.start().log


def test_an_image_that_a_failed_start_took_back_is_still_new(native):
    server = configured(native, data="source = disk\nsize = 1M\nid = taken")
    holder = native.start_server(native.image(MiB, "other"), id="taken",
                                 state_dir=server.options["state_dir"])
    assert_explains(server.refused(), "same identity")
    assert not native.exists(native.path("disk"))
    holder.stop()
    server.start()


def test_a_missing_or_broken_source_leaves_the_others_serving(native):
    locked = native.start_server(native.image(MiB, "locked"))
    server = configured(native, good="source = memory:1M", gone="source = gone",
                        locked="source = locked", broken="source = /")
    server.options["wait"] = "10m"
    server.start()
    exports = exports_of(server)
    assert {name: export["state"] for name, export in exports.items()} == {
        "good": "serving", "gone": "failed", "locked": "failed", "broken": "failed"}
    assert set(exports["gone"]) == set(exports["good"])
    assert server.log.count("not served for now") == 3
    assert server.control("status", check=False).status == check_config(server).status == 1
    assert 'export="gone"} 0' in server.control("status", prometheus=True, check=False).stdout
    native.start_client(server, export="good").connect().pwrite(DATA, 0)

    assert_explains(Client(native, server, export="gone").refused(), because("source-missing"),
                    "'gone'")
    assert_explains(server.control("add", "gone=memory:1M", check=False).stderr, "already")
    client = Client(native, server, export="gone", wait="60s").spawn()
    os.rename(native.image(data=DATA), native.path("gone"))
    assert client.wait_until_ready().connect().pread(len(DATA), 0) == DATA
    locked.stop()
    wait_until_served(server, "locked")
    server.control("remove", "broken")
    assert server.status()["healthy"]


def test_a_target_with_no_name_never_gets_the_export_that_is_left(native):
    server = configured(native, left="source = memory:1M", meant="source = gone",
                        hidden="source = gone too\nallow = 192.0.2.1").start()
    message = Client(native, server).refused()
    assert_explains(message, because("export-unnamed"), "left, meant")
    assert "hidden" not in message
    assert because("no-such-export") in Client(native, server, export="hidden").refused()


def test_a_reload_goes_through_while_a_source_is_missing(native):
    good = "source = memory:1M"
    server = configured(native, good=good, typo="source = dsik", old="source = gone").start()
    native.image(MiB)
    configure(server, good=good, typo="source = disk\nwriters = 2")
    assert_explains(server.control("reload").stderr, "typo", "not served yet")
    wait_until_served(server, "typo")
    assert set(exports_of(server)) == {"good", "typo"} and server.status()["healthy"]
    assert exports_of(server)["typo"]["writers"] == 2


def test_a_server_with_nothing_to_serve_fails_or_waits_for_a_lock(native):
    server = configured(native, first="source = gone", second="source = disk")
    log = server.refused()
    assert log.count(native.path("gone")) == log.count(native.path("disk")) == 1

    holder = native.start_server(native.image(MiB))
    server.options["wait"] = "10m"
    server.spawn().wait_for_log("waiting: ")
    holder.stop()
    assert exports_of(server.wait_until_ready())["second"]["state"] == "serving"


def test_with_wait_the_only_source_may_come_late(native):
    server = configured(native, late="source = late")
    server.options["wait"] = "1ms"
    assert exports_of(server.start())["late"]["state"] == "failed"
    by_hand = Server(native, native.path("later"), wait="10m").spawn()
    by_hand.wait_for_log("waiting: ")
    for name in "late", "later":
        os.rename(native.image(MiB), native.path(name))
    wait_until_served(server, "late")
    by_hand.wait_until_ready()


def test_a_refusal_lists_as_many_exports_as_fit(native):
    names = [f"volume{number}" for number in range(1000, 1100)]
    native.image(KiB)
    server = configured(native, **dict.fromkeys(names, "source = disk\nread-only = on")).start()
    *listed, code = Client(native, server, export="gone").refused().rpartition(": ")[2].split()
    assert code == because("no-such-export")
    assert listed == [f"{name}," for name in names[:len(listed) - 1]] + ["..."]


def test_a_source_whose_open_hangs_leaves_the_others_to_start(native):
    """While this process holds a file lease, the kernel blocks every other open of the file."""
    handler = signal.signal(signal.SIGIO, signal.SIG_IGN)
    server = configured(native, before="source = memory:1M", stuck="source = disk",
                        after="source = memory:1M")
    with open(native.image(data=DATA), "rb") as image:
        fcntl.fcntl(image, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        exports = exports_of(server.start())
        assert {name: export["state"] for name, export in exports.items()} == {
            "before": "serving", "stuck": "failed", "after": "serving"}
        assert_explains(exports["stuck"]["reason"], image.name, "still being opened")
        native.start_client(server, export="after").connect().pwrite(DATA, 0)
        client = Client(native, server, export="stuck", wait="60s").spawn()
    signal.signal(signal.SIGIO, handler)
    assert client.wait_until_ready().connect().pread(len(DATA), 0) == DATA
