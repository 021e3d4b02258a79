"""`restart` of `serve`: its socket and its connections move to the new program."""

import os
import shutil
import signal

import nbd
import pytest

from harness import Client, KiB, MiB, assert_explains, because, data_extents, pattern
from harness.churn import Churn
from harness.release import FIRST_RELEASE, release_binaries


def install(native, source):
    native.run(["install", source, native.path("rdma-nbd-client")])


def start(native, server, **options):
    install(native, native.client_binary)
    return Client(native, server, binaries=native.directory, **options).start()


def restart(client, check=True):
    """With today's command, whatever is installed at the client's path."""
    return client.node.run([client.node.client_binary, "restart", "--control",
                            client.options["control"]], check=check)


def before_successor(native, line):
    """Installs a script that runs the line once the old program has gone."""
    native.os("unlink", native.path("rdma-nbd-client"))
    native.write(native.path("rdma-nbd-client"), f'#!/bin/sh\n[ "$2" = --check ] || {line}\n'
                 f'exec {native.client_binary} "$@"\n', mode=0o700)


def test_connections_under_load_outlast_restarts(native):
    image = native.image(2 * MiB)
    client = start(native, native.start_server(image), queues=2, socket_mode="640")
    simple = nbd.NBD()
    simple.set_request_structured_replies(False)
    simple, structured, load = client.connect(simple), client.connect(), Churn(client)
    client.control("set", reconnect_timeout="77s")
    socket = os.stat(client.socket)
    for _ in range(3):
        install(native, native.client_binary)
        load.wait_for_progress()
        restart(client)
        assert os.readlink(f"/proc/{client.pid}/exe") == client.binary
    load.wait_for_progress()
    contents = load.stop()
    assert contents == native.read(image)
    for disk in simple, structured, client.connect():
        assert disk.pread(64 * KiB, 0) == contents[:64 * KiB]
    assert data_extents(structured)
    assert os.path.samestat(socket, os.stat(client.socket))
    assert client.status()["reconnect_timeout_seconds"] == 77
    assert client.server.log.count("is restarting") == 3 and "warning" not in client.server.log
    client.stop()
    assert not os.path.exists(client.socket)


def test_the_client_is_found_by_its_socket(native):
    env = {"RDMA_NBD_RUNTIME_DIR": f"{native.tmpfs}/run"}
    client = start(native, native.start_server(native.image(MiB)), control=None, env=env)
    native.run([native.client_binary, "restart", client.socket], env=env)
    assert "restarting as" in client.log
    nobody = native.run([native.client_binary, "restart", "nothing"], env=env, check=False)
    assert_explains(nobody.stderr, "'nothing'")


def test_a_restart_that_could_not_work_is_refused(native):
    server = native.start_server(native.image(data=pattern(MiB)))
    client = start(native, server)
    disk = client.connect()
    install(native, shutil.which("false"))
    assert_explains(restart(client, check=False).stderr, "does not run")
    install(native, native.client_binary)
    server.kill()
    client.wait_for(lambda: client.status()["state"] == "reconnecting", "the outage")
    assert_explains(restart(client, check=False).stderr, "lost its server")
    server.start()
    assert disk.pread(512, 0) == pattern(MiB)[:512]

    first = release_binaries(FIRST_RELEASE)
    old = native.start_client(native.start_server("memory:1M", binaries=first), binaries=first)
    assert_explains(restart(old, check=False).stderr, "0.1.0")


def test_a_peer_that_hangs_in_a_request_is_dropped_and_the_others_go_on(native):
    client = start(native, native.start_server(native.image(MiB)))
    healthy, stuck = client.connect(), client.connect()
    os.write(stuck.aio_get_fd(), b"\x25\x60\x95\x13")
    healthy.flush()
    restart(client)
    assert "does not finish its request" in client.log
    healthy.flush()
    with pytest.raises(nbd.Error):
        stuck.flush()


@pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])
def test_no_connection_moves_to_another_disk(native, read_only):
    server = native.start_server("disk=" + native.image(MiB))
    client = start(native, server, read_only=read_only)
    disk = client.connect()
    before_successor(native, "kill -STOP $$")
    command = native.spawn([native.client_binary, "restart", "--timeout=1s", "--control",
                            client.options["control"]])
    client.wait_for(lambda: "\tT " in native.read_text(f"/proc/{client.pid}/status"), "the pause")
    server.stop()
    server.arguments = ["disk=" + native.image(MiB, name="other")]
    server.start()
    client.signal(signal.SIGCONT)
    assert (client.wait(), command.wait()) == (1, 1) and because("different-export") in client.log
    assert not os.path.exists(client.socket)
    with pytest.raises(nbd.Error):
        disk.pread(512, 0)


def test_a_stop_during_a_restart_ends_the_successor_cleanly(native):
    server = native.start_server(native.image(MiB))
    client = start(native, server)
    client.connect().pwrite(pattern(512), 0)
    before_successor(native, "kill -TERM $$")
    native.spawn([native.client_binary, "restart", "--control", client.options["control"]])
    assert client.wait() == 0 and not os.path.exists(client.socket)
    assert server.status()["exports"][0]["sessions"] == []


def test_a_reader_stays_one_when_the_server_would_let_it_write(native):
    server = native.start_server(native.image(data=pattern(MiB)), allow="127.0.0.1,ro")
    client = start(native, server)
    disk = client.connect()
    server.control("set", "disk", allow_all=True)
    restart(client)
    assert disk.pread(512, 0) == pattern(MiB)[:512] and client.status()["read_only"]


def test_a_writer_never_carries_on_as_a_reader(native):
    server = native.start_server(native.image(MiB))
    client = start(native, server)
    disk = client.connect()
    disk.pwrite(pattern(512), 0)
    before_successor(native, f"{server.binary} set disk --allow 127.0.0.1,ro "
                             f"--control {server.options['control']}")
    native.spawn([native.client_binary, "restart", "--control", client.options["control"]])
    client.wait_for(lambda: because("not-allowed") in client.control(
        "status", check=False).stdout, "the refusal")
    server.control("set", "disk", allow_all=True)
    disk.pwrite(pattern(512), 512)


def test_a_successor_that_the_server_would_refuse_ends_nothing(native):
    server = native.start_server(native.image(MiB))
    key = native.path("own.psk")
    shutil.copy(native.key, key)
    client = start(native, server, key=key)
    disk = client.connect()
    identity = native.read_text(key).split(":")[0]
    native.write(key, f"{identity}:{'ab' * 32}\n", mode=0o600)
    assert_explains(restart(client, check=False).stderr, "carries on", because("key-rejected"))
    disk.pwrite(pattern(512), 0)
    shutil.copy(native.key, key)
    restart(client)
    assert disk.pread(512, 0) == pattern(512)


def test_a_successor_finds_its_export_after_the_server_has_gained_another(native):
    client = start(native, native.start_server(native.image(data=pattern(MiB))))
    disk = client.connect()
    client.server.control("add", "other=memory:1M")
    restart(client)
    assert disk.pread(512, 0) == pattern(MiB)[:512]


def start_hanging_trial(native, client):
    """Returns the command, and the id of the process that hangs."""
    script, pidfile = native.path("rdma-nbd-client"), native.path("hung")
    native.os("unlink", script)
    native.write(script, f"#!/bin/sh\nsleep 600 & echo $! >{pidfile}.new; "
                         f"mv {pidfile}.new {pidfile}; wait\n", mode=0o700)
    command = native.spawn([native.client_binary, "restart", "--control",
                            client.options["control"]])
    native.wait_for(lambda: native.exists(pidfile), "the trial")
    return command, int(native.read_text(pidfile))


def has_ended(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_successor_that_hangs_holds_up_neither_io_nor_a_stop(native):
    client = start(native, native.start_server(native.image(MiB)))
    command, hung = start_hanging_trial(native, client)
    client.connect().pwrite(pattern(512), 0)
    client.stop()
    assert command.wait() == 1 and "stopping" in command.stderr
    native.wait_for(lambda: has_ended(hung), "the trial's end")


@pytest.mark.soak
def test_a_successor_that_hangs_is_given_up(native):
    client = start(native, native.start_server(native.image(MiB)))
    command, hung = start_hanging_trial(native, client)
    assert command.wait(timeout=60) == 1
    assert_explains(command.stderr, "carries on", "within 20 s")
    native.wait_for(lambda: has_ended(hung), "the trial's end")
    install(native, native.client_binary)
    restart(client)


def test_set_works_while_the_successor_waits_for_its_server(native):
    server = native.start_server(native.image(data=pattern(MiB)))
    client = start(native, server)
    disk = client.connect()
    before_successor(native, f"kill -KILL {server.pid}")
    command = native.spawn([native.client_binary, "restart", "--control",
                            client.options["control"]])
    server.wait()
    client.wait_for(lambda: '"starting"' in client.control("status", json=True, check=False).stdout,
                    "the successor")
    server.options["listen"] = address = f"tcp://127.0.0.1:{native.free_port()}"
    client.control("set", reconnect_timeout="forever", add_target=address)
    server.start()
    assert command.wait() == 0 and disk.pread(512, 0) == pattern(MiB)[:512]
