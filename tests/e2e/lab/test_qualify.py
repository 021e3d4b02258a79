"""tools/qualify: what it passes, what it must not pass, and that it leaves nothing behind."""

import re
import signal
from contextlib import ExitStack

import pytest

from benchkit.hosts import Host
from harness import CHECKOUT, MiB, pattern
from harness.fake_ssh import fake_ssh
from harness.outage import build_without_true_addresses
from harness.strict_card import StrictCard
from qualifykit import facts

TOOL = CHECKOUT / "tools/qualify"
IO_STEPS = [f"{front_end}, {path}" for front_end in ("nbd-client", "attach nbd", "attach ublk")
            for path in ("staged", "one-sided", "encrypted")]
LINK_STEPS = ["doctor, with a server", *IO_STEPS, "server kill, staged", "server kill, one-sided"]
TRACES = r"""
find /tmp /dev/shm -maxdepth 1 -name 'rdma-nbd-qualify*' -o -name rdma-nbd-0
find /run/rdma-nbd /var/lib/rdma-nbd /etc/rdma-nbd /dev/disk/by-id -mindepth 1 || true
find /sys/block/nbd*/pid /sys/block/ublk* -maxdepth 0 || true
grep -sE '^(rdma-nbd|fio|nbd-client|sleep)' /proc/[0-9]*/comm || true
"""


def traces(guest):
    """The files, devices and processes that a run might leave."""
    return guest.run(TRACES).stdout


def verdicts(report):
    """By step: "passed", "FAILED" or "not run"."""
    return {name: verdict for verdict, name in
            re.findall(r"^  (passed|FAILED|not run) +(\S+(?: \S+)*)", report, re.M)}


def start(guest, *options, binaries=None, env=None):
    return guest.spawn([TOOL, f"--binaries={binaries or guest.binaries}", *options], env=env)


def qualify(guest, *options, status=0, **settings):
    """A short run, which must end with that status and leave nothing. Returns its report."""
    before = traces(guest)
    process = start(guest, "--short", *options, **settings)
    assert process.wait(500) == status, repr(process)
    assert traces(guest) == before
    assert process.stdout.splitlines()[-1].startswith("FAILED" if status else "PASSED")
    return process.stdout


def failed_steps(guest, *options, binaries=None, env=None):
    """For a run that must fail, as on a StrictCard's `env`. Returns the steps, and the report."""
    report = qualify(guest, *options, status=1, binaries=binaries, env=env)
    return [name for name, verdict in verdicts(report).items() if verdict == "FAILED"], report


def wrapped(guest, **scripts):
    """A directory of our programs, in which "server" or "client" first runs a line of bash."""
    for role in "server", "client":
        guest.write(guest.path(f"rdma-nbd-{role}"), mode=0o755, data=(
            f'#!/bin/bash\n{scripts.get(role, "")}\nexec {guest.binaries}/rdma-nbd-{role} "$@"\n'))
    return guest.directory


def succeeds(guest, command):
    return guest.run(command, check=False).status == 0


def start_and_pause_its_server(guest, front_end):
    """Returns the run and its server's pid, once a request hangs."""
    pidfile, control = guest.path("server.pid"), guest.path("client.control")
    binaries = wrapped(
        guest, server=f'[ "$1" != export ] || echo $$ >{pidfile}',
        client=f'[ "$1" != attach ] || printf "%s\\n" "$@" | grep -e ^--control >{control}')
    # A full run, since the I/O of a short one may be over too soon.
    process = start(guest, f"--only={front_end}, staged", binaries=binaries)
    guest.wait_for(lambda: succeeds(guest, "grep -qsx fio /proc/[0-9]*/comm"), "fio")
    server = int(guest.read(pidfile))
    guest.os("kill", server, int(signal.SIGSTOP))
    guest.wait_for(lambda: succeeds(guest, "grep -q '[1-9]' /sys/block/[nu]b*/inflight"),
                   "a request to hang")
    return process, server


@pytest.mark.soak
def test_it_passes_beside_a_disk_in_use_and_leaves_that_alone(guest):
    image = guest.pinnable_image(data=pattern(MiB))
    client = guest.serve(image)
    device = guest.attach(client)
    report = qualify(guest)
    assert verdicts(report) == dict.fromkeys(["doctor, this host", *LINK_STEPS], "passed")
    for fact in ("card +rxe0", "firmware", "driver +rdma_rxe", r"kernel +6\.12",
                 "rdma-core .*libibverbs", r"rdma-nbd +\d", *(rf"{s} +\d+ IOPS" for s in IO_STEPS)):
        assert re.search(f"^  {fact}", report, re.M), fact
    assert not re.search("[0-9a-f]{32}", report), "a key or a token"
    assert guest.read(device) == guest.read(image) == pattern(MiB)


@pytest.mark.soak
def test_it_fails_on_mlx4_once_true_addresses_are_taken_out(guest, tmp_path):
    step = "nbd-client, staged"
    env = StrictCard(guest, "mlx4").env
    assert verdicts(qualify(guest, f"--only={step}", env=env))[step] == "passed"
    failed, report = failed_steps(guest, f"--only={step}", env=env,
                                  binaries=build_without_true_addresses(tmp_path))
    assert failed == ["doctor, this host", step] and "left wrong data" in report


@pytest.mark.soak
def test_it_passes_on_soft_iwarp(siw_guest):
    assert set(verdicts(qualify(siw_guest)).values()) == {"passed"}


@pytest.mark.soak
def test_it_passes_between_two_hosts(native, pair):
    before = [traces(pair.server), traces(pair.client)]
    ssh = fake_ssh(native, first=pair.server, second=pair.client)
    report = native.run([TOOL, "--short", "--ssh", ssh, "--server=first", "--client=second",
                         "--address", pair.server.address, "--binaries", pair.server.binaries],
                        timeout=900).stdout
    assert verdicts(report) == dict.fromkeys(["doctor, server", "doctor, client", *LINK_STEPS],
                                             "passed")
    assert re.findall(r"^(\w+)\n  card +(\w+)", report, re.M) == [("Server", "rxe0"),
                                                                  ("Client", "rxe0")]
    assert [traces(pair.server), traces(pair.client)] == before


def test_data_that_reads_back_well_but_is_not_in_the_image_fails(guest):
    elsewhere = '[ "$1" != export ] || { cp "$2" "$2.other"; set -- export "$2.other" "${@:3}"; }'
    card = StrictCard(guest)
    failed, report = failed_steps(guest, "--only=nbd-client, staged", env=card.env,
                                  binaries=wrapped(guest, server=elsewhere))
    assert failed == ["nbd-client, staged"] and "image differs" in report
    assert card.tallies() and "LD_PRELOAD=" in report


@pytest.mark.soak
def test_data_that_comes_back_wrong_fails(guest):
    spoiler = ('[ "$1" != export ] || while dd if=/dev/zero of="$2" bs=4M count=1 status=none '
               'conv=notrunc,nocreat; do :; done &')
    failed, report = failed_steps(guest, "--only=attach nbd, staged",
                                  binaries=wrapped(guest, server=spoiler))
    assert failed == ["attach nbd, staged"] and "data came back wrong" in report


@pytest.mark.soak
def test_a_connection_that_breaks_under_load_fails(guest):
    process, server = start_and_pause_its_server(guest, "attach nbd")
    client = guest.read_text(guest.path("client.control")).strip()
    guest.wait_for(lambda: "reconnecting" in guest.run(
        [guest.client_binary, "status", "--json", client], check=False).stdout, "an outage")
    guest.os("kill", server, int(signal.SIGCONT))
    assert process.wait(500) == 1 and "the connection broke" in process.stdout


@pytest.mark.soak
def test_another_data_path_than_the_one_listed_fails(guest):
    binaries = wrapped(guest, server='set -- "${@/=one-sided/=staged}"')
    failed, report = failed_steps(guest, "--only=ublk, one-sided", binaries=binaries)
    assert failed == ["attach ublk, one-sided"] and "did not take the one-sided path" in report


@pytest.mark.soak
def test_a_front_end_that_the_kernel_lacks_is_not_run_and_proves_nothing(old_guest):
    failed, report = failed_steps(old_guest, "--only=ublk, staged")
    assert verdicts(report)["attach ublk, staged"] == "not run" and "Linux 6.4" in report
    assert failed == ["the run"] and "no data was moved" in report


@pytest.mark.soak
@pytest.mark.parametrize("step", [pytest.param("nbd-client", marks=pytest.mark.soak),
                                  pytest.param("attach nbd", marks=pytest.mark.soak),
                                  "attach ublk"])
def test_ctrl_c_while_io_hangs_leaves_nothing(guest, step):
    before = traces(guest)
    process, _ = start_and_pause_its_server(guest, step)
    process.signal(signal.SIGINT, group=True)
    assert process.wait() == 130
    assert verdicts(process.stdout) == {"doctor, this host": "passed",
                                        f"{step}, staged": "not run", "the run": "FAILED"}
    assert traces(guest) == before


@pytest.mark.soak
def test_a_step_that_hangs_fails_by_the_limit(guest):
    binaries = wrapped(guest, client='[ "$1 $2" != "doctor --json" ] || exec sleep 600')
    failed, report = failed_steps(guest, "--only=doctor", "--limit=30", binaries=binaries)
    assert failed == ["doctor, this host"] and "waited 30 s for rdma-nbd-client doctor" in report


def test_a_pci_card_is_described_from_sysfs(native, monkeypatch):
    files = {"fw_ver": "2.42.5000", "hca_type": "MT4099", "board_id": "MT_1090120019",
             "device/vendor": "0x15b3", "device/device": "0x1003", "ports/1/state": "4: ACTIVE",
             "ports/1/link_layer": "InfiniBand", "ports/1/rate": "56 Gb/sec (4X FDR)"}
    native.run(f"cd {native.directory}; mkdir -p class pci/ports/1 pci/device/driver mlx4_core; "
               "ln -s ../pci class/mlx4_0; ln -s ../../../mlx4_core pci/device/driver/module; "
               "mv pci/device pci/0000:ff:1f.7; ln -s 0000:ff:1f.7 pci/device")
    for name, text in files.items():
        native.write(native.path(f"pci/{name}"), f"{text}\n")
    monkeypatch.setattr(facts, "DEVICES", native.path("class"))
    with ExitStack() as cleanup:
        rows = dict(facts.describe_cards(Host(native.machine, cleanup), set()))
    assert rows["card"].endswith("PCI 15b3:1003, MT4099, MT_1090120019")
    assert (rows["firmware"], rows["driver"].split()[0], rows["port 1"]) == (
        "2.42.5000", "mlx4_core", "ACTIVE, InfiniBand, 56 Gb/sec (4X FDR)")
