"""The NBD handshake, option by option."""

import errno
import struct

import nbd

from harness import MiB, pattern
from harness import raw_nbd as raw
from harness.raw_nbd import RawNbd

SIZE = MiB + 3
ALLOCATION = b"base:allocation"


def serve(native):
    return native.serve(native.image(SIZE, directory=native.tmpfs, data=pattern(512)))


def test_libnbd_learns_what_the_export_can_do(native):
    client = serve(native)
    handle = nbd.NBD()
    handle.set_opt_mode(True)
    handle.set_full_info(True)
    client.connect(handle)
    names = []
    handle.opt_list(lambda name, description: names.append(name) or 0)
    assert names == ["disk"]
    handle.opt_info()
    assert (handle.get_size(), handle.get_canonical_export_name()) == (SIZE, "disk")
    handle.set_export_name("disk")
    handle.opt_go()
    assert handle.get_protocol() == "newstyle-fixed" and not handle.is_read_only()
    for ability in "flush fua trim zero fast_zero df multi_conn cache".split():
        assert getattr(handle, f"can_{ability}")(), ability
    sizes = [handle.get_block_size(kind)
             for kind in (nbd.SIZE_MINIMUM, nbd.SIZE_PREFERRED, nbd.SIZE_MAXIMUM)]
    assert sizes == [1, 4096, 64 * MiB]


def test_export_name_serves_old_clients(native):
    client = serve(native)
    for flags, name, padding in (0, b"", 124), (1, b"disk", 124), (3, b"disk", 0):
        peer = RawNbd(client, flags)
        peer.send_option(raw.EXPORT_NAME, name)
        size, export_flags = struct.unpack(">QH", peer.receive(10))
        assert (size, export_flags) == (SIZE, 0b1101_0110_1101)
        assert peer.receive(padding) == bytes(padding)
        assert peer.call(raw.READ, 0, 512).data == pattern(512)


def test_a_bad_option_is_refused_and_the_handshake_goes_on(native):
    peer = RawNbd(serve(native))
    for option, data, error in [
            (raw.STARTTLS, b"", raw.ERR_UNSUP),
            (raw.EXTENDED_HEADERS, b"", raw.ERR_UNSUP),
            (9999, b"anything", raw.ERR_UNSUP),
            (raw.LIST, b"x", raw.ERR_INVALID),
            (raw.STRUCTURED_REPLY, b"x", raw.ERR_INVALID),
            (raw.GO, b"", raw.ERR_INVALID),
            (raw.GO, raw.go_data() + b"x", raw.ERR_INVALID),
            (raw.GO, raw.go_data(b"", 3)[:-1], raw.ERR_INVALID),
            (raw.GO, b"\xff" * 6, raw.ERR_INVALID),
            (raw.GO, raw.go_data(b"x" * 4097), raw.ERR_INVALID),
            (raw.GO, bytes(MiB), raw.ERR_TOO_BIG),
            (raw.GO, raw.go_data(b"disk\0"), raw.ERR_UNKNOWN),
            (raw.INFO, raw.go_data(b"other"), raw.ERR_UNKNOWN),
            (raw.SET_META_CONTEXT, raw.context_data(ALLOCATION), raw.ERR_INVALID),
            (raw.LIST_META_CONTEXT, raw.string(b"") + b"\xff" * 4, raw.ERR_INVALID)]:
        assert peer.outcome(option, data) == error, (option, data[:20])
    assert b"'disk'" in peer.option(raw.GO, raw.go_data(b"other"))[0][1]
    assert peer.go().call(raw.READ, 0, 512).data == pattern(512)


def test_a_handshake_that_cannot_go_on_ends_alone(native):
    client = serve(native)
    bystander = client.connect()
    assert RawNbd(client, flags=7).is_closed()
    for message in (b"NOTANOPT" + bytes(8),
                    raw.OPTION_MAGIC + struct.pack(">II", raw.GO, 0xFFFFFFFF),
                    raw.OPTION_MAGIC + struct.pack(">I", raw.EXPORT_NAME) + raw.string(b"other")):
        peer = RawNbd(client)
        peer.send(message)
        assert peer.is_closed()
    peer = RawNbd(client)
    assert peer.outcome(raw.ABORT) == raw.ACK and peer.is_closed()
    assert bystander.pread(512, 0) == pattern(512)


def test_each_selection_of_contexts_replaces_the_last(native):
    client = serve(native)
    peer = RawNbd(client)
    for queries, is_listed in ((), True), ((b"base:",), True), ((b"qemu:x", b"base:x"), False):
        found = peer.option(raw.LIST_META_CONTEXT, raw.context_data(*queries))[:-1]
        assert [data[4:] for _, data in found] == [ALLOCATION] * is_listed
    for last, error in [(raw.context_data(b"x:y", ALLOCATION), 0),
                        (raw.context_data(b"base:"), errno.EINVAL),
                        (raw.context_data(), errno.EINVAL),
                        (raw.context_data(ALLOCATION, name=b"other"), errno.EINVAL)]:
        peer = RawNbd(client)
        peer.option(raw.STRUCTURED_REPLY)
        assert len(peer.option(raw.SET_META_CONTEXT, raw.context_data(ALLOCATION))) == 2
        peer.option(raw.SET_META_CONTEXT, last)
        assert peer.go().call(raw.BLOCK_STATUS, 0, 512).error == error


def test_a_request_may_follow_go_without_waiting(native):
    peer = RawNbd(serve(native))
    go = raw.OPTION_MAGIC + struct.pack(">I", raw.GO) + raw.string(raw.go_data())
    peer.send(go + peer.header(raw.READ, 0, 512))
    peer.receive(20 + 12 + 20)
    assert peer.reply().data == pattern(512)


def test_silent_and_surplus_connections_are_bounded(native):
    client = serve(native)
    silent = [RawNbd(client) for _ in range(65)]
    assert silent[0].is_closed()
    served = [peer.go() for peer in silent[1:]]
    surplus = RawNbd(client)
    assert surplus.outcome(raw.GO, raw.go_data()) == raw.ERR_POLICY
    served.pop().socket.close()
    client.wait_for(lambda: surplus.outcome(raw.GO, raw.go_data()) == raw.ACK, "a free place")
    for peer in [*served, surplus]:
        assert peer.call(raw.READ, 0, 512).data == pattern(512)
