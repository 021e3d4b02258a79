"""A socket's users come back to the session that they had, or to none."""

import json
import os

import pytest

from harness import Client, MiB, assert_explains, because, pattern
from harness.outage import fake_a_reboot

DATA = pattern(4096)


@pytest.fixture
def client(native):
    """It has written, and is then killed."""
    client = native.serve(native.image(MiB))
    client.connect().pwrite(DATA, 0)
    client.kill()
    return client


def socket_states(client):
    directory = client.options["state_dir"]
    return [f"{directory}/{name}" for name in os.listdir(directory) if name.startswith("socket-")]


def assert_needs_fresh(client, *words):
    for _ in range(2):
        assert_explains(client.refused(), "--fresh", *words)
    client.options["fresh"] = True
    client.start().stop()
    assert socket_states(client) == []


def test_a_killed_client_is_resumed_and_a_clean_stop_ends_the_session(native, client):
    assert client.start().connect().pread(len(DATA), 0) == DATA
    client.stop()
    native.start_client(client.server).stop()
    client.start()


@pytest.mark.parametrize("takeover", [False, True])
def test_it_is_not_resumed_after_another_writer(native, client, takeover):
    native.start_client(client.server, takeover=True).stop()
    client.options["takeover"] = takeover
    assert_needs_fresh(client, because("lease-lost"))


def test_it_is_not_resumed_after_a_power_loss(client):
    client.server.kill()
    fake_a_reboot(client.server)
    client.server.start()
    assert_needs_fresh(client, because("writes-lost"))


@pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])
def test_it_is_not_resumed_on_other_contents(native, read_only):
    image = native.image(data=pattern(MiB))
    client = native.serve(image, {"read_only": read_only})
    disk = client.connect()
    disk.pread(len(DATA), 0) if read_only else disk.pwrite(DATA[::-1], 0)
    disk.flush()
    client.kill()
    client.server.kill()
    native.write(image, pattern(MiB, seed=1), offset=0)
    client.server.start()
    assert_needs_fresh(client)


def test_a_writer_is_not_resumed_as_a_reader(client):
    client.options.update(read_only=True, shared=True)
    assert_needs_fresh(client, "--read-only")


@pytest.mark.parametrize("read_only", [False, True], ids=["writer", "reader"])
def test_no_other_export_takes_the_socket(native, read_only):
    client = native.serve(native.image(MiB), {"read_only": read_only})
    client.kill()
    os.unlink(client.socket)
    client.arguments = [native.start_server("memory:1M").address]
    assert_needs_fresh(client, because("different-export"))


def test_a_session_that_was_lost_stays_lost(native):
    client = native.serve(native.image(MiB), {"read_only": True})
    client.server.control("evict", "disk", client.status()["session"])
    client.wait_for(lambda: client.status()["state"] == "failed", "the eviction")
    client.stop(status=1)
    assert_needs_fresh(client, because("evicted"))


def test_a_session_that_timed_out_is_resumed(native):
    client = native.serve(native.image(MiB), {"reconnect_timeout": "100ms"})
    client.connect().pwrite(DATA, 0)
    client.server.kill()
    client.wait_for(lambda: client.status()["state"] == "failed", "the time-out")
    client.stop(status=1)
    client.server.start()
    assert "resuming" in client.start().log


def test_a_reboot_of_the_clients_host_ends_the_session(native, client):
    native.start_client(client.server, takeover=True).stop()
    path, = socket_states(client)
    state = json.loads(native.read_text(path))
    native.write(path, json.dumps(state | {"boot": state["boot"][::-1]}))
    client.start()


def test_a_damaged_state_file_is_no_fresh_start(native, client):
    native.write(*socket_states(client), "{")
    assert_needs_fresh(client)


def test_a_reader_needs_no_state_directory(native):
    native.write(native.path("file"), "")
    client = native.serve(native.image(MiB), {"read_only": True,
                                              "state_dir": native.path("file/state")})
    client.kill()
    client.arguments = [native.start_server("memory:1M").address]
    assert because("different-export") in client.refused()


def test_stop_waits_for_the_flush_and_refuses_while_a_program_is_connected(native):
    image = native.image(MiB)
    client = native.serve(image)
    disk = client.connect()
    disk.pwrite(DATA, 0)
    assert_explains(client.refusal("stop"), f"process {os.getpid()}", "--force")
    assert client.status()["healthy"]
    disk.shutdown()
    client.control("stop")
    assert not os.path.exists(client.options["pidfile"]) and not os.path.exists(client.socket)
    assert client.wait() == 0 and native.read(image, 0, len(DATA)) == DATA
    assert client.server.status()["exports"][0]["sessions"] == []


@pytest.mark.parametrize("status", [0, 1], ids=["flushed", "server away"])
def test_a_forced_stop_says_whether_it_has_flushed(native, status):
    client = native.serve(native.image(MiB))
    client.connect().pwrite(DATA, 0)
    if status:
        client.server.pause()
    assert client.control("stop", force=True, check=False).status == client.wait() == status


def test_stop_ends_a_client_that_waits_for_its_server(native):
    client = Client(native, f"tcp://127.0.0.1:{native.free_port()}", wait="forever").spawn()
    client.wait_for_log("waiting for")
    client.control("stop")
    assert client.wait() == 0
