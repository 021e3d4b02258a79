"""NBD commands, good and bad, with both kinds of reply."""

import struct
from errno import EINVAL, ENOSPC, EPERM

import nbd
import pytest

from harness import KiB, MiB, pattern
from harness import raw_nbd as raw
from harness.model import Mix
from harness.raw_nbd import RawNbd


def test_a_bad_request_gets_an_error_and_changes_nothing(native):
    size = 65 * MiB
    image = native.image(size, data=pattern(MiB))
    client = native.serve(image)
    for structured in False, True:
        peer = RawNbd(client).go(structured)
        for command, offset, length, flags, error in [
                (raw.READ, size - 1, 2, 0, EINVAL),
                (raw.READ, 2**64 - 1, 2, 0, EINVAL),
                (raw.READ, 0, 0, 0, EINVAL),
                (raw.READ, 0, 64 * MiB + 1, 0, EINVAL),
                (raw.READ, 0, 1, raw.NO_HOLE, EINVAL),
                (raw.READ, 0, 1, raw.DF, 0 if structured else EINVAL),
                (raw.WRITE, size - 1, 2, 0, ENOSPC),
                (raw.WRITE, size - KiB, MiB, 0, ENOSPC),
                (raw.WRITE, 2**64 - 1, 2, 0, ENOSPC),
                (raw.WRITE, 0, 0, 0, EINVAL),
                (raw.WRITE, 0, 512, 1 << 15, EINVAL),
                (raw.WRITE_ZEROES, 1, size, 0, ENOSPC),
                (raw.WRITE_ZEROES, 0, 512, raw.REQ_ONE, EINVAL),
                (raw.TRIM, 1, size, 0, EINVAL),
                (raw.CACHE, size, 1, 0, EINVAL),
                (raw.CACHE, 0, size, raw.FUA, 0),
                (raw.FLUSH, 0, 1, 0, EINVAL),
                (raw.BLOCK_STATUS, size, 1, 0, EINVAL),
                (raw.BLOCK_STATUS, 0, size, 0, 0 if structured else EINVAL),
                (8, 0, 512, 0, EINVAL),
                (0xFFFF, 0, 0, 0, EINVAL)]:
            assert peer.call(command, offset, length, flags).error == error, (command, offset)
            assert peer.call(raw.READ, 0, 512).data == pattern(512)
    assert peer.call(raw.WRITE, 0, 64 * MiB + 1).error == EINVAL
    assert native.read(image, 0, MiB) == pattern(MiB)
    assert native.read(image, size - KiB, MiB) == bytes(KiB)


@pytest.mark.parametrize("side", ["server", "client"])
def test_a_read_only_export_refuses_every_change(native, side):
    image = native.image(MiB, data=pattern(MiB))
    server = native.start_server(image, read_only=side == "server")
    client = native.start_client(server, read_only=side == "client")
    assert client.connect().is_read_only()
    peer = RawNbd(client).go()
    for command in raw.WRITE, raw.TRIM, raw.WRITE_ZEROES:
        assert peer.call(command, 0, 64 * KiB).error == EPERM
    assert peer.call(raw.FLUSH).error == 0
    assert peer.call(raw.READ, 0, MiB).data == native.read(image, 0, MiB) == pattern(MiB)


def test_broken_framing_and_disconnects_end_one_connection(native):
    client = native.serve(native.image(MiB))
    bystander = client.connect()
    for seed, ending in enumerate([bytes(28), struct.pack(">IHH20x", 0x25609513, 0, raw.DISC)]):
        peer = RawNbd(client).go()
        peer.send(peer.header(raw.WRITE, 0, 512) + pattern(512, seed) + ending)
        assert peer.reply().error == 0 and peer.is_closed()
        assert bystander.pread(512, 0) == pattern(512, seed)


def test_requests_may_arrive_in_any_fragments(native):
    client = native.serve(native.image(MiB))
    peer, bystander = RawNbd(client).go(), client.connect()
    stream = peer.header(raw.WRITE, 7, 9) + pattern(9) + peer.header(raw.FLUSH)
    for byte in stream:
        peer.send(bytes([byte]))
        bystander.pread(1, 0)
    assert [reply.error for reply in peer.replies()] == [0, 0]
    assert bystander.pread(9, 7) == pattern(9)


def test_block_status_tells_data_from_holes(native):
    peer = RawNbd(native.serve(native.image(4 * MiB, directory=native.tmpfs))).go(structured=True)
    assert peer.call(raw.WRITE, MiB, MiB).error == 0

    def extents(*arguments):
        return list(struct.iter_unpack(">II", peer.call(raw.BLOCK_STATUS, *arguments).data))
    assert extents(0, 4 * MiB) == [(MiB, 3), (MiB, 0), (2 * MiB, 3)]
    assert extents(MiB + 1, 2 * MiB, raw.REQ_ONE) == [(MiB - 1, 0)]
    assert extents(0, 5, raw.REQ_ONE) == [(5, 3)]


def test_the_largest_payloads_pass_unaligned_in_bounded_memory(native):
    data = pattern(64 * MiB)
    image = native.image(65 * MiB, directory=native.tmpfs)
    client = native.start_client(native.start_server(image, data_path="staged"), queues=1)
    simple = RawNbd(client).go()
    # Touch the pool first, since a sanitizer keeps several bytes for each of its bytes.
    simple.send(b"".join(simple.header(raw.READ, 0, 2 * MiB) for _ in range(3)))
    simple.replies()
    structured = RawNbd(client).go(structured=True)
    before = client.memory()["VmHWM"]
    assert simple.call(raw.WRITE, 4099, len(data), payload=data).error == 0
    assert native.read(image, 4098, len(data) + 2) == b"\0" + data + b"\0"
    for peer, flags, chunk_counts in (simple, 0, [0]), (structured, raw.DF, [1]), (
            structured, 0, range(2, 1025)):
        reply = peer.call(raw.READ, 4099, len(data), flags)
        assert reply.chunk_count in chunk_counts and reply.data == data
    assert client.memory()["VmHWM"] - before < 24 * MiB


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak)
                                       for seed in range(2, 50))])
def test_a_random_mix_agrees_with_a_model(native, data_path, seed):
    contents = pattern(16 * MiB + 77, seed)
    image = native.pinnable_image(len(contents), data=contents)
    client = native.start_client(native.start_server(image, data_path=data_path), queues=2)
    simple = nbd.NBD()
    simple.set_request_structured_replies(False)
    handles = [client.connect(simple), *(client.connect() for _ in range(3))]
    expected = Mix(handles, contents, seed).run(batches=150)
    assert native.read(image, 0, len(contents) + 1) == expected
