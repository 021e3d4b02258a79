"""`serve` and a device that nbd-client has connected to it."""

import json
import signal

import nbd
import pytest

from harness import MiB, assert_explains, pattern
from harness.devices import attribute, command, is_attached, refusal


def test_a_mounted_device_is_found_restarted_grown_and_waited_for(guest):
    server = guest.start_server(guest.image(16 * MiB), "other=" + guest.image(16 * MiB, "other"))
    client, other = (guest.start_client(server, export=name, control=None)
                     for name in ("disk", "other"))
    device, other_device = guest.attach(client), guest.attach(other)
    status = json.loads(command(guest, "status", "--json", device).stdout)
    assert (status["pid"], status["nbd_devices"]) == (client.pid, [{"device": device}])

    directory = guest.filesystem(device=device)
    load = guest.start_load(f"{directory}/file", size=2 * MiB, rate="800k")
    load.wait_for_progress()
    command(guest, "restart", device)
    server.control("resize", "disk", "24M")
    client.wait_for_log(f"{device} has grown")
    load.wait_for_progress()
    load.stop()
    sizes = [int(attribute(guest, each, "size")) * 512 for each in (device, other_device)]
    assert sizes == [24 * MiB, 16 * MiB]

    assert_explains(refusal(guest, "stop", device), f"mounted on {directory}", "--force")
    client.signal(signal.SIGTERM)
    client.wait_for_log("so the stop waits")
    status = json.loads(command(guest, "status", "--json", device, check=False).stdout)
    assert status["reconnect_timeout_seconds"] == 600
    guest.write(f"{directory}/late", pattern(MiB))
    guest.unmount(directory)
    assert client.wait() == 0 and f"warning: stopping while {device} is connected" in client.log
    guest.fsck(guest.path("disk"))
    assert guest.read(f"{guest.mount(guest.path('disk'), '-o', 'ro')}/late") == pattern(MiB)

    command(guest, "stop", other.socket)
    assert other.wait() == 0 and not is_attached(guest, other_device)


def test_a_stop_waits_for_a_device_that_cannot_be_identified(guest):
    client = guest.serve(guest.image(MiB))
    guest.run(f"nbd-client -nonetlink -u {client.socket} /dev/nbd5 >/dev/null 2>&1")
    guest.wait_for(lambda: is_attached(guest, "/dev/nbd5"), "the device")
    client.signal(signal.SIGTERM)
    client.wait_for_log("so the stop waits")
    guest.run("dd if=/dev/zero of=/dev/nbd5 count=1 oflag=direct")
    guest.run("nbd-client -nonetlink -d /dev/nbd5")
    assert client.wait() == 0


@pytest.mark.parametrize("connections", [1, 2])
def test_a_rate_limit_outlasts_the_time_out_that_nbd_client_was_given(guest, connections):
    client = guest.serve(guest.image(4 * MiB), max_bandwidth="512K")
    device = guest.attach(client, "-t", 1, connections=connections)
    guest.read(device, 0, 512)
    guest.wait_for(lambda: attribute(guest, device, "queue/io_timeout") != "1000", "the time-out")
    guest.run(["dd", "if=/dev/zero", f"of={device}", "bs=2M", "count=1", "oflag=direct"])
    assert "timed out" not in guest.kernel_messages()


def test_only_the_kernel_is_lent_buffers_and_a_new_device_loses_its_scheduler(guest):
    def pipe_count():
        return guest.run(f"ls -l /proc/{client.pid}/fd").stdout.count("pipe:")

    def has_scheduler(name):
        return f"[{name}]" in attribute(guest, device, "queue/scheduler")

    def choose_scheduler():
        guest.write(f"/sys/block/{device[5:]}/queue/scheduler", "mq-deadline")

    client, device = guest.serve(guest.image(16 * MiB), {"control": None}), "/dev/nbd0"
    unused = pipe_count()
    choose_scheduler()  # the default, which an earlier test may have changed
    program = nbd.NBD()
    program.set_request_structured_replies(False)
    client.connect(program).pread(MiB, 0)
    assert guest.attach(client) == device
    guest.load(device, size=8 * MiB, bssplit="256k/50:1m/50")
    guest.wait_for(lambda: has_scheduler("none"), "the scheduler")
    assert pipe_count() == unused + 2

    choose_scheduler()
    command(guest, "restart", device)
    guest.load(device, size=2 * MiB, bssplit="256k/50:1m/50")
    assert pipe_count() == unused + 2 and has_scheduler("mq-deadline")
