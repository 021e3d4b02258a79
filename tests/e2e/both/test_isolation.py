"""A key holder that breaks the rules changes no byte, and disturbs nobody."""

import pytest

from harness import KiB, MiB, pattern, wait_for, wire
from harness.keys import join_keys, make_key
from harness.rogue import CutOff, Rogue

SIZE = MiB
CONTENTS = pattern(SIZE, seed=1)
JUNK = b"\xee" * 4 * KiB


def start(node, **options):
    """Exports "a" and "b", one-sided, and "c" for a bystander. Returns the server and the files."""
    images = [node.pinnable_image(name=name, data=CONTENTS) for name in "abc"]
    return node.start_server(*images, data_path="one-sided", **options), images


def contents(node, image):
    return node.read(image, 0, 2 * SIZE)


@pytest.fixture
def scene(node):
    """The server and its first two files. A real client of the third must notice nothing."""
    server, images = start(node, writers=16)
    bystander = node.start_client(server, export="c", queues=1)
    disk = bystander.connect()
    yield server, images[0], images[1]
    assert disk.pread(SIZE, 0) == CONTENTS
    assert "reconnect" not in bystander.log


def test_another_sessions_memory_keys_reach_nothing(node, scene):
    server, image, _ = scene
    victim = Rogue(server).open("a")
    staged = pattern(4 * KiB, seed=2)
    victim.write(victim.grant.staging, 0, staged)
    assert victim.read(victim.part, 0, 4 * KiB) == CONTENTS[:4 * KiB]

    # The thief knows the addresses too. On TCP the keys even equal its own.
    for region in victim.part, victim.grant.staging:
        for attempt, argument in (Rogue.read, len(JUNK)), (Rogue.write, JUNK):
            thief = Rogue(server).open("b")
            with pytest.raises(CutOff):
                attempt(thief, region, 0, argument)

    assert victim.request(wire.request(wire.WRITE, 8 * KiB, len(staged)))[0] == wire.OK
    assert contents(node, image) == CONTENTS[:8 * KiB] + staged + CONTENTS[12 * KiB:]


@pytest.mark.parametrize("how", [{"read_only": True}, {"allow": "tester,ro"}], ids=["flag", "rule"])
def test_a_read_only_export_cannot_be_written(node, how):
    server, (image, *_) = start(node, **how)
    with pytest.raises(CutOff, match="may not write to 'a'"):
        Rogue(server).open("a")

    reader = Rogue(server).open("a", flags=0)
    for record in (wire.request(wire.WRITE, payload=JUNK), wire.request(wire.WRITE, 0, 4 * KiB),
                   wire.request(wire.TRIM, 0, SIZE), wire.request(wire.ZERO, 0, SIZE)):
        assert reader.request(record)[0] == wire.READ_ONLY
    assert reader.read(reader.part, 0, 512) == CONTENTS[:512]
    with pytest.raises(CutOff):
        reader.write(reader.part, 0, JUNK)
    assert contents(node, image) == CONTENTS


def test_bad_offsets_and_lengths_are_refused(node, scene):
    server, image, _ = scene
    rogue = Rogue(server).open("a")
    staging_bytes = rogue.grant.staging_bytes
    for status, record in [
            (wire.NO_SPACE, wire.request(wire.WRITE, SIZE - 1, payload=JUNK)),
            (wire.NO_SPACE, wire.request(wire.WRITE, 2**64 - 1, payload=JUNK)),
            (wire.NO_SPACE, wire.request(wire.ZERO, 1, 2**32 - 1)),
            (wire.INVALID, wire.request(wire.TRIM, 1, SIZE)),
            (wire.INVALID, wire.request(wire.READ, SIZE, 1, flags=wire.INLINE)),
            (wire.INVALID, wire.request(wire.READ, 0, 128 * KiB, flags=wire.INLINE)),
            (wire.INVALID, wire.request(wire.WRITE, 0, 0)),
            (wire.INVALID, wire.request(wire.WRITE, 0, SIZE)),
            (wire.INVALID, wire.request(wire.WRITE, 0, 8 * KiB,
                                        staging_offset=staging_bytes - 4 * KiB)),
            (wire.INVALID, wire.request(wire.WRITE, staging_offset=2**32 - 4 * KiB, payload=JUNK)),
            (wire.INVALID, wire.request(wire.EXTENTS, 0, SIZE, extent_count=2**31)),
            (wire.INVALID, wire.request(wire.ZERO, 0, SIZE, flags=0x40)),
            (wire.INVALID, wire.request(99, 0, SIZE))]:
        assert rogue.request(record)[0] == status, wire.request_of(record)
    with pytest.raises(CutOff):
        rogue.write(rogue.part, SIZE - 1, JUNK)
    assert contents(node, image) == CONTENTS


def test_overruns_and_cut_messages_end_the_connection(node, scene):
    server, image, _ = scene
    write = wire.request(wire.WRITE, payload=JUNK)
    within_credit = b"".join(wire.request(wire.CACHE, 0, 1, tag) for tag in range(wire.DEPTH))
    for count, (records, complaint) in enumerate([
            (within_credit + write, "more requests than its queue depth"),
            (wire.request(wire.WRITE, tag=wire.DEPTH, payload=JUNK), "more requests than"),
            (write[:-8], "a payload that is cut short"),
            (write[:31], "a request that is cut short")], start=1):
        with pytest.raises(CutOff):
            Rogue(server).open("a").request(records)
        server.wait_for_log("a: lost rogue", count)
        assert complaint in [line for line in server.log.splitlines() if "a: lost" in line][-1]
    assert contents(node, image) == CONTENTS


def test_a_session_and_its_token_cannot_be_borrowed(native):
    other_key = make_key(native, "other")
    server, _ = start(native, key=join_keys(native, native.key, other_key), writers=2)
    owner = Rogue(server).open("a")

    for key, flags in (other_key, wire.OPEN_WRITE), (native.key, 0):
        thief = Rogue(server, key)
        thief.session = owner.session
        with pytest.raises(CutOff, match="belongs to another client"):
            thief.open("a", flags, generation=2)
    with pytest.raises(CutOff, match="token is unknown or used"):
        Rogue(server).join(owner.grant.token)
    assert owner.request(wire.request(wire.FLUSH))[0] == wire.OK


def test_a_connection_has_the_features_that_both_ends_know(native):
    server, _ = start(native, writers=3)
    for offered in wire.REQUIRED_FEATURES, wire.REQUIRED_FEATURES | 0xffff << 48:
        rogue = Rogue(server).open("a", features=offered)
        assert rogue.grant.features == wire.REQUIRED_FEATURES
        assert rogue.request(wire.request(wire.READ, 0, 512, flags=wire.INLINE)) == (
            wire.OK, CONTENTS[:512])


@pytest.mark.parametrize("offered", [0, wire.ADDRESSES, wire.CHECKPOINTS])
def test_a_takeover_without_the_required_features_is_refused_and_displaces_nobody(native, offered):
    server, _ = start(native)
    writer = Rogue(server).open("a")
    with pytest.raises(CutOff, match="release 0.1.0"):
        Rogue(server).open("a", wire.OPEN_WRITE | wire.OPEN_TAKEOVER, features=offered)
    assert writer.request(wire.request(wire.FLUSH))[0] == wire.OK


@pytest.mark.parametrize("features, queues, more_queues", [
    (0, 17, 0), (wire.MORE_QUEUES, 16, 49), (wire.MORE_QUEUES, 2, 2**32 - 1)])
def test_an_open_for_too_many_queues_is_refused(native, features, queues, more_queues):
    server, _ = start(native)
    with pytest.raises(CutOff, match="queues that could not work"):
        Rogue(server).open("a", features=wire.REQUIRED_FEATURES | features, queues=queues,
                           more_queues=more_queues)


def test_addresses_are_true_and_tell_nothing_of_the_program(native):
    """With the kernel's randomisation off, all that it places lies the same in each run."""
    addresses = []
    for _ in range(3):
        server, (image, *_) = start(native, wrapper=["setarch", "--addr-no-randomize"])
        rogue = Rogue(server).open("a")
        part, staging = rogue.part, rogue.grant.staging
        maps = native.read_text(f"/proc/{server.pid}/maps").splitlines()
        starts = {int(line.split("-")[0], 16): line for line in maps}
        assert starts[part.address].endswith(image) and staging.address in starts
        addresses.append((part.address, staging.address))
        server.stop()
    assert all(len(set(each)) > 1 for each in zip(*addresses))


def test_no_buffer_carries_data_to_a_later_session(node):
    server, (_, image, _) = start(node)
    for export in "ab":
        rogue = Rogue(server).open(export)
        last_page = rogue.grant.staging_bytes - 4 * KiB
        for number, staging_offset in enumerate([0, last_page]):
            # Writing what it never sent shows a client what its staging area held.
            if export == "a":
                rogue.write(rogue.grant.staging, staging_offset, JUNK)
            record = wire.request(wire.WRITE, number * 4 * KiB, 4 * KiB,
                                  staging_offset=staging_offset)
            assert rogue.request(record)[0] == wire.OK
        rogue.process.kill()
        server.wait_for_log(f"{export}: lost rogue")
    assert node.read(image, 0, 8 * KiB) == bytes(8 * KiB)


def holdings(node, server):
    """What a client could reach the server through."""
    if node.link == "rdma":
        return server.memory()["VmPin"]
    return server.descriptor_count()


def test_nothing_is_reachable_once_a_session_has_ended(node):
    server, (image, *_) = start(node)
    idle = holdings(node, server)

    ousted = Rogue(server).open("a")
    ousted.write(ousted.part, 0, JUNK)
    assert holdings(node, server) > idle
    successor = Rogue(server).open("a", wire.OPEN_WRITE | wire.OPEN_TAKEOVER)
    with pytest.raises(CutOff):
        ousted.write(ousted.part, 4 * KiB, JUNK)

    assert wire.kind_of(successor.ask(wire.header(wire.CLOSE))) == wire.CLOSED
    successor.wait_until_cut_off()
    wait_for(lambda: holdings(node, server) == idle, "the server to let go of everything")
    assert contents(node, image) == JUNK + CONTENTS[4 * KiB:]
