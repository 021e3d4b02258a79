"""An attach or a restart that fails leaves nothing behind, and one that works forgets nothing."""

import signal
import time

import pytest

from harness import Client, MiB, assert_explains
from harness.devices import both_frontends, command, is_attached, refusal

# Another process's open() of the file waits for as long as this runs.
HOLD_LEASE = """
import fcntl, signal, sys
signal.signal(signal.SIGIO, signal.SIG_IGN)
file = open(sys.argv[1], "w")
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("held", flush=True)
signal.pause()
"""


@pytest.mark.parametrize("cure", ["attach", pytest.param("detach", marks=pytest.mark.soak)])
def test_a_ublk_device_that_was_never_started_is_cleared_away(guest, cure):
    client = Client(guest, guest.start_server("memory:1M"), command="attach", device="/dev/ublkb7")
    holder = guest.spawn(["/usr/bin/python3", "-ISc", HOLD_LEASE, "/dev/ublkc7"])
    guest.wait_for(lambda: "held" in holder.stdout, "the lease")
    client.spawn().wait_for(lambda: guest.exists("/sys/class/ublk-char/ublkc7"), "the device")
    client.kill()
    holder.kill()
    guest.os("unlink", "/dev/ublkc7")
    assert guest.exists("/sys/class/ublk-char/ublkc7") and not guest.exists("/dev/ublkb7")

    if cure == "detach":
        command(guest, "detach", "--force", "/dev/ublkb7")
        assert not guest.exists("/sys/class/ublk-char/ublkc7")
    assert client.start().device == "/dev/ublkb7"


@pytest.mark.soak
@pytest.mark.parametrize("cure", ["detach", "signals"])
def test_an_attach_that_hangs_in_the_partition_scan_can_be_ended(guest, cure):
    source = guest.dm(f"0 2048 linear {guest.loop(guest.image(MiB))} 0")
    server = guest.start_server(source)
    guest.run(["dmsetup", "suspend", source])
    client = Client(guest, server, command="attach", device="/dev/ublkb7", sector_size=512).spawn()
    client.wait_for(lambda: "read_part_sector" in guest.run(
        f"cat /proc/{client.pid}/task/*/stack", check=False).stdout, "the partition scan")
    if cure == "detach":
        command(guest, "detach", "--force", "/dev/ublkb7")
    else:
        client.signal(signal.SIGTERM)
        client.wait_for_log("stopping on SIGTERM")
        client.signal(signal.SIGTERM)
    assert client.wait() == 1 and not is_attached(guest, "/dev/ublkb7")
    guest.run(["dmsetup", "resume", source])


def restart_without_a_server(guest, frontend):
    """Returns the client, whose new program waits for a server that has gone."""
    server = guest.start_server("memory:1M")
    binary = guest.path("rdma-nbd-client")
    guest.run(["install", guest.client_binary, binary])
    client = Client(guest, server, command="attach", frontend=frontend,
                    binaries=guest.directory).start()
    guest.os("unlink", binary)
    guest.write(binary, f'#!/bin/sh\n[ "$2" = --check ] || '
                        f'kill -KILL {server.pid}\nexec {guest.client_binary} "$@"\n', mode=0o700)
    guest.spawn([guest.client_binary, "restart", client.device])
    server.wait()
    client.wait_for(lambda: '"starting"' in client.control("status", json=True, check=False).stdout,
                    "the new program")
    return client


@pytest.mark.soak
@both_frontends
def test_a_stop_during_a_restart_waits_for_a_user_until_the_time_out(guest, frontend):
    client = restart_without_a_server(guest, frontend)
    reader = guest.spawn(["dd", f"if={client.device}", "of=/dev/null", "iflag=direct"])
    # It is in state D while it is loaded, too.
    guest.wait_for(lambda: guest.os("readlink", f"/proc/{reader.pid}/fd/0") == client.device and
                   guest.read_text(f"/proc/{reader.pid}/stat").split()[2] == "D", "a hang")
    client.signal(signal.SIGTERM)
    client.wait_for_log("so the stop waits")
    client.control("set", reconnect_timeout="0")
    assert client.wait(timeout=60) == 1
    assert reader.wait() != 0
    guest.wait_for(lambda: not is_attached(guest, client.device), "the device to go")


def test_a_second_stop_during_a_restart_removes_the_device(guest):
    client = restart_without_a_server(guest, "ublk")
    client.signal(signal.SIGTERM)
    client.wait_for_log("stopping on SIGTERM")
    client.signal(signal.SIGTERM)
    assert client.wait() == 1 and not is_attached(guest, client.device)


def test_restart_keeps_what_set_changed(guest):
    client = guest.start_client(guest.start_server("memory:1M"), command="attach",
                                reconnect_timeout="77s")
    for text, seconds in ("forever", None), ("90500ms", 90.5):
        client.control("set", reconnect_timeout=text)
        command(guest, "restart", client.device)
        assert client.status()["reconnect_timeout_seconds"] == seconds
    assert guest.read_text(f"/proc/{client.pid}/cmdline").count("--reconnect-timeout") == 1


@pytest.mark.soak
def test_set_reaches_the_time_for_which_nbd_waits_for_a_dead_client(guest):
    client = guest.start_client(guest.start_server("memory:1M"), command="attach",
                                reconnect_timeout="60s")
    device = client.options["device"] = client.device
    client.control("set", reconnect_timeout="forever")
    command(guest, "restart", device)  # after which the kernel has been told
    client.kill()
    reader = guest.spawn(["dd", f"if={device}", "of=/dev/null", "count=1", "iflag=direct"])
    end = time.monotonic() + 70
    guest.wait_for(lambda: not reader.running or time.monotonic() > end, "the old time-out to pass",
                   timeout=100)
    client.start()
    assert reader.wait() == 0


def test_restart_is_refused_if_the_new_client_could_not_start(guest):
    guest.os("mkdir", guest.path("pids"))
    client = guest.start_client(guest.start_server("memory:1M"), command="attach",
                                pidfile=guest.path("pids/pid"))
    for needed in guest.key, client.options["state_dir"], guest.path("pids"):
        guest.os("rename", needed, f"{needed}.away")
        assert_explains(refusal(guest, "restart", client.device), "carries on", needed)
        guest.os("rename", f"{needed}.away", needed)
    command(guest, "restart", client.device)


def test_a_takeover_that_could_not_attach_takes_nothing(guest):
    server = guest.start_server("memory:1M")
    writer = guest.start_client(server)
    rival = Client(guest, server, command="attach", takeover=True, pidfile=guest.path("no/pid"))
    assert_explains(rival.refused(), "--pidfile")

    gone = guest.start_client(guest.start_server("memory:1M"), command="attach", frontend="ublk")
    user = guest.spawn(f"exec sleep 600 <{gone.device} 3</dev/nbd7")
    guest.wait_for(lambda: guest.read_text(f"/proc/{user.pid}/comm") == "sleep\n", "sleep")
    command(guest, "detach", "--force", gone.device)
    gone.wait()
    for device in gone.device, "/dev/nbd7":
        rival = Client(guest, server, command="attach", takeover=True, device=device)
        assert_explains(rival.refused(), f"{device} is in use")
    user.kill()
    writer.connect().pwrite(b"x" * 512, 0)


def test_a_client_without_its_control_socket_is_reached_by_signals(guest):
    client = guest.start_client(guest.start_server("memory:1M"), command="attach")
    guest.os("unlink", client.options["control"])
    assert_explains(refusal(guest, "restart", client.device), f"kill -USR1 {client.pid}")
    client.signal(signal.SIGUSR1)
    client.wait_for_log("took back")
    guest.wait_for(lambda: guest.exists(client.options["control"]), "the new control socket")
    guest.os("unlink", client.options["control"])
    command(guest, "detach", "--force", client.device)
    assert "SIGUSR2" in client.log
    assert client.wait() == 0


def test_no_restart_begins_while_the_state_directory_is_full(guest):
    directory = guest.mount("tmpfs", "-t", "tmpfs", "-o", "size=64K,mode=700")
    client = guest.start_client(guest.start_server(guest.image(MiB)), state_dir=directory)
    guest.run(f"cat /dev/zero >{directory}/filler", check=False)
    assert_explains(client.refusal("restart"), "No space left")
    guest.os("unlink", f"{directory}/filler")
    client.control("restart")
