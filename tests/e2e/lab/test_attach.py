"""`attach`, `detach` and `restart`, with both kernel drivers."""

import shutil
import signal

import pytest

from harness import Client, KiB, MiB, UBLK, assert_explains, because, pattern, wait_for_explanation
from labkit.modules import Module, built_module

SIZE = 64 * MiB
LINK = "/dev/disk/by-id/rdma-nbd-disk"


@pytest.fixture(params=["nbd", "ublk"])
def frontend(request):
    return request.param


def start_server(guest, data_path="staged", **options):
    image = guest.pinnable_image(SIZE)
    return image, guest.start_server(image, data_path=data_path, **options)


def command(guest, *arguments, check=True):
    return guest.run([guest.client_binary, *arguments], check=check)


def refusal(guest, *arguments):
    process = command(guest, *arguments, check=False)
    assert process.status == 1, repr(process)
    return process.stderr


def attribute(guest, device, name):
    return guest.read_text(f"/sys/block/{device[5:]}/{name}").strip()


def is_attached(guest, device):
    return guest.exists(f"/sys/block/{device[5:]}/" + ("pid" if "nbd" in device else "size"))


def has_open(guest, pid, path):
    return guest.run(["find", f"/proc/{pid}/fd", "-lname", path], check=False).stdout != ""


def test_attach_returns_a_working_device_and_detach_ends_its_client(guest, frontend, data_path):
    image, server = start_server(guest, data_path)
    client = Client(guest, server, command="attach", frontend=frontend, foreground=None,
                    control=None)
    assert client.spawn().wait() == 0, client.log
    device = client.process.stdout.strip()
    daemon = f"/proc/{guest.read_text(client.options['pidfile']).strip()}"
    assert device.startswith(f"/dev/{frontend}")
    assert guest.os("readlink", LINK) == f"../..{device[4:]}"
    command(guest, "restart", device)
    assert device in command(guest, "status", device).stdout
    assert guest.os("readlink", f"{daemon}/fd/2") == "/dev/null"
    assert attribute(guest, device, "size") == str(SIZE // 512)
    assert attribute(guest, device, "queue/write_cache") == "write back"
    assert attribute(guest, device, "queue/fua") == "1"
    assert len(guest.os("listdir", f"/sys/block/{device[5:]}/mq")) == (1 + (frontend == "ublk"))

    guest.load(device, size=4 * MiB, numjobs=2, offset_increment=4 * MiB, group_reporting=1,
               cpus_allowed="0,1", cpus_allowed_policy="split")
    guest.write(guest.path("data"), pattern(3 * MiB))
    guest.run(f"dd if={guest.path('data')} of={device} bs=3M seek=512 oflag=direct,dsync,seek_bytes"
              f" && blkdiscard -fz -o 1024 -l 8192 {device} && blkdiscard -f -o 8M -l 8M {device}")
    command(guest, "detach", LINK)
    expected = bytearray(pattern(3 * MiB))
    expected[512:512 + 8192] = bytes(8192)
    assert guest.read(image, 512, 3 * MiB) == expected
    holes = SIZE - guest.stat(image).st_blocks * 512
    assert holes >= 8 * MiB if data_path == "staged" else holes == 0
    assert not is_attached(guest, device) and not guest.exists(client.options["pidfile"])
    assert "rdma-nbd-disk" not in guest.os("listdir", "/dev/disk/by-id")


def hold_open(guest, device):
    reader = guest.spawn(f"exec sleep 600 <{device}")
    guest.wait_for(lambda: guest.read_text(f"/proc/{reader.pid}/comm") == "sleep\n", "sleep")
    return reader


def test_a_device_in_use_stays_until_it_is_released(guest, frontend):
    image, server = start_server(guest)
    client = guest.start_client(server, command="attach", frontend=frontend)
    device = client.device
    mapped = guest.dm(f"0 8 linear {device} 0")
    assert "is held by /dev/dm-" in refusal(guest, "detach", device)
    guest.undo(mapped)
    reader = hold_open(guest, device)
    assert f"process {reader.pid} (sleep)" in refusal(guest, "detach", device)
    reader.kill()
    directory = guest.filesystem(device=device)
    assert f"mounted on {directory}" in refusal(guest, "detach", device)

    client.signal(signal.SIGTERM)
    client.wait_for_log("so the stop waits")
    guest.write(f"{directory}/late", pattern(100 * KiB))
    guest.unmount(directory)
    assert client.wait() == 0 and not is_attached(guest, device)
    guest.fsck(image)
    assert guest.read(f"{guest.mount(image, '-o', 'ro')}/late") == pattern(100 * KiB)


@pytest.mark.soak
def test_detach_names_a_process_that_opened_the_device_during_its_flush(guest):
    server = start_server(guest)[1]
    client = guest.start_client(server, command="attach", frontend="nbd")
    server.pause()
    detach = guest.spawn([client.binary, "detach", client.device])
    guest.wait_for(lambda: "waiting for the server to flush" in detach.log, "the flush")
    reader = hold_open(guest, client.device)
    server.resume()
    assert detach.wait() == 0 and client.wait() == 0
    assert_explains(detach.log, f"process {reader.pid} (sleep)", "stays taken")
    reader.kill()
    guest.wait_for(lambda: not is_attached(guest, client.device), "the device to go")


def test_a_second_sigterm_removes_a_device_that_is_in_use(guest, frontend):
    client = guest.start_client(start_server(guest)[1], command="attach", frontend=frontend)
    device = client.device
    reader = hold_open(guest, device)
    client.signal(signal.SIGTERM)
    client.wait_for_log("so the stop waits")
    client.signal(signal.SIGTERM)
    assert client.wait() == 1 and "told again" in client.log
    reader.kill()
    guest.wait_for(lambda: not is_attached(guest, device), "the device to go")


@pytest.mark.parametrize("frontend, start", [("nbd", 0), ("ublk", MiB)], ids=["whole", "partition"])
def test_a_stop_waits_for_a_writer_that_is_still_closing_the_device(guest, frontend, start):
    image, server = start_server(guest)
    client = guest.start_client(server, command="attach", frontend=frontend)
    device = target = client.device
    if start:
        guest.run(["addpart", device, 1, start // 512, 32 * MiB // 512])
        target += "p1"
    guest.run(f"yes | head -c 24M >{guest.tmpfs}/data")
    server.pause()
    writer = guest.spawn(["dd", f"if={guest.tmpfs}/data", f"of={target}", "bs=1M"])
    guest.wait_for(lambda: not guest.exists(f"/proc/{writer.pid}/fd/1"), "dd to close the device")
    client.signal(signal.SIGTERM)
    client.wait_for(lambda: "detached" in client.log or has_open(guest, client.pid, device),
                    "the client to claim the device")
    server.resume()
    assert (writer.wait(), client.wait()) == (0, 0)
    guest.run(["cmp", "-n", 24 * MiB, "-i", f"0:{start}", f"{guest.tmpfs}/data", image])


@pytest.mark.parametrize("trouble", ["server stopped", "client stopped", "client killed"])
def test_force_fails_pending_io(guest, frontend, trouble):
    _, server = start_server(guest)
    client = guest.start_client(server, command="attach", frontend=frontend)
    device = client.device
    directory = guest.filesystem(device=device)
    {"server stopped": server.pause, "client stopped": client.pause,
     "client killed": client.kill}[trouble]()
    writer = guest.spawn(["dd", "if=/dev/zero", f"of={directory}/file", "bs=8M", "count=1",
                          "conv=fsync"])
    guest.wait_for(lambda: guest.read_text(f"/proc/{writer.pid}/stat").split()[2] == "D", "a hang")
    command(guest, "detach", "--force", device)
    assert writer.wait() != 0
    assert client.wait() != 0
    guest.unmount(directory)
    guest.wait_for(lambda: not is_attached(guest, device), "the device to go")
    server.resume()
    assert client.start().device == device


def test_a_killed_client_takes_its_device_back(guest, frontend):
    image, server = start_server(guest)
    other = guest.start_server(guest.image(SIZE, name="other"))
    client = guest.start_client(server, command="attach", frontend=frontend, name="chosen")
    device = client.options["device"] = client.device
    rival = Client(guest, server, command="attach", device=device)
    assert "has a running client" in rival.refused()
    if frontend == "nbd":
        # The kernel sends a request again when this expires, by default after 30 s.
        guest.write(f"/sys/block/{device[5:]}/queue/io_timeout", "2000")
    directory = guest.filesystem(device=device)
    load = guest.start_load(f"{directory}/file", size=8 * MiB)
    load.wait_for_progress()
    client.kill()
    impostor = Client(guest, other, command="attach", device=device,
                      state_dir=client.options["state_dir"])
    assert because("different-export") in impostor.refused()
    client.options["name"] = None
    assert client.start().device == device
    assert client.status()["name"] == "chosen" and not guest.exists(LINK)
    load.wait_for_progress()
    load.stop()
    guest.unmount(directory)
    client.stop()
    guest.fsck(image)


def test_the_same_attach_again_takes_the_device_back(guest, frontend):
    image, server = start_server(guest)
    client = guest.start_client(server, command="attach", frontend=frontend)
    device, directory = client.device, guest.filesystem(device=client.device)
    guest.write(f"{directory}/file", pattern(KiB))
    guest.os("sync")
    client.kill()
    rival = Client(guest, server, command="attach", name="other",
                   state_dir=client.options["state_dir"])
    assert_explains(rival.refused(), f"--device {device}")
    client.options["frontend"] = None
    assert client.start().device == device
    guest.unmount(directory)
    client.stop()
    guest.fsck(image)


def test_no_device_is_made_while_its_name_leads_to_another_disk(guest):
    first = guest.start_client(guest.start_server("disk=memory:1M"), command="attach")
    server = guest.start_server("disk=memory:2M")
    assert_explains(Client(guest, server, command="attach").refused(), first.device, "--name")
    writer = guest.start_client(server)
    assert_explains(Client(guest, server, command="attach", takeover=True).refused(), "--name")
    writer.connect().pwrite(pattern(512), 0)
    assert guest.os("readlink", LINK) == f"../..{first.device[4:]}"


def test_no_device_is_taken_back_after_another_writer_on_its_host(guest):
    _, server = start_server(guest)
    client = guest.start_client(server, command="attach")
    device = client.options["device"] = client.device
    client.kill()
    other = guest.start_client(server, state_dir=client.options["state_dir"])
    other.connect().pwrite(pattern(512), 0)
    other.kill()
    assert because("lease-lost") in client.refused()
    command(guest, "detach", "--force", device)


def test_each_of_two_killed_writers_takes_its_own_device_back(guest):
    _, server = start_server(guest, writers=2)
    clients = [guest.start_client(server, command="attach", state_dir=guest.path("state"))
               for _ in range(2)]
    for client in clients:
        client.options["device"] = client.device
        client.kill()
    for client in reversed(clients):
        guest.run(["dd", "if=/dev/zero", f"of={client.start().device}", "count=1", "oflag=direct"])


def test_a_stop_during_a_restart_leaves_no_user_hanging(guest):
    image, server = start_server(guest)
    binary = guest.path("rdma-nbd-client")
    guest.run(["install", guest.client_binary, binary])
    client = Client(guest, server, command="attach", binaries=guest.directory).start()
    directory = guest.filesystem(device=client.device)
    guest.os("unlink", binary)
    guest.write(binary, f'#!/bin/sh\n[ "$2" = --check ] || kill -TERM $$\n'
                        f'exec {guest.client_binary} "$@"\n', mode=0o700)
    command(guest, "restart", client.device)
    client.wait_for_log("so the stop waits")
    guest.unmount(directory)
    assert client.wait() == 0
    guest.fsck(image)


def test_restart_moves_a_mounted_device_to_a_new_binary(guest, frontend):
    image, server = start_server(guest)
    binary = guest.path("rdma-nbd-client")
    guest.run(["install", guest.client_binary, binary])
    client = Client(guest, server, command="attach", frontend=frontend, binaries=guest.directory)
    device = client.start().device
    directory = guest.filesystem(device=device)
    load = guest.start_load(f"{directory}/file", size=8 * MiB)

    guest.run(["install", shutil.which("false"), binary])
    assert "the old client carries on" in refusal(guest, "restart", device)
    for _ in range(2):
        guest.run(["install", guest.client_binary, binary])
        load.wait_for_progress()
        assert guest.os("readlink", f"/proc/{client.pid}/exe").endswith("(deleted)")
        command(guest, "restart", device)
        assert guest.os("readlink", f"/proc/{client.pid}/exe") == binary
    load.wait_for_progress()
    load.stop()
    assert "stuck request" not in guest.kernel_messages() and " lost " not in server.log
    guest.unmount(directory)
    command(guest, "detach", device)
    assert client.wait() == 0
    guest.fsck(image)


def test_an_outage_is_a_pause(guest, frontend):
    _, server = start_server(guest)
    load = guest.start_load(guest.start_client(server, command="attach", frontend=frontend).device)
    load.wait_for_progress()
    server.kill()
    server.start()
    load.wait_for_progress()
    load.stop()


def test_a_read_only_export_gives_read_only_devices_with_names_of_their_own(guest, frontend):
    server = guest.start_server(guest.image(MiB + 5, data=pattern(MiB)), read_only=True)
    first, second = (guest.start_client(server, command="attach", frontend=frontend)
                     for _ in range(2))
    assert attribute(guest, second.device, "ro") == "1" and "last 5 bytes" in second.log
    assert guest.read(second.device) == pattern(MiB)
    assert f"already names {first.device}" in second.log
    assert "already names" in Client(guest, server, command="attach", name="disk").refused()
    assert guest.os("readlink", LINK) == f"../..{first.device[4:]}"


def test_growth_reaches_a_mounted_device(guest):
    image, server = start_server(guest)
    device = guest.start_client(server, command="attach").device
    directory = guest.filesystem(device=device)
    server.stop()
    guest.os("truncate", image, 2 * SIZE)
    server.start()
    guest.wait_for(lambda: attribute(guest, device, "size") == str(2 * SIZE // 512), "growth")
    guest.run(["resize2fs", device])
    guest.run(["fallocate", "-l", SIZE + MiB, f"{directory}/large"])
    guest.unmount(directory)
    guest.fsck(image)
    guest.load(device, size=MiB, offset=2 * SIZE - MiB)


def test_a_ublk_device_that_cannot_grow_names_the_kernel_that_it_needs(guest):
    image, server = start_server(guest)
    client = guest.start_client(server, **UBLK)
    server.stop()
    guest.os("truncate", image, 2 * SIZE)
    server.start()
    wait_for_explanation(client, "Linux 6.16")
    assert attribute(guest, client.device, "size") == str(SIZE // 512)
    guest.load(client.device, size=MiB)


def test_other_programs_devices_are_left_alone(guest):
    server = guest.start_server(guest.image(MiB), read_only=True)
    foreign = guest.attach(guest.start_client(server))
    assert "was not set up by" in refusal(guest, "detach", "--force", foreign)
    assert "another program" in Client(guest, server, command="attach", device=foreign).refused()
    assert guest.start_client(server, command="attach").device != foreign


def test_auto_takes_nbd_where_ublk_cannot_grow_but_a_named_device_keeps_its_driver(guest):
    client = guest.start_client(guest.start_server("memory:1M"), name="chosen", **UBLK)
    device = client.device
    client.kill()
    client.options["frontend"] = None
    assert client.start().device == device
    command(guest, "restart", device)
    client.stop()
    client.options["frontend"] = "auto"
    assert client.start().device.startswith("/dev/nbd") and "Linux 6.16" in client.log


def test_a_ublk_device_has_the_queue_depth_within_bounded_memory_and_keeps_it(guest):
    def shape():
        return [int(attribute(guest, client.device, name))
                for name in ("mq/0/nr_tags", "queue/max_hw_sectors_kb")]

    client = guest.start_client(start_server(guest)[1], name="chosen", queues=2, **UBLK)
    assert shape() == [128, 256]
    client.stop()
    client.options["queue_depth"] = 512
    client.start()
    assert shape() == [512, 128]
    client.kill()
    client.options["queue_depth"] = 16
    guest.load(client.start().device, size=2 * MiB)
    assert shape() == [512, 128]


@pytest.mark.soak
def test_linux_6_1_has_nbd_and_says_that_it_lacks_ublk(old_guest):
    _, server = start_server(old_guest)
    assert "no ublk driver" in Client(old_guest, server, command="attach",
                                      frontend="ublk").refused()
    client = old_guest.start_client(server, command="attach")
    assert client.device.startswith("/dev/nbd") and "using NBD" in client.log
    old_guest.load(client.device, size=2 * MiB)


@pytest.mark.soak
def test_the_ublk_driver_of_linux_6_1_is_called_too_old(old_guest):
    driver = Module("ublk_drv", "drivers/block/ublk_drv.c", "CONFIG_BLK_DEV_UBLK=m")
    module = old_guest.path("ublk_drv.ko")
    old_guest.write(module, built_module(old_guest.machine.kernel, driver).read_bytes())
    old_guest.run(["insmod", module])
    old_guest.hold("ublk_drv", ["rmmod", "ublk_drv"])
    message = Client(old_guest, start_server(old_guest)[1], **UBLK).refused()
    assert_explains(message, "too old", "Linux 6.4")


@pytest.mark.soak
def test_restart_after_restart_fails_no_request(guest, frontend):
    client = guest.start_client(start_server(guest)[1], command="attach", frontend=frontend)
    load = guest.start_load(client.device, size=8 * MiB)
    for _ in range(25):
        command(guest, "restart", client.device)
        load.wait_for_progress()
    load.stop()
