"""One writer at a time, and none that has lost its export ever resumes."""

import os
import socket

import pytest

from harness import Client, KiB, MiB, Server, assert_explains, because, nbd_error, pattern, wire
from harness.outage import assert_fails_for_good, state_files
from harness.rogue import CutOff, Rogue

FIRST, SECOND = pattern(64 * KiB, 1), pattern(64 * KiB, 2)


@pytest.fixture
def server(native):
    return native.start_server(native.pinnable_image(MiB), data_path="staged")


def name_of(client):
    return f"{socket.gethostname()} (pid {client.pid})"


def test_a_second_writer_is_refused_by_name_until_the_holder_leaves(native, server):
    holder = native.start_client(server)
    second = Client(native, server)
    assert_explains(second.refused(), because("lease-held"), name_of(holder), "--takeover")
    holder.connect().pwrite(FIRST, 0)
    reader = native.start_client(server, read_only=True, shared=True)
    assert reader.connect().pread(len(FIRST), 0) == FIRST
    holder.stop()
    second.start().connect().pwrite(SECOND, 0)


def test_a_lease_outlives_its_holder_and_a_restart_of_the_server(native, server):
    holder = native.start_client(server)
    holder.kill()
    server.kill()
    server.start()
    assert_explains(Client(native, server).refused(), because("lease-held"), name_of(holder),
                    "--takeover", "cut off")


def test_a_waiting_writer_is_admitted_once_the_lease_has_run_out(native, server):
    holder = native.start_client(server, reconnect_timeout="300ms")
    second = Client(native, server, wait="60s").spawn()
    second.wait_for_log(name_of(holder))
    holder.kill()
    second.wait_until_ready().connect().pwrite(SECOND, 0)


def test_a_restarted_client_gets_its_own_lease_back_at_once(native, server):
    client = native.start_client(server, reconnect_timeout="forever")
    client.kill()
    client.start().connect().pwrite(FIRST, 0)
    client.kill()
    server.kill()
    server.start()
    assert client.start().connect().pread(len(FIRST), 0) == FIRST


def test_a_running_clients_lease_is_not_given_to_another_on_its_host(native, server):
    holder = native.start_client(server)
    neighbour = Client(native, server, state_dir=holder.options["state_dir"])
    assert_explains(neighbour.refused(), because("lease-held"), name_of(holder))
    holder.connect().pwrite(FIRST, 0)


def test_a_client_that_lost_its_state_is_a_stranger(native, server):
    client = native.start_client(server)
    name = name_of(client)
    client.kill()
    for path in state_files(client):
        os.unlink(path)
    client.options["fresh"] = True
    assert_explains(client.refused(), because("lease-held"), name, "--takeover")


def test_a_takeover_ends_the_holder_even_if_that_began_with_one(native, data_path):
    image = native.pinnable_image(MiB)
    server = native.start_server(image, data_path=data_path)
    loser = native.start_client(server, takeover=True)
    disk = loser.connect()
    disk.pwrite(FIRST, 0)
    winner = native.start_client(server, takeover=True)
    winner.connect().pwrite(SECOND, 0)
    assert_fails_for_good(loser, disk, because("lease-lost"), name_of(winner))
    assert native.read(image, 0, len(SECOND)) == SECOND


def test_a_takeover_that_arrives_again_on_a_slow_path_ends_no_later_lease(native, server):
    flags = wire.OPEN_WRITE | wire.OPEN_TAKEOVER | wire.OPEN_PLAIN
    first_path, slow_path = Rogue(server), Rogue(server)
    first_path.open("disk", flags)
    disk = native.start_client(server, takeover=True).connect()
    slow_path.ask(wire.name(wire.LOOKUP, b"disk"))
    with pytest.raises(CutOff, match="lease-held"):
        slow_path.ask(wire.open_(flags, first_path.session, generation=2, path=1))
    disk.pwrite(FIRST, 0)


def test_a_takeover_that_could_not_start_takes_nothing(native, server):
    holder = native.start_client(server)
    image, socket = native.image(MiB, name="precious"), f"{native.tmpfs}/both"
    without_chown = ["setpriv", "--bounding-set=-chown"] if os.geteuid() == 0 else []
    for options, advice in [({"pidfile": native.path("missing/pid")}, "--pidfile"),
                            ({"pidfile": native.path("p" * 255)}, "--pidfile"),
                            ({"socket": native.path("missing/socket")}, "--socket"),
                            ({"socket": socket, "control": socket}, "--socket"),
                            ({"socket_group": 54321, "wrapper": without_chown}, "--socket-group")]:
        assert_explains(Client(native, server, takeover=True, **options).refused(), advice)
    # The harness would remove a pid file of its own before the start.
    rival = native.run([native.client_binary, "serve", server.address, "--takeover", "--run=true",
                        f"--key={native.key}", f"--state-dir={native.path('rival')}",
                        f"--pidfile={image}"], check=False)
    assert_explains(rival.stderr, "not a pid file")
    holder.connect().pwrite(FIRST, 0)


def test_a_loser_never_resumes_though_the_winner_left_and_the_server_restarted(native, data_path):
    image = native.pinnable_image(MiB)
    server = native.start_server(image, data_path=data_path)
    loser = native.start_client(server)
    disk = loser.connect()
    loser.pause()
    winner = native.start_client(server, takeover=True)
    winner.connect().pwrite(SECOND, 0)
    winner.stop()
    server.kill()
    server.start()
    loser.resume()
    assert_fails_for_good(loser, disk, because("lease-lost"))
    assert native.read(image, 0, len(SECOND)) == SECOND


def test_writers_admits_that_many(native):
    server = native.start_server(native.image(MiB), writers=2)
    first, second = native.start_client(server), native.start_client(server)
    assert_explains(Client(native, server).refused(), because("lease-held"))
    first.connect().pwrite(FIRST, 0)
    assert second.connect().pread(len(FIRST), 0) == FIRST


def test_a_takeover_ends_every_other_writer_whatever_the_limit(native):
    image = native.image(MiB)
    server = native.start_server(image, writers=3)
    losers = [native.start_client(server) for _ in range(2)]
    disks = [loser.connect() for loser in losers]
    losers[1].pause()
    winner = native.start_client(server, takeover=True)
    winner.connect().pwrite(SECOND, 0)
    losers[1].resume()
    for loser, disk in zip(losers, disks):
        assert_fails_for_good(loser, disk, because("lease-lost"), name_of(winner))
    assert native.read(image, 0, len(SECOND)) == SECOND
    native.start_client(server).connect().pwrite(FIRST, 0)


def test_a_lower_limit_after_a_restart_admits_no_former_writer_afresh(native):
    server = native.start_server(native.image(MiB), writers=2)
    former, holder = native.start_client(server), native.start_client(server)
    former.kill()
    server.kill()
    server.options["writers"] = 1
    server.start()
    holder.connect().pwrite(FIRST, 0)
    former.options["fresh"] = True
    assert_explains(former.refused(), because("lease-held"), name_of(holder))


def assert_reader_fails(reader, disk):
    with nbd_error("EIO"):
        disk.pread(512, 0)
    assert_explains(reader.status()["reason"], because("writer-admitted"), "--shared")
    reader.stop(status=1)


def test_a_reader_is_refused_beside_a_writer_unless_it_shares(native, server):
    writer, reader = native.start_client(server), Client(native, server, read_only=True)
    assert_explains(reader.refused(), because("writer-present"), name_of(writer), "--shared")
    sharing = native.start_client(server, read_only=True, shared=True).connect()
    writer.kill()
    assert_explains(reader.refused(), because("writer-present"))
    writer.start().connect().pwrite(FIRST, 0)
    writer.stop()
    assert reader.start().connect().pread(len(FIRST), 0) == sharing.pread(len(FIRST), 0) == FIRST


def test_a_reader_fails_before_a_new_writer_writes(native, data_path):
    server = native.start_server(native.pinnable_image(MiB), data_path=data_path)
    reader = native.start_client(server, read_only=True)
    disk = reader.connect()
    disk.pread(512, 0)
    native.start_client(server).connect().pwrite(FIRST, 0)
    assert_reader_fails(reader, disk)


def test_a_reader_that_was_away_learns_of_a_writer_that_came_and_left(native, server):
    reader = native.start_client(server, read_only=True)
    disk = reader.connect()
    reader.pause()
    writer = native.start_client(server)
    writer.connect().pwrite(FIRST, 0)
    writer.stop()
    server.kill()
    server.start()
    reader.resume()
    assert_reader_fails(reader, disk)


def test_a_lease_that_has_run_out_stops_no_reader_even_after_a_restart(native, server):
    native.start_client(server, reconnect_timeout="300ms").kill()
    disk = native.start_client(server, read_only=True, wait="60s").connect()
    server.kill()
    server.start()
    assert disk.pread(512, 0) == bytes(512)


def test_the_file_lock_stops_a_second_server_and_qemu(native, server):
    image, = server.arguments
    assert_explains(Server(native, image).refused(), "locked")
    qemu = native.run(["qemu-nbd", "-f", "raw", "-k", native.path("qemu"), image], check=False)
    assert qemu.status == 1 and "lock" in qemu.stderr
