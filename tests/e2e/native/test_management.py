"""`add`, `remove`, `resize`, `set` and `evict` on a running server."""

import fcntl
import signal

from harness import MiB, assert_explains, because, nbd_error, pattern
from harness.programs import Client


def wait_for_state(client, state):
    client.wait_for(lambda: client.status()["state"] == state, f"the client to be {state}")


def test_exports_come_and_go_beside_a_load(native):
    busy = native.serve(native.image(16 * MiB))
    server = busy.server
    load = native.start_load(busy)
    load.wait_for_progress()

    native.run(f"cd {native.directory} && {native.server_binary} add new.img --size 1M --writers 2 "
               f"--control {server.options['control']}")
    added = server.status()["exports"][1]
    assert (added["source"], added["writers"]) == (native.path("new.img"), 2)
    assert_explains(server.refusal("add", "new.img=memory:1M"), "already")
    assert_explains(server.refusal("add", f"twin={native.path('new.img')}"), "new.img")
    assert_explains(server.refusal("add", "memory:1M", allow="nobody"), "nobody")
    assert_explains(server.refusal("remove", "nwe.img"), "disk, new.img")

    client = native.start_client(server, export="new.img")
    disk = client.connect()
    disk.pwrite(pattern(4096), 0)
    assert_explains(server.refusal("remove", "new.img"), f"pid {client.pid}", "--force")
    server.control("remove", "new.img", force=True)
    assert len(server.status()["exports"]) == 1
    wait_for_state(client, "reconnecting")
    server.control("add", native.path("new.img"))
    assert disk.pread(4096, 0) == pattern(4096)
    client.stop()
    server.control("remove", "new.img")

    load.wait_for_progress()
    load.stop()
    assert busy.status()["counters"]["reconnects"] == 0


def test_no_two_exports_get_one_id(native):
    server = native.start_server("first=memory:1M", id="same")
    assert_explains(server.refusal("add", "second=memory:1M", id="same"), "'first'", "--id")
    server.control("add", "second=memory:1M", id="other")


def test_an_add_that_blocks_holds_up_nothing_and_a_stop_waits_for_it(native):
    client = native.serve("memory:1M")
    server, image = client.server, native.image(MiB, directory=native.tmpfs)
    with open(image, "rb") as held:
        # Whoever opens the file for writing waits until this lease is given up.
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        adding = native.spawn([server.binary, "add", image, "--control", server.options["control"]])
        server.wait_for(lambda: fcntl.fcntl(held, fcntl.F_GETLEASE) == fcntl.F_UNLCK, "the open")

        assert client.connect().pread(512, 0) == bytes(512)
        assert_explains(server.refusal("add", "disk=memory:1M"), "being added")
        server.control("add", "other=memory:1M")
        client.stop()
        server.signal(signal.SIGTERM)
        server.wait_for(lambda: server.status()["exports"] == [], "the other exports to close")
        assert server.status()["state"] == "stopping" and adding.running
    assert server.wait() == 0 and adding.wait() == 1
    assert_explains(adding.stderr, "stopping")


def test_growth_lasts_through_a_load_and_a_restart_and_a_shrink_is_reported(native, data_path):
    image = native.pinnable_image(16 * MiB)
    client = native.serve(image, data_path=data_path, size="16M")
    server = client.server
    load = native.start_load(client)
    load.wait_for_progress()
    assert server.control("resize", "disk", "18.5M").stdout == (
        "Resized 'disk'. Its size is 18.5 MiB.\n")
    assert "Its size is 20 MiB" in server.control("resize", "disk", "+1.5M").stdout
    assert "has not grown" in server.control("resize", "disk", "20M").stdout
    assert_explains(server.refusal("resize", "dusk", "+1M"), "dusk")
    assert_explains(server.refusal("resize", "disk", "18M"), "never shrinks")
    native.os("truncate", image, 24 * MiB)
    server.control("resize", "disk")
    assert server.status()["exports"][0]["size_bytes"] == 24 * MiB
    client.wait_for(lambda: client.status()["size_bytes"] == 24 * MiB, "the new size")
    disk = client.connect()
    disk.pwrite(pattern(4096), 23 * MiB)

    server.stop()
    server.start()
    load.wait_for_progress()
    load.stop()
    assert server.status()["exports"][0]["size_bytes"] == 24 * MiB
    assert disk.pread(4096, 23 * MiB) == pattern(4096)

    native.os("truncate", image, 16 * MiB)
    with nbd_error("EIO"):
        disk.pread(4096, 23 * MiB)
    wait_for_state(client, "failed")
    assert_explains(client.status()["reason"], because("export-shrunk"))
    assert "shrunk" in server.status()["reason"]
    assert server.control("status", check=False).status == 1
    client.stop(status=1)
    assert_explains(server.refusal("remove", "disk"), "removed, but not cleanly", "shrunk")
    assert server.status()["exports"] == []


def test_a_file_that_shrank_while_the_server_was_down_is_not_read_as_zeroes(native):
    image = native.image(2 * MiB)
    client = native.serve(image)
    disk = client.connect()
    disk.pwrite(pattern(4096), MiB)
    client.server.stop()
    native.os("truncate", image, MiB)
    client.server.start()
    with nbd_error("EIO"):
        disk.pread(4096, MiB)
    assert client.status()["state"] == "failed"
    client.stop(status=1)


def test_a_second_writer_for_a_migration(native):
    old = native.serve(native.image(MiB))
    server, new = old.server, Client(native, old.server)
    assert because("lease-held") in new.refused()
    server.control("set", "disk", writers=2)
    old.connect().pwrite(pattern(512), 0)
    assert new.start().connect().pread(512, 0) == pattern(512)
    assert_explains(server.refusal("set", "disk", writers=1), "2 clients")
    old.stop()
    server.control("set", "disk", writers=1)
    assert because("lease-held") in old.refused()


def test_a_lease_that_has_run_out_does_not_outlive_a_lower_limit(native):
    server = native.start_server(native.image(MiB), writers=2)
    gone = native.start_client(server, reconnect_timeout=0)
    kept = native.start_client(server)
    gone.kill()

    def sessions():
        return server.status()["exports"][0]["sessions"]
    server.wait_for(lambda: sessions()[-1]["lease_left_seconds"] == 0, "the lease to run out")
    server.control("set", "disk", writers=1)
    assert [session["id"] for session in sessions()] == [kept.status()["session"]]


def test_an_evicted_writer_never_comes_back(native):
    image = native.image(MiB)
    writer = native.serve(image)
    server, disk = writer.server, writer.connect()
    reader = native.start_client(server, read_only=True, shared=True)
    disk.pwrite(pattern(512), 0)
    session = writer.status()["session"][:8]
    assert_explains(server.refusal("evict", "disk", "tester"), "2 clients", session)

    server.control("evict", "disk", session)
    with nbd_error("EIO"):
        disk.pwrite(pattern(512, 1), 0)
    assert because("evicted") in writer.status()["reason"]
    assert native.read(image, 0, 512) == pattern(512)
    assert reader.status()["last_error"] is None
    writer.stop(status=1)
    reader.stop()

    successor = native.start_client(server)
    successor.connect().pwrite(pattern(512, 2), 0)
    successor.kill()
    server.control("evict", "disk", "127.0.0.1")
    server.kill()
    assert server.start().status()["exports"][0]["sessions"] == []
