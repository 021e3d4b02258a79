"""What only a real card gains by is asked for, and all works without it."""

import pytest

from harness import KiB, MiB
from harness.hosts import verify
from harness.library import Engine
from harness.placement import cpus_of_threads, with_cards
from harness.strict_card import RULES, StrictCard


def start_both(guest, *profiles, queues=2, data_path="staged", **options):
    cards = [StrictCard(guest, *profiles, *RULES) for _ in range(2)]
    server = guest.start_server(guest.pinnable_image(4 * MiB), data_path=data_path,
                                env=cards[0].env, **options)
    client = guest.start_client(server, queues=queues, env=cards[1].env, **options)
    verify(client)
    return server, client, cards


def test_connectx_gets_relaxed_buffers_and_a_thread_domain_for_each_queue(guest):
    _, client, cards = start_both(guest, "mellanox", "thread-domains", data_path="auto")
    assert ", one-sided, " in client.log
    on_server, on_client = (card.tallies() for card in cards)
    # The messages of three links, and a buffer for each queue.
    assert on_server["relaxed region"] == on_client["relaxed region"] == 5
    assert on_server["ordered region"] == 1 and "ordered region" not in on_client
    assert on_server["QP in a thread domain"] == on_client["QP in a thread domain"] == 2
    assert "later vector" in on_server and "later vector" in on_client

    for call in "ibv_alloc_td", "ibv_alloc_parent_domain":
        before = cards[1].tallies()
        cards[1].fail(call)
        cards[1].change_address()
        verify(client)
        after = cards[1].tallies()
        assert after["rdma_connect"] - before["rdma_connect"] == 3, "a connection broke"
        assert after["QP in a thread domain"] - before["QP in a thread domain"] == 1


@pytest.mark.soak
@pytest.mark.parametrize("profile", ["mellanox", "thread-domains"])
def test_other_cards_work_with_no_thread_domain(guest, profile):
    """ConnectX-3 has none, and on hns or ionic it would drop locks that we need."""
    _, _, cards = start_both(guest, profile)
    assert all("ibv_alloc_td" not in card.tallies() for card in cards)


@pytest.mark.soak
def test_thread_domains_are_limited_and_come_back(guest):
    card = StrictCard(guest, "mellanox", "thread-domains")
    server = guest.start_server("memory:4M", data_path="staged", writers=8, env=card.env)
    clients = [guest.start_client(server, queues=16) for _ in range(5)]
    verify(clients[-1])
    assert card.tallies()["QP in a thread domain"] == 64
    clients[0].stop()
    server.wait_for(lambda: card.tallies().get("ibv_dealloc_td") == 16, "16 to be freed")
    guest.start_client(server, queues=2)
    assert card.tallies()["QP in a thread domain"] == 66


def test_threads_and_vectors_keep_to_the_cards_node(guest):
    server, client, cards = start_both(guest, "mellanox", wrapper=with_cards(guest, rxe0="1"))
    for program, card in zip((server, client), cards):
        threads = cpus_of_threads(program)
        assert threads["worker"] == threads["rdma-nbd-helper"] == {"1"}
        assert "near the RDMA card, 1 of 2" in program.log
        assert card.tallies()["first vector"] == 3 and "later vector" not in card.tallies()


@pytest.mark.parametrize("cpus, used, unused", [("0", "later", "first"), ("1", "first", "later")])
def test_vectors_follow_the_chosen_cpus(guest, cpus, used, unused):
    """CPU 1 is near the card, so it has the first vector."""
    _, _, cards = start_both(guest, "mellanox", cpus=cpus, wrapper=with_cards(guest, rxe0="1"))
    for card in cards:
        assert card.tallies()[f"{used} vector"] == 3 and f"{unused} vector" not in card.tallies()


@pytest.mark.soak
def test_64_queues_carry_verified_data(guest):
    server = guest.start_server("memory:16M", data_path="staged", max_buffers="400M")
    guest.load(Engine(guest, server), size=256 * KiB, offset_increment=256 * KiB, numjobs=64,
               iodepth=2)
