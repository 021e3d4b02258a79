"""`serve` and a device that nbd-client has connected to it."""

import json

import nbd

from harness import MiB
from harness.devices import attribute, command


def test_a_mounted_device_is_found_restarted_grown_and_warned_of(guest):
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

    client.stop()
    assert f"error: stopping while {device} is mounted on {directory}" in client.log
    other.stop()
    assert f"warning: stopping while {other_device} is connected" in other.log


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
