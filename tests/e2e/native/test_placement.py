"""--cpus, its default, and huge pages."""

import os
import re

import pytest

from harness import MiB, Server, assert_explains
from harness.hosts import verify
from harness.placement import cpus_of_threads, with_cards

USABLE = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
FIRST, LAST = USABLE[0], USABLE[-1]
with open("/proc/self/status") as status:
    ALL = re.search(r"Cpus_allowed_list:\t(.*)", status.read())[1]


def test_cpus_places_all_but_the_main_thread_and_its_command(native):
    report = native.path("report")
    server = native.start_server(native.image(MiB), cpus=LAST)
    client = native.start_client(
        server, cpus=FIRST, run=f"grep Cpus_allowed_list /proc/self/status >{report}.new; "
                                f"mv {report}.new {report}; exec sleep 600")
    verify(client)
    for program, cpus in (server, LAST), (client, FIRST):
        threads = cpus_of_threads(program)
        assert threads["worker"] == threads["rdma-nbd-helper"] == {cpus}
        assert threads[f"rdma-nbd-{'server' if program is server else 'client'}"] == {ALL}
        names = native.run(f"cat /proc/{program.pid}/task/*/comm").stdout.split()
        assert names.count("worker") == 1
    native.wait_for(lambda: native.exists(report), "the command's report")
    assert native.read_text(report).split()[1] == ALL
    client.signal(15)
    client.wait()


@pytest.mark.parametrize("cards, options, expected", [
    ({"a": LAST}, {}, LAST),
    ({"a": LAST, "b": ALL}, {}, ALL),
    ({"a": "1023"}, {}, ALL),
    ({"a": LAST}, {"cpus": "all"}, ALL),
    ({"a": LAST}, {"cpus": FIRST}, FIRST),
    ({"a": LAST}, {"listen": "tcp://127.0.0.1:0"}, ALL)])
def test_the_default_is_the_cpus_near_the_cards(native, cards, options, expected):
    """The server waits for a locked image, so it has its workers and needs no device yet."""
    image = native.image(MiB)
    native.start_server(image)
    options = {"listen": "rdma://127.0.0.1:0", "wait": "forever", **options}
    server = Server(native, image, wrapper=with_cards(native, **cards), **options)
    server.spawn()
    server.wait_for_log("waiting: ")
    assert cpus_of_threads(server)["worker"] == {expected}


@pytest.mark.parametrize("cpus, words", [
    *((text, "not a list of CPUs") for text in ("1-0", "0,", "-1", "0-", "0-99999")),
    ("0 1", "has a space"),
    (f"{FIRST},1023", "may not use")])
def test_a_wrong_list_is_refused(native, cpus, words):
    assert_explains(Server(native, "memory:1M", cpus=cpus).refused(status=2), "--cpus", words)


def bytes_that_ask_for_huge_pages(program):
    smaps = program.node.run(["cat", f"/proc/{program.pid}/smaps"]).stdout
    found = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.M | re.S)
    return [int(end, 16) - int(start, 16) for start, end, flags in found
            if "hg" in flags.split() and int(start, 16) % (2 * MiB) == 0]


def test_buffers_ask_for_huge_pages_and_are_no_larger(native):
    server = native.start_server(native.image(MiB), max_buffers="256M")
    client = native.start_client(server, queues=2)
    verify(client)
    assert bytes_that_ask_for_huge_pages(server) == [4 * MiB] * 2
    assert bytes_that_ask_for_huge_pages(client) == [8 * MiB + 4096] * 2


@pytest.mark.parametrize("max_buffers, queues, staging_mib", [
    ("64G", 1, 16), ("64G", 4, 16), ("64G", 16, 4), ("64G", 32, 2), ("1G", 1, 8), ("1G", 8, 2)])
def test_staging_areas_grow_with_spare_memory_and_stay_bounded(native, max_buffers, queues,
                                                               staging_mib):
    server = native.start_server(native.image(MiB), max_buffers=max_buffers)
    client = native.start_client(server, queues=queues)
    verify(client)
    assert bytes_that_ask_for_huge_pages(server) == [staging_mib * MiB] * queues
    assert "smaller buffers" not in client.log
