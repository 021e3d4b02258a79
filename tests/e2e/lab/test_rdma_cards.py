"""Both programs on cards that are stricter than Soft-RoCE, that fail, and that go away."""

import itertools

import pytest

from harness import KiB, MiB, pattern
from harness.node import binaries_directory
from harness.programs import Client, Server
from harness.strict_card import PROFILES, RULES, StrictCard

SANITIZED = binaries_directory("RDMA_NBD_BIN", "build/asan/bin")
STEPS_DOWN = {"small-budget", "no-inline", "lowered-depth"}
SEEDS = itertools.count()

LINK_CALLS = {
    "ibv_alloc_pd", "ibv_query_port", "ibv_reg_mr_iova2", "ibv_create_comp_channel",
    "ibv_create_cq", "rdma_create_qp", "rdma_set_option", "rdma_get_cm_event", "ibv_post_recv",
    "ibv_post_send", "ibv_poll_cq", "ibv_req_notify_cq", "ibv_get_cq_event", "rdma_disconnect",
    "ibv_modify_qp", "ibv_destroy_qp", "ibv_destroy_cq", "ibv_destroy_comp_channel",
    "ibv_dereg_mr", "ibv_dealloc_pd", "rdma_destroy_id", "rdma_create_id", "receive completion"}
CALLS = {"server": LINK_CALLS | {"rdma_bind_addr", "rdma_listen", "rdma_migrate_id",
                                 "rdma_accept"},
         "client": LINK_CALLS | {"rdma_resolve_addr", "rdma_resolve_route", "rdma_connect"}}


class Bench:
    """A server and a client on one device, each with a strict card."""

    def __init__(self, guest, *profiles, data_path="staged", binaries=None, queues=1, poll=None):
        self.cards = {side: StrictCard(guest, *profiles, *RULES)
                      for side in ("server", "client")}
        self.image = guest.pinnable_image(4 * MiB)
        self.server = guest.start_server(self.image, data_path=data_path, binaries=binaries,
                                         poll=poll, env=self.cards["server"].env)
        self.client = guest.start_client(self.server, queues=queues, binaries=binaries,
                                         poll=poll, env=self.cards["client"].env)
        self.disk = self.client.connect()
        self.guest = guest

    def verify(self, size=16 * KiB):
        data = pattern(size, next(SEEDS))
        self.disk.pwrite(data, 4096)
        assert self.disk.pread(size, 4096) == data
        assert self.guest.read(self.image, 4096, size) == data


@pytest.mark.parametrize("profile", PROFILES)
def test_verified_io_on_a_strict_card(guest, profile, data_path):
    bench = Bench(guest, profile, data_path=data_path, queues=2)
    guest.load(bench.client, size=2 * MiB)
    bench.verify(300 * KiB)
    card = bench.cards["client"]
    assert card.tallies()["rdma_connect"] == 3, "a connection broke"
    assert ("running on what it grants" in bench.client.log) == (profile in STEPS_DOWN)
    card.change_address()
    bench.verify()


def test_a_refused_queue_pair_names_the_card_and_where_to_look(guest):
    server = guest.start_server("memory:1M")
    message = Client(guest, server, env=StrictCard(guest, "refuses-rc").env).refused()
    for part in ("rxe0 (firmware ", "16 sends, 16 receives, 1 SGE", "built with libibverbs",
                 "'dmesg'", "syndrome"):
        assert part in message


def test_the_client_hears_why_the_servers_card_refused(guest):
    server = guest.start_server("memory:1M", env=StrictCard(guest, "refuses-rc", "iwarp").env)
    message = Client(guest, server, env=StrictCard(guest, "iwarp").env).refused()
    assert "on the server, rxe0 (firmware " in message
    assert "syndrome" in server.log


def test_a_failed_completion_is_explained_from_our_own_records(guest):
    bench = Bench(guest, data_path="one-sided")
    bench.cards["client"].fail("send completion")
    assert bench.disk.pread(4 * KiB, 8192) == bytes(4 * KiB)
    bench.client.wait_for_log("an RDMA READ of 4096 bytes at address 0x")
    assert "02000 on rxe0" in bench.client.log
    assert "memory management operation error, vendor code 0x78" in bench.client.log


def fail_calls_in_turn(guest, side, ordinals, poll=None):
    """Each fault meets a reconnection. The card and the sanitizers look for leaks at the end."""
    baseline = guest.rdma_resources()
    bench = Bench(guest, "no-sends-after-error", data_path="auto", binaries=SANITIZED, poll=poll)
    card = bench.cards[side]

    def reconnect():
        card.change_address()
        bench.verify()

    bench.verify()
    before = card.tallies()
    reconnect()
    counts = {call: count - before.get(call, 0) for call, count in card.tallies().items()}
    assert CALLS[side] <= {call for call, count in counts.items() if count}
    for call, count in counts.items():
        for ordinal in ordinals(count) if count else []:
            card.fail(call, ordinal)
            guest.wait_for(lambda: reconnect() or card.has_failed, f"{call} {ordinal} to fail")
    bench.verify()
    bench.client.stop()
    bench.server.stop()
    guest.wait_for(lambda: guest.rdma_resources() == baseline, "the device to be as before")


@pytest.mark.soak
@pytest.mark.parametrize("side", CALLS)
def test_each_call_of_a_reconnection_fails_in_turn(guest, side):
    fail_calls_in_turn(guest, side, lambda count: range(1, min(count, 2) + 1))


@pytest.mark.soak
@pytest.mark.parametrize("side", CALLS)
def test_every_occurrence_of_each_call_fails_in_turn(guest, side):
    """A spin would add a thousand polls that are all alike, each with a reconnection."""
    fail_calls_in_turn(guest, side, lambda count: range(1, count + 1), poll="off")


@pytest.mark.parametrize("call", ["rdma_create_event_channel", "rdma_create_id", "rdma_listen"])
def test_a_server_that_cannot_start_says_so_and_leaks_nothing(guest, call):
    card = StrictCard(guest)
    card.fail(call)
    server = Server(guest, "memory:1M", data_path="staged", env=card.env, binaries=SANITIZED)
    assert "Cannot allocate memory; " in server.refused()


@pytest.mark.parametrize("call", ["rdma_create_event_channel", "ibv_query_device"])
def test_a_client_that_cannot_start_says_so_and_leaks_nothing(guest, call):
    card = StrictCard(guest)
    card.fail(call)
    client = Client(guest, guest.start_server("memory:1M"), env=card.env, binaries=SANITIZED)
    assert "Cannot allocate memory; " in client.refused()


@pytest.mark.parametrize("call", ["ibv_get_device_list", "ibv_open_device", "ibv_reg_mr_iova2"])
def test_a_one_sided_export_that_cannot_be_pinned_is_refused(guest, call):
    card = StrictCard(guest)
    card.fail(call)
    server = Server(guest, "memory:1M", data_path="one-sided", env=card.env, binaries=SANITIZED)
    assert "Cannot allocate memory; " in server.refused()


@pytest.mark.parametrize("side", ["server", "client"])
def test_both_ends_recover_from_the_removal_of_a_device(guest, side, data_path):
    bench = Bench(guest, data_path=data_path, queues=2)
    card, program = bench.cards[side], getattr(bench, side)
    load = guest.start_load(bench.client, size=4 * MiB)
    card.remove_device()
    program.wait_for_log("was removed")
    retry = {"server": "rdma_bind_addr", "client": "rdma_resolve_addr"}[side]
    tries = card.tallies()[retry]
    program.wait_for(lambda: card.tallies()[retry] > tries, "a try while the device is away")
    program.wait_for(lambda: program.memory()["VmPin"] == 0, "the device's memory to be let go")
    card.restore_device()
    load.wait_for_progress()
    load.stop()
