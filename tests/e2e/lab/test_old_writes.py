"""No old write lands after a newer one, however long the server's disk sits on it."""

import json

import pytest

from harness import KiB, because, finish, pattern, start_write, wait_for
from harness.outage import build_mutant, short_and_long

OLD, NEW = pattern(4 * KiB, 1), pattern(4 * KiB, 2)
SECTORS = 2048


class TrapDisk:
    """Holds one write back, while later ones to the same block pass it."""

    def __init__(self, guest):
        self.guest = guest
        guest.run(["modprobe", "dm-switch"])
        self._slow = guest.dm(f"0 {SECTORS} linear {guest.disk} 0")
        self.device = guest.dm(f"0 {SECTORS} switch 2 {SECTORS} 0 {self._slow} 0 {guest.disk} 0")
        minor = guest.stat(self.device).st_rdev & 0xff
        self._counts = f"/sys/block/dm-{minor}/inflight"

    def catch(self, write):
        """Returns what `write` does, once its request is held."""
        self.guest.run(["dmsetup", "suspend", "--nolockfs", self._slow])
        result = write()
        wait_for(self._writes_in_flight, "the write to reach the disk")
        self.guest.run(["dmsetup", "message", self.device, 0, "set_region_mappings", "0:1"])
        return result

    def release_in(self, seconds):
        self._release = self.guest.spawn(f"sleep {seconds}; dmsetup resume {self._slow}")

    def assert_ends_up_with(self, data):
        self._release.check()
        wait_for(lambda: not self._writes_in_flight(), "the held write to land")
        self.guest.drop_caches()
        assert self.guest.read(self.guest.disk, 0, len(data)) == data, "the old write landed last"

    def _writes_in_flight(self):
        return int(self.guest.read_text(self._counts).split()[1])


def serve_trap(guest, **options):
    trap = TrapDisk(guest)
    return trap, guest.serve(trap.device, cache="none", id="trap", **options)


def reconnect_over_a_held_write(guest, seconds, **options):
    trap, client = serve_trap(guest, **options)
    disk = client.connect()
    old = trap.catch(lambda: start_write(disk, OLD, 0))
    client.pause()
    client.server.wait_for_log(because("no-heartbeat"))
    client.resume()
    trap.release_in(seconds)
    finish((disk, old))
    disk.pwrite(NEW, 0)
    trap.assert_ends_up_with(NEW)


@short_and_long("seconds", 3, 20)
def test_across_a_reconnect(guest, front_end, seconds):
    reconnect_over_a_held_write(guest, seconds, front_end=front_end)


@pytest.mark.soak
def test_the_reconnect_test_fails_without_the_fence(guest, front_end, tmp_path):
    mutant = build_mutant(
        tmp_path,
        ("server/session/session.c", "are_gone = false;", ""),
        ("server/session/session.c", "conn_close(conn);\n\t\t\treturn false;", "return true;"))
    with pytest.raises(AssertionError, match="the old write landed last"):
        reconnect_over_a_held_write(guest, 10, front_end=front_end, binaries=mutant)


@short_and_long("seconds", 3, 20)
def test_across_a_killed_server(guest, front_end, seconds):
    trap, client = serve_trap(guest, front_end=front_end)
    disk = client.connect()
    old = trap.catch(lambda: start_write(disk, OLD, 0))
    trap.release_in(seconds)
    client.server.kill()
    client.server.start()
    finish((disk, old))
    disk.pwrite(NEW, 0)
    trap.assert_ends_up_with(NEW)


@short_and_long("seconds", 3, 20)
def test_across_a_killed_client(guest, front_end, seconds):
    trap, client = serve_trap(guest, front_end=front_end)
    disk = client.connect()
    old = trap.catch(lambda: start_write(disk, OLD, 0))
    trap.release_in(seconds)
    if front_end:
        client.options["device"] = client.device
    client.kill()
    client.start()
    if front_end:
        finish((disk, old))  # the kernel gives it to the new client
    client.connect().pwrite(NEW, 0)
    trap.assert_ends_up_with(NEW)


@short_and_long("seconds", 2, 15)
def test_when_the_kernel_resends_on_another_socket(guest, seconds):
    trap, client = serve_trap(guest)
    device = guest.attach(client, "-t", 5, connections=2)
    guest.read(device, 0, 512)  # the first open reads the partition table
    timeout = f"/sys/block/{device[5:]}/queue/io_timeout"
    wait_for(lambda: guest.read_text(timeout) != "5000\n", "the client to lift the time-out")
    guest.write(timeout, "5000")
    source = guest.image(name="old", data=OLD)
    old = trap.catch(lambda: guest.spawn(f"dd if={source} of={device} bs=4k oflag=direct"))
    wait_for(lambda: "Connection timed out" in guest.kernel_messages(), "the kernel to resend")
    trap.release_in(seconds)
    old.wait()  # it fails if the second socket times out too
    client.connect().pwrite(NEW, 0)
    trap.assert_ends_up_with(NEW)


def live_queue_pairs(guest, program):
    pairs = json.loads(guest.run(["rdma", "-j", "resource", "show", "qp"]).stdout)
    threads = guest.os("listdir", f"/proc/{program.pid}/task")
    return [each for each in pairs if str(each.get("pid")) in threads and each["state"] == "RTS"]


@pytest.mark.parametrize("end", ["silence", "eviction"])
def test_queue_pairs_stop_while_their_write_is_still_held(guest, end):
    trap, client = serve_trap(guest)
    server, session = client.server, client.status()["session"]
    trap.catch(lambda: start_write(client.connect(), OLD, 0))
    assert live_queue_pairs(guest, server)
    client.pause()
    if end == "eviction":
        eviction = guest.spawn([server.binary, "evict", server.status()["exports"][0]["name"],
                                session, f"--control={server.options['control']}"])
    server.wait_for(lambda: not live_queue_pairs(guest, server), "the queue pairs to stop")
    client.kill()
    if end == "eviction":
        assert eviction.running, "it was answered before the last write had landed"
    trap.release_in(0)
    trap.assert_ends_up_with(OLD)
