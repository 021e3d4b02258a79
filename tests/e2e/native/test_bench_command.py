"""`rdma-nbd-client bench`: what it does to the export and what it reports, never how fast."""

import json

import pytest

from harness import KiB, MiB, assert_explains, pattern
from harness.programs import Client

BLOCK = 4 * KiB


def bench(node, server, duration="200ms", **options):
    return Client(node, server, command="bench", duration=duration, **options)


def result_of(client):
    assert client.spawn().wait() == 0, client.log
    return json.loads(client.process.stdout)


@pytest.mark.parametrize("load", ["randread", "read"])
def test_reads_need_no_lease_and_change_nothing(native, data_path, load):
    image = native.pinnable_image(MiB, data=pattern(MiB))
    server = native.start_server(image, data_path=data_path)
    native.start_client(server)
    result = result_of(bench(native, server, pattern=load, overwrite=True, json=True,
                             block_size="8K", depth=5, queues=2))
    assert native.read(image) == pattern(MiB)
    assert [result[name] for name in ("pattern", "block_bytes", "depth", "queues")] == [
        load, 8 * KiB, 5, 2]
    assert result["requests"] >= 5
    assert result["iops"] == pytest.approx(result["requests"] / result["duration_ns"] * 1e9)
    assert result["bytes_per_second"] == pytest.approx(result["iops"] * 8 * KiB, abs=1)
    latency = result["latency_ns"]
    assert 0 < latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["p99.9"]


def test_the_requests_reported_are_those_written(native):
    image = native.image(1024 * MiB)
    result = result_of(bench(native, native.start_server(image), pattern="write", overwrite=True,
                             json=True, block_size=512, depth=1))
    end = result["requests"] * 512
    assert native.read(image, end - 512, 512) != bytes(512)
    assert native.read(image, end, 512) == bytes(512)


def test_random_writes_reach_every_whole_block_and_no_further(native):
    image = native.image(8 * BLOCK + 512)
    client = bench(native, native.start_server(image), "forever", pattern="randwrite",
                   overwrite=True).start()
    client.wait_for(lambda: all(any(native.read(image, block * BLOCK, BLOCK))
                                for block in range(8)), "every block to be written")
    client.stop()
    assert native.read(image, 8 * BLOCK) == bytes(512)


def test_it_shows_progress_and_reports_when_interrupted(native):
    client = bench(native, native.start_server(native.image(MiB)), "forever", depth=1).start()
    client.wait_for_log(" IOPS, ")
    assert client.process.stdout == ""
    client.stop()
    for word in ("randread", "1 queue:", "IOPS", "MiB/s", "p99"):
        assert word in client.process.stdout


def test_a_failed_request_gives_an_error_and_no_figures(native):
    server = native.start_server(native.image(MiB))
    client = bench(native, server, "forever", reconnect_timeout="100ms").start()
    server.kill()
    assert client.wait() == 1
    assert "a read at offset" in client.log
    assert client.process.stdout == ""


@pytest.mark.parametrize("options, status, words", [
    ({"pattern": "write"}, 2, "add --overwrite"),
    ({"pattern": "randwrite", "overwrite": True, "read_only": True}, 2, "cannot write"),
    ({"block_size": "0"}, 2, "--block-size"),
    ({"block_size": "4G"}, 2, "--block-size"),
    ({"duration": "0"}, 2, "--duration"),
    ({"block_size": "2M", "depth": 1}, 1, "holds only"),
    ({"block_size": "1M", "depth": 64, "queues": 1}, 1, "lower --depth"),
])
def test_a_load_that_cannot_be_run_is_refused(native, options, status, words):
    image = native.image(MiB)
    assert words in bench(native, native.start_server(image), **options).refused(status)
    assert native.read(image) == bytes(MiB)


def test_writes_to_a_read_only_export_are_refused(native):
    server = native.start_server(native.image(MiB), read_only=True)
    assert_explains(bench(native, server, pattern="write", overwrite=True).refused(), "read-only")
