"""The client of a device works however it was started, and can always be got rid of."""

import shlex

import pytest

from harness import Client, MiB, assert_explains
from harness.devices import command, is_attached, refusal
from harness.programs import flags
from harness.release import FIRST_RELEASE, release_binaries

PF_MEMALLOC_NOIO = 0x80000  # what PR_SET_IO_FLUSHER sets, in field 9 of /proc/PID/stat


def attach_line(guest, server, binaries=None, **options):
    """A line of shell that attaches in the background."""
    options = {"key": guest.key, "state_dir": guest.path("state"), "pidfile": guest.path("pid"),
               **options}
    return shlex.join([f"{binaries or guest.binaries}/rdma-nbd-client", "attach", server.address,
                       *flags(options)])


def test_the_client_is_shielded_and_its_command_is_not(guest):
    client = Client(guest, guest.start_server("memory:1M"), command="attach",
                    wrapper=["choom", "-n", "123", "--"],
                    run="read go <$FIFO; for p in $PPID $$; do cat /proc/$p/oom_score_adj; "
                        "cut -d' ' -f9 /proc/$p/stat; done", env={"FIFO": guest.path("fifo")})
    guest.os("mkfifo", guest.path("fifo"))
    client.start().status()  # which it answers once it has started the command
    guest.run(f"echo >{guest.path('fifo')}")
    assert client.wait() == 0
    score, state, its_score, its_state = map(int, client.process.stdout.split()[1:])
    assert (score, state & PF_MEMALLOC_NOIO) == (-1000, PF_MEMALLOC_NOIO)
    assert (its_score, its_state & PF_MEMALLOC_NOIO) == (123, 0)


@pytest.mark.soak
def test_a_client_that_may_not_be_shielded_warns(guest):
    client = Client(guest, guest.start_server("memory:1M"), command="attach",
                    wrapper=["setpriv", "--bounding-set=-sys_resource"]).start()
    assert "give it CAP_SYS_RESOURCE" in client.log


def test_no_descriptor_signal_mask_or_directory_matters(guest):
    server = guest.start_server("memory:1M")
    line = attach_line(guest, server, key="key", state_dir="state", pidfile="pid", control="ctl",
                       device="/dev/nbd9")
    guest.run(f"cd {guest.directory}; exec env --block-signal --ignore-signal {line} <&- >&- 2>&-")
    pid = int(guest.read_text(guest.path("pid")))
    assert guest.os("readlink", f"/proc/{pid}/cwd") == "/"
    command(guest, "restart", "/dev/nbd9")
    command(guest, "status", "--control", guest.path("ctl"))
    guest.os("kill", pid, 15)
    guest.wait_for(lambda: not guest.exists(guest.path("pid")), "the client to end")
    assert not is_attached(guest, "/dev/nbd9")


@pytest.mark.soak
def test_a_client_outlasts_the_job_that_started_it_unless_that_is_its_own_unit(systemd_guest):
    guest = systemd_guest
    image, socket = guest.image(8 * MiB), guest.path("socket")
    guest.mkfs(image)
    attach = attach_line(guest, guest.start_server(image))
    serve = f"{attach.replace(' attach ', ' serve ')} --socket {socket} --background"
    guest.run("modprobe nbd")
    for line in f"{attach} --device /dev/nbd0", f"{serve} && nbd-client -u {socket} /dev/nbd0":
        guest.run(["systemd-run", "--wait", "-p", "Type=oneshot", "sh", "-c",
                   f"{line} && mount /dev/nbd0 /mnt"])
        guest.run("dd if=/dev/zero of=/mnt/file count=1 conv=fsync && umount /mnt")
        command(guest, "stop", "/dev/nbd0")

    guest.run(["systemd-run", "--wait", "-p", "Type=oneshot", "sh", "-c",
               f"{attach} --foreground --device /dev/nbd0 & until [ -e {guest.path('pid')} ]; "
               "do sleep 1; done; mount /dev/nbd0 /mnt"], timeout=80)
    guest.run("dd if=/dev/zero of=/mnt/file count=1 conv=fsync && umount /mnt")
    guest.wait_for(lambda: not guest.exists(guest.path("pid")), "the client to end")

    guest.run(["systemd-run", "--unit", "own", "-p", "Type=forking", "sh", "-c", serve])
    pid = int(guest.read_text(guest.path("pid")))
    assert "own.service" in guest.read_text(f"/proc/{pid}/cgroup")
    guest.run("systemctl stop own")
    assert not guest.exists(socket)


def kill_as_the_last_process_of_a_container(guest, frontend, binaries=None):
    """Returns the device, which is mounted only there, and the client's process id."""
    image = guest.image(8 * MiB)
    guest.mkfs(image)
    line = attach_line(guest, guest.start_server(image, binaries=binaries), binaries,
                       frontend=frontend)
    device = guest.run(["unshare", "-m", "sh", "-ec", f"d=$({line}); mount $d /mnt; "
                        "echo dirty >/mnt/file; echo $d"]).stdout.strip()
    pid = int(guest.read_text(guest.path("pid")))
    guest.os("kill", pid, 9)
    guest.wait_for(lambda: "cleanup_mnt" in guest.run(f"cat /proc/{pid}/task/*/stack",
                                                      check=False).stdout, "the unmount")
    return device, pid


@pytest.mark.parametrize("frontend", ["ublk", pytest.param("nbd", marks=pytest.mark.soak)])
def test_force_frees_a_client_that_was_killed_with_its_container(guest, frontend):
    device, pid = kill_as_the_last_process_of_a_container(guest, frontend)
    command(guest, "detach", "--force", device)
    guest.wait_for(lambda: not is_attached(guest, device), "the device to go")
    guest.wait_for(lambda: "disk sleep" not in guest.run(f"cat /proc/{pid}/task/*/status",
                                                         check=False).stdout, "the client's end")


@pytest.mark.soak
def test_force_returns_even_if_the_kernel_never_lets_go(guest):
    """A client of 0.1.0 that is killed in this way leaves the kernel stuck for good."""
    device, _ = kill_as_the_last_process_of_a_container(guest, "ublk",
                                                        release_binaries(FIRST_RELEASE))
    assert_explains(refusal(guest, "detach", "--force", device), device, "reboot")
    guest.power_off()
