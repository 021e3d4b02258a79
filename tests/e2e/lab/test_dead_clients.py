"""A device whose client has died shows wherever health is reported."""

import json

from harness import MiB
from harness.devices import command


def states(guest, *selector):
    process = command(guest, "status", "--json", *selector, check=False)
    reports = [json.loads(line) for line in process.stdout.splitlines()]
    return process.status, {report["device"]: report["state"] for report in reports}


def test_status_metrics_and_doctor_name_each_device_without_a_client(guest):
    server = guest.start_server("a=memory:1M", "b=memory:2M", "c=memory:1M")
    nbd, ublk, living = (
        guest.start_client(server, export=name, command="attach", frontend=frontend, control=None)
        for name, frontend in (("a", "nbd"), ("b", "ublk"), ("c", "nbd")))
    dead = {nbd.device: "dead", ublk.device: "dead"}
    nbd.kill()
    ublk.kill()

    assert states(guest) == (1, {**dead, living.device: "live"})
    assert states(guest, living.device) == (0, {living.device: "live"})
    assert states(guest, "/dev/disk/by-id/rdma-nbd-a") == (1, {nbd.device: "dead"})
    named = command(guest, "status", "--json", "b", check=False)
    assert (json.loads(named.stdout)["device_size_bytes"], named.stderr) == (2 * MiB, "")
    text, metrics, doctor = (command(guest, *words, check=False) for words in (
        ["status"], ["status", "--prometheus"], ["doctor"]))
    assert (text.status, metrics.status, doctor.status) == (1, 1, 1)
    for device in dead:
        assert f'rdma_nbd_client_healthy{{device="{device}"}} 0\n' in metrics.stdout
        for output in text.stdout, doctor.stdout:
            assert f"attach TARGET --device {device}" in output
            assert f"detach --force {device}" in output

    nbd.options["device"] = nbd.device
    nbd.start()
    command(guest, "detach", "--force", ublk.device)
    assert states(guest) == (0, {nbd.device: "live", living.device: "live"})
