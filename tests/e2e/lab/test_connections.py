"""`attach --connections`: the kernel's time-outs on several sockets must stay a pause."""

from contextlib import contextmanager

import pytest

from harness import MiB, pattern
from harness.devices import attribute, command, is_attached


def attach(guest, source, **options):
    """With a time-out of one second in place of 30."""
    client = guest.serve(source, {"command": "attach", "connections": 2, **options})
    client.options["device"] = client.device
    guest.write(f"/sys/block/{client.device[5:]}/queue/io_timeout", "1000")
    return client


@contextmanager
def replacing_sockets(guest, client, count):
    """Afterwards, waits until the client has given the kernel that many new sockets."""
    def total():
        return guest.run(["dmesg"]).stdout.count("reconnected socket")

    before = total()
    yield
    client.wait_for(lambda: total() >= before + count, "new sockets")


def test_two_connections_outlast_an_outage_a_restart_and_a_kill(guest):
    client = attach(guest, guest.image(16 * MiB))
    device = client.device
    assert len(guest.os("listdir", f"/sys/block/{device[5:]}/mq")) == 2
    assert client.status()["queues"] == 2
    # Little data in flight, since the kernel times nothing out while a socket is full.
    load = guest.start_load(device, size=4 * MiB)
    load.wait_for_progress()

    with replacing_sockets(guest, client, 6):
        client.server.kill()
    client.server.start()
    load.wait_for_progress()
    command(guest, "restart", device)
    load.wait_for_progress()

    client.kill()
    client.options["connections"] = None
    client.start()
    load.wait_for_progress()
    load.stop()
    command(guest, "detach", device)
    assert client.wait() == 0 and not is_attached(guest, device)


def test_a_stalled_disk_is_a_pause_with_a_warning(guest):
    image = guest.image(MiB)
    source = guest.dm(f"0 2048 linear {guest.loop(image)} 0")
    client = attach(guest, source)
    assert int(attribute(guest, client.device, "queue/discard_max_bytes")) == 256 * MiB
    guest.write(guest.path("data"), pattern(4096))
    guest.run(["dmsetup", "suspend", source])
    with replacing_sockets(guest, client, 2):
        writer = guest.spawn(["dd", f"if={guest.path('data')}", f"of={client.device}", "bs=4k",
                              "oflag=direct,sync"])
    client.wait_for_log("has timed out")
    guest.run(["dmsetup", "resume", source])
    assert writer.wait() == 0 and guest.read(image, 0, 4096) == pattern(4096)


def test_a_backlog_that_outlasts_the_time_out_ends_all_the_same(guest):
    image = guest.image(MiB)
    client = attach(guest, image)
    client.server.control("set", "disk", max_bandwidth="64K", burst="100ms")
    # The last of 16 requests waits for nearly 4 s. The kernel may round the time-out up to 2 s.
    guest.write(f"/sys/block/{client.device[5:]}/queue/max_sectors_kb", "16")
    guest.write(guest.path("data"), pattern(MiB // 2))
    guest.run(["dd", f"if={guest.path('data')}", f"of={client.device}", "bs=256k", "oflag=direct"],
              timeout=60)
    assert "has timed out" in client.log and guest.read(image, 0, MiB // 2) == pattern(MiB // 2)
    assert attribute(guest, client.device, "queue/io_timeout") != "1000"


@pytest.mark.soak
@pytest.mark.parametrize("end", ["return", "force", "time-out"])
def test_an_outage_that_fills_the_sockets_can_end_either_way(guest, end):
    image = guest.image(16 * MiB)
    client = attach(guest, image)
    guest.run(f"head -c 8M /dev/urandom >{guest.path('data')}")
    client.server.kill()
    with replacing_sockets(guest, client, 1):
        writer = guest.spawn(["dd", f"if={guest.path('data')}", f"of={client.device}", "bs=8M",
                              "oflag=direct"])
    if end == "return":
        client.server.start()
        assert writer.wait() == 0
        guest.run(["cmp", "-n", 8 * MiB, guest.path("data"), image])
        return
    if end == "time-out":
        client.control("set", reconnect_timeout="0")
        assert writer.wait() != 0
    command(guest, "detach", "--force", client.device)
    assert writer.wait() != 0 and client.wait() == 1
    guest.wait_for(lambda: not is_attached(guest, client.device), "the device to go")
