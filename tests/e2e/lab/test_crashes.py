"""Programs that are killed or stopped, and disks that stall or fail, over RDMA."""

import random
import re
import time

import nbd

import pytest

from harness import (Client, KiB, MiB, UBLK, assert_explains, because, finish, nbd_error, pattern,
                     start_write, wait_for)
from harness.outage import (DATA_PATHS, assert_fails_for_good, one_sided_in_soak, short_and_long,
                            ublk_in_soak)

DATA = pattern(64 * KiB)
SECTORS = 32768


@ublk_in_soak
@short_and_long("times", 1, 10)
def test_load_survives_a_server_stopped_past_every_timeout(guest, front_end, data_path, times):
    client = guest.serve(guest.pinnable_image(16 * MiB), front_end, data_path=data_path)
    load = guest.start_load(client)
    for _ in range(times):
        given_up = client.log.count(because("no-answer"))
        client.server.pause()
        client.wait_for_log(because("no-answer"), given_up + 1)
        client.server.resume()
        load.wait_for_progress()
    load.stop()
    assert client.log.count("reconnected") >= times


def test_either_side_frees_its_pinned_memory_when_the_other_is_stopped(guest):
    """Four at once, so that their waits overlap."""
    clients = [guest.serve(guest.pinnable_image(16 * MiB, guest.unique("disk")), data_path=path)
               for path in DATA_PATHS * 2]
    stopped_and_watcher = ([(client.server, client) for client in clients[:2]] +
                           [(client, client.server) for client in clients[2:]])
    for stopped, watcher in stopped_and_watcher:
        assert watcher.memory()["VmPin"] > MiB
        stopped.pause()
    for _, watcher in stopped_and_watcher:
        watcher.wait_for_log(because("no-heartbeat"))
        watcher.wait_for(lambda: watcher.memory()["VmPin"] == 0 or
                         watcher in clients and watcher.memory()["VmPin"] < MiB,
                         "no more to be pinned than a client needs to dial")
    for stopped, _ in stopped_and_watcher:
        stopped.resume()
    for client in clients:
        assert client.connect().pread(4 * KiB, 0) == bytes(4 * KiB)


@pytest.mark.soak
@short_and_long("kills", 10, 200)
@one_sided_in_soak
def test_clients_killed_as_they_start_leave_nothing_behind(guest, data_path, kills):
    server = guest.start_server(guest.pinnable_image(16 * MiB, "busy"),
                                guest.pinnable_image(MiB, "spare"), data_path=data_path)
    client = guest.start_client(server, export="busy")
    load = guest.start_load(client)
    baseline = guest.rdma_resources(), server.descriptor_count(), server.memory()["VmPin"]
    victim = Client(guest, server, export="spare")
    began = time.monotonic()
    victim.start()
    # An emulated client has not yet dialled after 50 ms, so most kills are spread over its start.
    spans = [0.05] + [time.monotonic() - began] * 3
    victim.kill()
    chance = random.Random(0)
    for _ in range(kills):
        victim.spawn()
        time.sleep(chance.uniform(0, chance.choice(spans)))
        victim.kill()
    load.wait_for_progress()
    wait_for(lambda: baseline == (guest.rdma_resources(), server.descriptor_count(),
                                  server.memory()["VmPin"]), f"resources to return to {baseline}")
    load.stop()
    assert "reconnecting" not in client.log


def attach_as_printed(guest, client, line):
    options = re.findall(r"nbd-client -u \S+ /dev/nbd0(.*)", client.log)[line].split()
    device = next(f"/dev/nbd{n}" for n in range(16) if not guest.exists(f"/sys/block/nbd{n}/pid"))
    guest.run(["nbd-client", "-u", client.socket, device, *options])
    return guest.hold(device, ["nbd-client", "-d", device])


@ublk_in_soak
@short_and_long("seconds", 5, 45)
@one_sided_in_soak
def test_ext4_only_pauses_while_the_server_is_dead(guest, front_end, data_path, seconds):
    """With one connection or queue and with several, side by side."""
    names = ["one", "several"]
    server = guest.start_server(*(guest.pinnable_image(48 * MiB, name) for name in names),
                                data_path=data_path)
    if front_end:
        devices = [guest.start_client(server, export=name, queues=queues, **front_end).device
                   for name, queues in zip(names, (1, None))]
    else:
        devices = [attach_as_printed(guest, guest.start_client(server, export=name, queues=4), line)
                   for line, name in enumerate(names)]
    directories = [guest.filesystem("ext4", device) for device in devices]
    loads = [guest.start_load(f"{directory}/load", size=8 * MiB, fsync=64)
             for directory in directories]
    server.kill()
    time.sleep(seconds)
    server.start()
    for load, directory, device in zip(loads, directories, devices):
        load.wait_for_progress()
        load.stop()
        guest.write(f"{directory}/still-writable", DATA)
        guest.unmount(directory)
        guest.fsck(device)
    assert not re.search("I/O error|Connection timed out", guest.kernel_messages())


@ublk_in_soak
@short_and_long("seconds", 0, 45)
def test_a_stalled_disk_is_not_taken_for_a_dead_server(guest, front_end, seconds):
    """The stall lasts until the server has warned, if that is longer."""
    device = guest.dm(f"0 {SECTORS} linear {guest.disk} 0")
    server = guest.start_server(f"slow={device}", guest.image(MiB, "other"))
    slow = guest.start_client(server, export="slow", **front_end)
    other = guest.start_client(server, export="other")
    disk, other_disk = slow.connect(), other.connect()
    guest.run(["dmsetup", "suspend", "--nolockfs", device])
    end = time.monotonic() + seconds
    waiting = [(disk, start_write(disk, DATA, index * len(DATA))) for index in range(3)]

    def has_lasted():
        other_disk.pwrite(DATA, 0, nbd.CMD_FLAG_FUA)
        return "the disk is slow" in server.log and time.monotonic() > end
    wait_for(has_lasted, "the warning", timeout=120)
    guest.run(["dmsetup", "resume", device])
    finish(*waiting)
    assert disk.pread(3 * len(DATA), 0) == 3 * DATA
    assert server.log.count("the disk is slow") == 1
    assert "reconnecting" not in slow.log + other.log and "lost" not in server.log


@ublk_in_soak
def test_a_failed_sync_is_never_forgotten(guest, front_end, data_path):
    healthy = f"0 {SECTORS} linear {guest.disk} 0"
    device = guest.dm(healthy)
    server = guest.start_server(device, cache="writeback", writers=2, id="flaky",
                                data_path=data_path)
    absent, present = (guest.start_client(server, **front_end) for _ in range(2))
    absent_disk, disk = absent.connect(), present.connect()
    guest.dm_reload(device, f"0 {SECTORS} flakey {guest.disk} 0 0 1 1 error_writes")
    absent.pause()
    disk.pwrite(DATA, 0)
    with nbd_error("EIO"):
        disk.flush()
    guest.dm_reload(device, healthy)
    assert_fails_for_good(present, disk, because("writes-lost"), "sync")
    present.options["fresh"] = front_end != UBLK
    assert_explains(present.refused(), because("writes-lost"), "sync", "restart the server")
    server.stop(status=1)
    server.start()
    absent.resume()
    assert_fails_for_good(absent, absent_disk, because("writes-lost"), "sync")
    present.start().connect().pwrite(DATA, 0, nbd.CMD_FLAG_FUA)


def test_a_failed_sync_is_remembered_even_if_the_state_file_cannot_be_saved(guest):
    healthy = f"0 {SECTORS} linear {guest.disk} 0"
    device, state = guest.dm(healthy), f"{guest.tmpfs}/state"
    guest.run(["mount", "--mkdir", "-t", "tmpfs", "tmpfs", state])
    guest.hold(state, ["umount", "--lazy", state])
    server = guest.start_server(device, cache="writeback", id="flaky", state_dir=state)
    client = guest.start_client(server)
    disk = client.connect()
    guest.dm_reload(device, f"0 {SECTORS} flakey {guest.disk} 0 0 1 1 error_writes")
    guest.run(f"chattr +i {state}")
    disk.pwrite(DATA, 0)
    client.pause()
    server.wait_for(lambda: any(name.startswith("lost-") and name.endswith(".json")
                                for name in guest.os("listdir", guest.tmpfs)),
                    "the note of the loss")
    server.kill()
    guest.dm_reload(device, healthy)
    guest.run(f"chattr -i {state}")
    server.start()
    server.wait_for_log("a sync failed")
    client.resume()
    assert_fails_for_good(client, disk, because("writes-lost"), "sync")


def test_a_ublk_write_with_fua_waits_for_the_disk(guest):
    """Asynchronous, since the kernel follows any other FUA write with a flush."""
    device = guest.dm(f"0 {SECTORS} flakey {guest.disk} 0 0 1 1 error_writes")
    server = guest.start_server(device, cache="writeback", id="flaky")
    client = guest.start_client(server, **UBLK)
    write = guest.run(["fio", "--name=fua", "--thread", f"--filename={client.device}", "--size=4k",
                       "--ioengine=libaio", "--direct=1", "--rw=write", "--sync=dsync"],
                      check=False)
    assert "Input/output error: write offset=0" in write.log
    client.stop(status=1)
    server.stop(status=1)


def test_an_outage_past_the_reconnect_timeout_fails_a_ublk_device(guest):
    server = guest.start_server(guest.image(MiB))
    client = guest.start_client(server, reconnect_timeout="1s", **UBLK)
    disk = client.connect()
    server.kill()
    with nbd_error("EIO"):
        disk.pwrite(DATA, 0)
    server.start()
    assert_fails_for_good(client, disk, because("reconnect-timeout"))
