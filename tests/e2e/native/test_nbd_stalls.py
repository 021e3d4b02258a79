"""NBD peers that stop reading, stop sending or hang up, and what the others see of it."""

import select
import socket
import struct

from harness import KiB, MiB, pattern
from harness import raw_nbd as raw
from harness.raw_nbd import RawNbd

SIZE = 16 * MiB
CONTENTS = pattern(SIZE)


def serve_on_one_queue(native):
    image = native.image(SIZE, directory=native.tmpfs, data=CONTENTS)
    return native.start_client(native.start_server(image, data_path="staged"), queues=1)


def stall_reader(client, length, count, structured=False):
    peer = RawNbd(client).go(structured)
    peer.send(b"".join(peer.header(raw.READ, index, length) for index in range(count)))
    assert select.select([peer.socket], [], [], 60)[0]
    return peer


def test_stalled_readers_starve_nobody_and_lose_nothing(native):
    client = serve_on_one_queue(native)
    shapes = [(2 * MiB, 6, False), (2 * MiB, 6, True), (9 * MiB, 2, False), (9 * MiB, 2, True),
              (100 * KiB, 100, False), (2 * MiB, 4, False)]
    stalled = [stall_reader(client, *shape) for shape in shapes]
    assert client.connect().pread(2 * MiB, 5) == CONTENTS[5:2 * MiB + 5]
    for peer, (length, _, _) in zip(stalled, shapes):
        for index, reply in enumerate(peer.replies()):
            assert reply.data == CONTENTS[index:index + length]


def test_a_crowd_of_stalled_readers_starves_nobody_and_loses_nothing(native):
    client = serve_on_one_queue(native)
    stalled = [stall_reader(client, 4 * MiB, 3, structured=number % 2) for number in range(12)]
    assert client.connect().pread(4 * MiB, 5) == CONTENTS[5:4 * MiB + 5]
    for peer in stalled:
        for index, reply in enumerate(peer.replies()):
            assert reply.data == CONTENTS[index:index + 4 * MiB]


def test_half_sent_writes_starve_nobody_and_lose_nothing(native):
    client = serve_on_one_queue(native)
    length, writes = 2 * MiB - 9, []
    for index, sent in enumerate([0, 1, 5000, 300 * KiB + 1, 64 * KiB, 900 * KiB, 77]):
        peer, data = RawNbd(client).go(), pattern(length, index + 1)
        peer.send(peer.header(raw.WRITE, index * 2 * MiB + 3, length) + data[:sent])
        writes.append((peer, data, sent))
    disk = client.connect()
    assert disk.pread(2 * MiB, 14 * MiB) == CONTENTS[14 * MiB:]
    for index, (peer, data, sent) in enumerate(writes):
        peer.send(data[sent:])
        assert peer.reply().error == 0
        assert disk.pread(length, index * 2 * MiB + 3) == data


def test_a_client_may_send_everything_before_it_reads(native):
    peer = RawNbd(serve_on_one_queue(native)).go()
    for index in range(1000):
        peer.send(peer.header(raw.READ, index * KiB, 32 * KiB))
    peer.send(peer.header(raw.WRITE, 4 * MiB, 12 * MiB) + bytes(12 * MiB))
    *reads, write = peer.replies()
    assert write.error == 0
    for index, reply in enumerate(reads):
        assert reply.data == CONTENTS[index * KiB:(index + 32) * KiB]


def test_more_requests_than_fit_wait_their_turn(native):
    peer = RawNbd(serve_on_one_queue(native)).go()
    peer.send(b"".join(peer.header(raw.READ, index, 3) for index in range(5000)))
    peer.socket.shutdown(socket.SHUT_WR)
    assert [reply.data for reply in peer.replies()] == [CONTENTS[i:i + 3] for i in range(5000)]
    assert peer.is_closed()


def test_a_write_sent_again_after_a_hang_up_wins(native):
    image = native.image(MiB, directory=native.tmpfs)
    client = native.start_client(native.start_server(image, data_path="staged"), queues=2)
    for attempt in range(20):
        first, second = RawNbd(client).go(), RawNbd(client).go()
        first.send(b"".join(first.header(raw.WRITE, 0, 8) + b"outdated" for _ in range(2000)))
        first.socket.shutdown(socket.SHUT_RDWR)
        newer = struct.pack(">Q", attempt)
        assert second.call(raw.WRITE, 0, 8, payload=newer).error == 0
        assert second.call(raw.FLUSH).error == 0
        assert second.call(raw.READ, 0, 8).data == newer
        second.socket.close()


def test_hanging_up_on_stuck_requests_leaks_nothing(native):
    client = serve_on_one_queue(native)
    disk = client.connect()
    disk.flush()
    descriptors = client.descriptor_count()
    client.server.pause()
    for _ in range(8):
        peer = RawNbd(client).go()
        peer.send(peer.header(raw.READ, 0, 9 * MiB) + peer.header(raw.TRIM, 15 * MiB, KiB) +
                  peer.header(raw.WRITE, 12 * MiB, MiB) + bytes(KiB))
        peer.socket.close()
    client.server.resume()
    client.wait_for(lambda: client.descriptor_count() == descriptors, "the sockets to be closed")
    assert disk.pread(9 * MiB, 0) == CONTENTS[:9 * MiB]


def test_a_stop_waits_for_no_stalled_peer(native):
    client = serve_on_one_queue(native)
    stall_reader(client, 9 * MiB, 4)
    writer = RawNbd(client).go()
    writer.send(writer.header(raw.WRITE, 0, MiB) + bytes(KiB))
    greeted = RawNbd(client)
    client.stop()
    assert writer.is_closed() and greeted.is_closed() and not native.exists(client.socket)
