"""SIGTERM and SIGINT end a program with status 0, and lose nothing that it acknowledged."""

import signal
from contextlib import suppress

import nbd
import pytest

from harness import KiB, MiB, pattern, start_write

BLOCK = 64 * KiB


def test_a_client_stopped_in_mid_stream_has_written_all_that_it_acknowledged(node, data_path):
    image = node.pinnable_image(8 * MiB)
    client = node.serve(image, data_path=data_path)
    disk = client.connect()
    cookies = [start_write(disk, pattern(BLOCK, number), number * BLOCK) for number in range(128)]
    while disk.aio_in_flight() == len(cookies):
        disk.poll(-1)

    client.signal(signal.SIGTERM)
    with suppress(nbd.Error):
        while disk.aio_in_flight():
            disk.poll(-1)
    assert client.wait() == 0
    client.server.stop()

    acknowledged = []
    for number, cookie in enumerate(cookies):
        with suppress(nbd.Error):
            acknowledged += [number] if disk.aio_command_completed(cookie) else []
    assert acknowledged
    contents = node.read(image)
    for number in acknowledged:
        assert contents[number * BLOCK:][:BLOCK] == pattern(BLOCK, number)


def test_sigint_stops_a_server_that_still_has_a_client(node, data_path):
    image = node.pinnable_image(MiB)
    client = node.serve(image, data_path=data_path)
    disk = client.connect()
    disk.pwrite(pattern(BLOCK), 0)
    disk.flush()
    for program in client.server, client:
        program.signal(signal.SIGINT)
        assert program.wait() == 0
        assert not node.exists(program.options["control"])
    assert node.read(image, 0, BLOCK) == pattern(BLOCK)


@pytest.mark.parametrize("second, status", [(signal.SIGHUP, 0), (signal.SIGTERM, 1)])
def test_only_a_deliberate_second_signal_gives_up_the_last_flush(native, second, status):
    client = native.serve(native.image(MiB))
    client.connect().pwrite(pattern(BLOCK), 0)
    client.server.pause()
    client.signal(signal.SIGTERM)
    client.wait_for_log("stopping on SIGTERM")
    client.signal(second)
    client.control("status", check=False)  # by its end, the signal has been read
    client.server.resume()
    assert client.wait() == status
