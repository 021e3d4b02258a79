"""vhost-user-blk, message by message. lab/test_vms.py has real guests."""

import os
import select
import signal
from struct import pack, pack_into, unpack_from

import pytest

from harness import KiB, MiB, pattern, vmm
from harness.checks import assert_explains, finish, nbd_error, start_write, wait_for_explanation
from harness.programs import Client
from harness.vmm import INDIRECT, NEXT, OK, WRITABLE, Vmm, descriptor, message, vhost_client

SIZE = 32 * MiB


@pytest.fixture
def server(native):
    return native.start_server(f"vm={native.image(SIZE)}")


@pytest.fixture
def client(native, server):
    return vhost_client(native, server).start()


def is_signalled(fd):
    return bool(select.select([fd], [], [], 0)[0])


@pytest.mark.parametrize("length, pieces", [(512, 1), (4 * KiB, 7), (12 * MiB, 3)])
def test_data_arrives_however_the_guest_has_laid_it_out(native, client, length, pieces):
    guest, data = Vmm(client).start(), pattern(length)
    guest.next_buffer = vmm.MEMORY_BYTES // 2 - 4 * KiB
    guest.write(MiB, data, pieces=pieces)
    assert native.read(native.path("disk"), MiB, length) == data
    assert guest.read(MiB, length, pieces=pieces) == data
    assert unpack_from("<I", guest.memory, vmm.USED + 16)[0] == length + 1


def test_the_guest_sees_the_disk_and_each_command_works(native, client):
    guest, image = Vmm(client).start(), native.path("disk")
    assert guest.capacity == SIZE and unpack_from("<I", guest.config(), 20)[0] == 512
    assert guest.submit(vmm.GET_ID, room=20)() == (OK, client.status()["export_id"][:20].encode())
    guest.write(0, b"x" * 3 * MiB)
    assert guest.status_of(vmm.FLUSH) == OK and not client.status()["unflushed"]
    blocks = native.stat(image).st_blocks
    assert guest.status_of(vmm.WRITE_ZEROES, data=pack("<QII", 0, 2048, 0)) == OK
    assert native.stat(image).st_blocks >= blocks
    assert guest.status_of(vmm.DISCARD, data=pack("<QII", 2048, 2048, 0)) == OK
    assert native.stat(image).st_blocks < blocks
    assert guest.read(0, 3 * MiB) == bytes(2 * MiB) + b"x" * MiB


def test_a_driver_that_cannot_flush_leaves_nothing_unflushed(client):
    Vmm(client, without=vmm.CAN_FLUSH).start().write(0, bytes(512))
    status = client.status()
    assert not status["unflushed"] and status["counters"]["flushes"] == 0


def test_a_wrong_request_fails_alone(client):
    guest = Vmm(client).start()
    assert guest.status_of(vmm.READ, SIZE - 512, room=1024) == vmm.IO_ERROR
    assert guest.status_of(vmm.WRITE, 1 << 64, bytes(512)) == vmm.IO_ERROR
    assert guest.status_of(vmm.WRITE, 0, bytes(100)) == vmm.IO_ERROR
    assert guest.status_of(vmm.DISCARD, data=pack("<QII", 0, 8, 1)) == vmm.UNSUPPORTED
    assert guest.status_of(vmm.WRITE_ZEROES, data=pack("<QII", SIZE // 512, 8, 0)) == vmm.IO_ERROR
    assert guest.status_of(99) == vmm.UNSUPPORTED
    assert guest.read(0, 512) == bytes(512) and client.status()["healthy"]


def test_a_read_only_disk_says_so_and_refuses_writes(native, server):
    guest = Vmm(vhost_client(native, server, read_only=True).start()).start()
    assert guest.features & vmm.READ_ONLY
    assert guest.status_of(vmm.WRITE, 0, bytes(512)) == vmm.IO_ERROR


def test_an_interrupt_comes_only_at_the_index_that_the_guest_names(client):
    guest = Vmm(client).start()
    os.eventfd_read(guest.call)
    pack_into("<H", guest.memory, vmm.AVAILABLE + 4 + 2 * vmm.RING_SIZE, 1)
    guest.read(0, 512)
    guest.config()  # waits for the worker
    assert not is_signalled(guest.call)
    guest.read(0, 512)
    client.wait_for(lambda: is_signalled(guest.call), "the interrupt")
    assert unpack_from("<H", guest.memory, vmm.USED + 4 + 8 * vmm.RING_SIZE)[0] == 2


HEADER = descriptor(vmm.BUFFERS, 16, NEXT, 1)
BAD_RINGS = {
    "not in shared memory": lambda guest: guest.offer(
        HEADER, descriptor(vmm.MEMORY_BYTES - 512, 513, WRITABLE)),
    "loops": lambda guest: guest.offer(HEADER, descriptor(0, 0, NEXT, 0)),
    "leaves its table": lambda guest: guest.offer(descriptor(0, 16, NEXT, vmm.RING_SIZE)),
    "begins outside": lambda guest: guest.offer(head=vmm.RING_SIZE),
    "at once": lambda guest: guest.publish(vmm.RING_SIZE + 1),
    "nested": lambda guest: guest.offer(descriptor(0, 16, INDIRECT)),
    "table of 17 bytes": lambda guest: guest.offer(descriptor(0, 17, INDIRECT)),
    "without a header or a status": lambda guest: guest.offer(descriptor(vmm.BUFFERS, 16)),
    "readable buffer after": lambda guest: guest.offer(
        descriptor(vmm.BUFFERS, 1, WRITABLE | NEXT, 1), descriptor(vmm.BUFFERS, 16)),
}


@pytest.mark.parametrize("cause", BAD_RINGS)
def test_a_bad_ring_stops_the_device_until_the_guest_is_reset(client, cause):
    guest = Vmm(client).start()
    BAD_RINGS[cause](guest)
    wait_for_explanation(client, "queue 0", cause, "reset the guest")
    status = client.status()
    assert not status["healthy"] and cause in status["reason"] and is_signalled(guest.error)
    assert guest.stop_queue() == guest.used_count == 0
    guest.publish(0)
    assert guest.start_queue().read(0, 512) == bytes(512) and client.status()["healthy"]


@pytest.mark.parametrize("sent, cause", [
    (b"NBDMAGIC" * 2, "no vhost-user message"), (message(1000), "unknown type"),
    (message(vmm.SET_VRING_KICK, bytes(8)), "lacks a part"),
    (message(vmm.SET_VRING_NUM, pack("=II", 0, 8)), "while it runs"),
    (message(vmm.SET_VRING_NUM, pack("=II", 1, 100)), "ring size"),
    (message(vmm.SET_VRING_BASE, pack("=II", 256, 0)), "queue 256"),
    (message(vmm.GET_CONFIG, pack("=III", 250, 8, 0)), "past the device")])
def test_a_bad_message_costs_only_the_connection(client, sent, cause):
    guest = Vmm(client).start()
    guest.socket.sendall(sent)
    wait_for_explanation(client, "dropped the VMM", cause)
    assert guest.start().read(0, 512) == bytes(512)


def test_a_kick_descriptor_that_is_a_file_costs_only_the_connection(client):
    guest = Vmm(client).start()
    guest.send(vmm.SET_VRING_KICK, bytes(8), [guest.memory_fd])
    wait_for_explanation(client, "dropped the VMM", "cannot be watched")
    assert guest.start().read(0, 512) == bytes(512)


def test_memory_that_is_mapped_anew_under_a_request_is_not_missed(native, server, client):
    guest = Vmm(client).start()
    guest.write(0, b"x" * 512)
    server.pause()
    result = guest.submit(vmm.READ, room=512)
    client.wait_for(lambda: client.status()["oldest_request_seconds"] is not None, "the read")
    guest.tell(vmm.REM_MEM_REG, bytes(8) + guest.region(0))
    guest.tell(vmm.ADD_MEM_REG, bytes(8) + guest.region(0), [guest.memory_fd])
    server.resume()
    assert result() == (OK, b"x" * 512)


def test_a_second_vmm_is_refused_and_a_stop_waits_for_the_first(client):
    guest = Vmm(client).start()
    assert Vmm(client).connect().socket.recv(1) == b""
    assert_explains(client.refusal("stop"), "a VMM is connected", os.getpid())
    client.signal(signal.SIGTERM)
    client.wait_for_log("the stop waits")
    guest.write(0, b"x" * 512)
    guest.hang_up()
    assert client.wait() == 0


def test_a_resize_is_announced_even_to_a_vmm_that_was_away(server, client):
    guest = Vmm(client).start()
    assert guest.capacity == SIZE
    for size in 2 * SIZE, 3 * SIZE:
        server.control("resize", "vm", str(size))
        guest.channel.settimeout(60)
        assert guest.channel.recv(12) == message(2)
        client.wait_for(lambda: guest.capacity == size, "the new size")
        guest.start()
    guest.write(3 * SIZE - 512, bytes(512))


def come_back(client, guest):
    """Starts the client's successor, and reconnects as qemu does."""
    def reconnect():
        try:
            return guest.start()
        except (ConnectionError, FileNotFoundError):
            return None
    client.spawn()
    client.wait_for(reconnect, "the new client's socket")
    client.wait_until_ready()


def test_requests_in_flight_at_a_kill_are_issued_again_once(native, server, client):
    guest = Vmm(client).start()
    guest.write(0, b"1" * 512)
    server.pause()
    held = guest.submit(vmm.WRITE, 512, b"2" * 512)
    # It completes out of order, so the ring's indexes alone no longer tell what is in flight.
    assert guest.status_of(99) == vmm.UNSUPPORTED
    client.kill()
    server.resume()
    come_back(client, guest)
    assert held()[0] == OK and guest.read(0, 1024) == b"1" * 512 + b"2" * 512
    assert guest.used_heads == [0, 2, 1, 3]


def test_a_restart_keeps_the_socket_and_the_session(client):
    guest = Vmm(client).start()
    guest.write(0, b"1" * 512)
    client.signal(signal.SIGUSR1)
    assert guest.socket.recv(1) == b""
    waiting = guest.submit(vmm.READ, room=512)
    guest.start()
    assert waiting() == (OK, b"1" * 512) and client.status()["vmm"] == "connected"


@pytest.mark.parametrize("has_noticed", [False, True])
def test_a_guest_whose_session_is_lost_gets_errors(native, server, client, has_noticed):
    guest = Vmm(client).start()
    guest.write(0, b"1" * 512)
    if not has_noticed:
        client.kill()
    native.start_client(server, takeover=True).stop()
    if has_noticed:
        assert guest.status_of(vmm.READ, room=512) == vmm.IO_ERROR
        client.kill()
    come_back(client, guest)
    assert guest.status_of(vmm.WRITE, 0, b"2" * 512) == vmm.IO_ERROR
    assert native.read(native.path("disk"), 0, 512) == b"1" * 512
    guest.hang_up()
    client.stop(status=1)
    assert_explains(client.refused(), "--fresh")
    client.options["fresh"] = True
    client.start()


def test_an_activated_socket_is_served(native, server):
    path = f"{native.tmpfs}/vm.sock"
    client = vhost_client(native, server, vhost_user=path,
                          wrapper=["systemd-socket-activate", "--listen", path]).spawn()
    client.wait_for(lambda: native.exists(path), "the socket")
    assert Vmm(client).start().read(0, 512) == bytes(512)


# Live migration.

def test_the_dirty_log_has_every_page_that_the_device_wrote(client):
    guest = Vmm(client).start()
    dirty_pages = guest.start_logging()
    guest.read(0, 8 * KiB)
    first = guest.last_answer // 4096
    assert guest.stop_queue() == 1
    assert dirty_pages() == {vmm.USED // 4096, first, first + 1, first + 2}


def test_a_migration_moves_the_lease_when_the_guest_arrives(native, server, client):
    old = Vmm(client).start()
    incoming = vhost_client(native, server, incoming="1h").start()
    new = Vmm(incoming).set_up()
    old.start_logging()
    old.write(0, b"1" * 512)
    old.stop_queue()
    assert not client.status()["unflushed"]
    new.start_queue()
    client.wait_for_log("[handed-over]")
    old.hang_up()
    client.stop()
    new.write(512, b"2" * 512)
    incoming.kill()
    come_back(incoming, new)
    assert new.read(0, 1024) == b"1" * 512 + b"2" * 512
    assert "[lease-held]" in Client(native, server).refused()


def test_on_an_nbd_socket_the_first_write_moves_it_and_fences_the_old_host(native, server):
    client = native.start_client(server)
    old, new = client.connect(), native.start_client(server, incoming="1h").connect()
    old.pwrite(b"1", 0)
    new.flush()
    assert new.pread(1, 0) == b"1"
    old.pwrite(b"2", 0)
    client.pause()
    new.pwrite(b"3", 0)
    client.resume()
    with nbd_error("EIO"):
        old.pwrite(b"4", 0)
    assert new.pread(1, 0) == b"3"
    client.stop(status=1)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_hand_over_that_has_expired_disturbs_no_writer(native, server, is_killed):
    client = native.start_client(server)
    incoming = native.start_client(server, incoming="1h" if is_killed else "1ms")
    if is_killed:
        incoming.kill()
        incoming.start()
    old, new = client.connect(), incoming.connect()
    held = start_write(new, b"2", 0)
    incoming.wait_for(lambda: new.poll(1) is not None and "[lease-held]" in incoming.log, "a try")
    old.pwrite(b"1", 0)
    assert old.pread(1, 0) == b"1"
    client.stop()
    finish((new, held))
    assert new.pread(1, 0) == b"2"
