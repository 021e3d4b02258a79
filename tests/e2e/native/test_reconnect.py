"""An outage is a pause, and a loss is never silent."""

import os
import signal

import pytest

from harness import KiB, MiB, because, finish, nbd_error, pattern, start_write, wait_for
from harness.churn import Churn
from harness.outage import DATA_PATHS, assert_fails_for_good, fake_a_reboot, state_files
from harness.relay import Relay

SIZE = 4 * MiB
DATA = pattern(64 * KiB)


def test_load_survives_kills_and_restarts_of_the_server(native, data_path):
    image = native.pinnable_image(SIZE)
    client = native.serve(image, data_path=data_path)
    load = Churn(client)
    for end in [client.server.kill] * 3 + [client.server.stop]:
        end()
        client.server.start()
        load.wait_for_progress()
    assert load.stop() == native.read(image)
    assert data_path in client.server.log


def test_load_survives_either_side_being_stopped_past_the_heartbeat(native):
    """Four at once, so that their waits overlap."""
    images = [native.pinnable_image(SIZE, f"disk{number}") for number in range(4)]
    clients = [native.serve(image, data_path=path) for image, path in zip(images, DATA_PATHS * 2)]
    loads = [Churn(client) for client in clients]
    stopped_and_watcher = ([(client.server, client) for client in clients[:2]] +
                           [(client, client.server) for client in clients[2:]])
    for stopped, _ in stopped_and_watcher:
        stopped.pause()
    for _, watcher in stopped_and_watcher:
        watcher.wait_for_log(because("no-heartbeat"))
    for stopped, _ in stopped_and_watcher:
        stopped.resume()
    for load, image in zip(loads, images):
        load.wait_for_progress()
        assert load.stop() == native.read(image)


def test_io_fails_for_good_after_the_reconnect_timeout(native, data_path):
    server = native.start_server(native.pinnable_image(SIZE), data_path=data_path)
    client = native.start_client(server, reconnect_timeout="200ms")
    disk = client.connect()
    server.kill()
    with nbd_error("EIO"):
        disk.pwrite(DATA, 0)
    server.start()
    assert_fails_for_good(client, disk, because("reconnect-timeout"), "200 ms")


def test_setting_the_timeout_to_0_ends_an_outage_now(native, data_path):
    server = native.start_server(native.pinnable_image(SIZE), data_path=data_path)
    client = native.start_client(server, reconnect_timeout="forever")
    disk = client.connect()
    server.kill()
    waiting = start_write(disk, DATA, 0)
    client.wait_for_log("reconnecting")
    assert client.status()["state"] == "reconnecting"
    client.control("set", reconnect_timeout=0)
    with nbd_error("EIO"):
        finish((disk, waiting))
    assert client.status()["state"] == "failed"
    assert_fails_for_good(client, disk, because("reconnect-timeout"))


def test_another_file_under_the_same_name_is_refused(native, data_path):
    image = native.pinnable_image(SIZE)
    client = native.serve(image, data_path=data_path)
    disk = client.connect()
    client.server.kill()
    waiting = start_write(disk, DATA, 0)
    os.replace(native.pinnable_image(SIZE, "other"), image)
    client.server.start()
    with nbd_error("EIO"):
        finish((disk, waiting))
    assert_fails_for_good(client, disk, because("different-export"))
    assert native.read(image) == bytes(SIZE)


def test_a_writer_does_not_resume_on_a_new_file_with_the_old_id(native):
    client = native.serve(native.path("disk"), size="1M", id="chosen")
    disk = client.connect()
    disk.pwrite(DATA, 0)
    client.server.stop()
    os.unlink(native.path("disk"))
    state, = (path for path in state_files(client.server) if path.endswith(".json"))
    os.rename(state, f"{state}.kept")
    native.write(state, "a start that fails must leave no file")
    client.server.refused()
    os.rename(f"{state}.kept", state)
    assert "new, empty file" in client.server.start().log
    assert_fails_for_good(client, disk, because("lease-lost"))


def test_an_image_moves_with_its_id_and_state(native):
    client = native.serve(native.image(SIZE), id="chosen")
    disk = client.connect()
    disk.pwrite(DATA, 0)
    client.server.stop()
    native.run(["cp", native.path("disk"), native.path("copy")])
    client.server.arguments = [f"disk={native.path('copy')}"]
    client.server.start()
    assert disk.pread(len(DATA), 0) == DATA


def test_memory_is_a_different_export_after_a_restart(native, data_path):
    client = native.serve("memory:4M", data_path=data_path)
    disk = client.connect()
    client.server.stop()
    client.server.start()
    assert_fails_for_good(client, disk, because("different-export"), "memory")


def test_a_file_that_has_grown_is_the_same_export(native, data_path):
    image = native.pinnable_image(SIZE)
    client = native.serve(image, data_path=data_path)
    disk = client.connect()
    disk.pwrite(DATA, 0)
    client.server.kill()
    native.write(image, DATA, offset=SIZE)
    client.server.start()
    assert disk.pread(len(DATA), 0) == DATA
    assert client.connect().pread(len(DATA), SIZE) == DATA


def test_a_file_that_shrank_during_an_outage_is_refused(native):
    image = native.image(SIZE)
    client = native.serve(image)
    disk = client.connect()
    client.server.kill()
    os.truncate(image, SIZE // 2)
    client.server.start()
    assert_fails_for_good(client, disk, because("export-shrunk"))


def test_missing_server_state_refuses_a_resume_but_not_a_fresh_start(native, data_path):
    client = native.serve(native.pinnable_image(SIZE), data_path=data_path)
    disk = client.connect()
    disk.pwrite(DATA, 0)
    client.server.kill()
    for path in state_files(client.server):
        os.unlink(path)
    client.server.start()
    assert_fails_for_good(client, disk, because("stale-history"))
    client.options["fresh"] = True
    assert client.start().connect().pread(len(DATA), 0) == DATA


def test_a_reboot_with_unflushed_writes_fails_io(native, data_path):
    client = native.serve(native.image(SIZE, allocate=True), data_path=data_path)
    load = Churn(client)  # never idle, so never flushed
    client.server.kill()
    fake_a_reboot(client.server)
    client.server.start()
    with nbd_error("EIO"):
        load.wait_for_progress()
    assert_fails_for_good(client, client.connect(), because("writes-lost"), "restart")


def test_a_clean_stop_counts_as_a_flush(native, data_path):
    image = native.image(SIZE, allocate=True)
    client = native.serve(image, data_path=data_path)
    load = Churn(client)
    client.server.stop()
    fake_a_reboot(client.server)
    client.server.start()
    load.wait_for_progress()
    assert load.stop() == native.read(image)


def test_an_idle_client_flushes_and_so_survives_a_reboot(native):
    clients = [native.serve(native.image(SIZE, path, allocate=True), data_path=path)
               for path in DATA_PATHS]
    disks = [client.connect() for client in clients]
    for disk in disks:
        disk.pwrite(DATA, 0)
    for client, disk in zip(clients, disks):
        client.wait_for(lambda: not client.status()["unflushed"], "the idle flush")
        client.server.kill()
        fake_a_reboot(client.server)
        client.server.start()
        assert disk.pread(len(DATA), 0) == DATA


def test_a_client_that_is_told_to_stop_waits_to_flush(native):
    server = native.start_server(native.image(SIZE))
    relay = Relay(server)
    client = native.start_client(relay.target)
    disk = client.connect()

    def is_cut_off_before_the_idle_flush():
        relay.mend()
        disk.pwrite(DATA, 0)
        relay.cut()
        client.wait_for(lambda: client.status()["state"] == "reconnecting", "the outage")
        return client.status()["unflushed"]

    def flushes():
        return server.status()["exports"][0]["counters"]["flushes"]
    client.wait_for(is_cut_off_before_the_idle_flush, "an unflushed write")
    before = flushes()
    client.signal(signal.SIGTERM)
    client.wait_for(lambda: not native.exists(client.socket), "the socket to go")
    relay.mend()
    assert client.wait() == 0
    assert flushes() > before


class FlappingRelay(Relay):
    """Cuts a client with one queue off as soon as it has connected, before any fence passes."""

    flaps_left = 0
    _lane = None

    def pass_on(self, sender, data):
        if sender % 4 == 3:
            self._lane = sender
        elif sender + 3 == self._lane and self.flaps_left:
            self.flaps_left -= 1
            self.cut()
            self.mend()
        return data


@pytest.mark.soak
def test_a_client_recovers_from_more_flaps_than_fences_may_be_asked_at_once(native):
    relay = FlappingRelay(native.start_server(native.image(SIZE)))
    client = native.start_client(relay.target, queues=1)
    disk = client.connect()
    relay.flaps_left = 70
    wait_for(lambda: not relay.flaps_left, "the flaps")
    finish((disk, start_write(disk, DATA, 0)))
