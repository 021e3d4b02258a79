"""What can be exported, and how a source is locked."""

import os
from contextlib import suppress

import pytest

from harness import (GiB, KiB, MiB, Server, TiB, assert_explains, data_extents, nbd_error, pattern,
                     run_mix, wait_for)

# Root may write any file, unless it gives up that right.
OBEYING_FILE_MODES = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []


@pytest.mark.parametrize("size", [1, 4097, MiB + 3])
@pytest.mark.parametrize("options", [{}, {"cache": "none"}, {"data_path": "one-sided"}], ids=str)
def test_a_file_of_odd_size_is_served_to_its_last_byte(native, size, options):
    make = native.pinnable_image if "data_path" in options else native.image
    image = make(data=pattern(size))
    disk = native.serve(image, **options).connect()
    assert disk.get_size() == size
    assert disk.pread(size, 0) == pattern(size)
    disk.pwrite(b"!", size - 1)
    disk.flush()
    assert native.read(image) == pattern(size)[:-1] + b"!"


def test_an_empty_file_is_an_empty_disk(native):
    image = native.image(0)
    disk = native.serve(image).connect(strict=False)
    assert disk.get_size() == 0
    with nbd_error("ENOSPC"):
        disk.pwrite(b"x", 0)
    disk.flush()
    assert native.stat(image).st_size == 0


def test_a_sparse_file_of_many_tib_is_served_and_stays_sparse(native):
    image = native.image(15 * TiB)
    disk = native.serve(image).connect()
    offsets = [0, 4 * GiB - 100, 2 * TiB - 100, 15 * TiB - 200]
    for offset in offsets:
        disk.pwrite(pattern(200, offset), offset)
    for offset in offsets:
        assert disk.pread(200, offset) == native.read(image, offset, 200) == pattern(200, offset)
    assert data_extents(disk, 8 * TiB, GiB) == []
    assert native.stat(image).st_blocks * 512 < 16 * MiB


def test_memory_starts_as_zeroes_and_keeps_what_is_written(native, data_path):
    client = native.serve("scratch=memory:2M", data_path=data_path)
    assert any(run_mix(client, bytes(2 * MiB), seed=1, batches=10))


def test_more_memory_than_there_is_is_refused(native):
    assert_explains(Server(native, "big=memory:900T").refused(), "memory")


def test_unaligned_requests_work_without_the_page_cache(native):
    image = native.image(data=pattern(MiB + 123))
    client = native.serve(image, cache="none")
    assert run_mix(client, pattern(MiB + 123), seed=2, batches=20) == native.read(image)


def test_size_creates_a_missing_file(native):
    image = native.path("new")
    assert native.serve(image, size="3M").connect().get_size() == 3 * MiB
    assert native.stat(image).st_size == 3 * MiB


def test_size_never_cuts_an_existing_file(native):
    image = native.image(data=pattern(64 * KiB))
    assert "keeps its size" in native.start_server(image, size="4K").log
    assert native.read(image) == pattern(64 * KiB)


def test_a_file_that_we_may_only_read_needs_read_only(native):
    image = native.image(data=pattern(4096))
    os.chmod(image, 0o444)
    message = Server(native, image, wrapper=OBEYING_FILE_MODES).refused()
    assert_explains(message, image, "--read-only")
    disk = native.serve(image, read_only=True, wrapper=OBEYING_FILE_MODES).connect()
    assert disk.is_read_only()
    assert disk.pread(4096, 0) == pattern(4096)


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo,
                                  lambda path: os.symlink("/dev/null", path)],
                         ids=["missing", "directory", "pipe", "character device"])
def test_a_path_that_is_no_disk_is_refused(native, make):
    path = native.path("source")
    make(path)
    existed = os.path.lexists(path)
    assert_explains(Server(native, path).refused(), path)
    assert os.path.lexists(path) == existed


def test_auto_does_not_fill_a_sparse_file_by_pinning_it(native):
    image = native.image(4 * MiB, directory=native.tmpfs)
    assert "staged" in native.start_server(image, encrypt="off").log
    assert native.stat(image).st_blocks == 0


@pytest.mark.parametrize("first, second", [(False, False), (False, True), (True, False)])
def test_a_second_server_is_locked_out_unless_both_only_read(native, first, second):
    image = native.image(MiB)
    os.link(image, native.path("alias"))
    holder = native.start_server(image, read_only=first)
    rival = Server(native, native.path("alias"), read_only=second)
    assert_explains(rival.refused(), native.path("alias"))
    holder.stop()
    rival.start()


def test_two_servers_may_read_one_file(native):
    image = native.image(data=pattern(4096))
    for client in [native.serve(image, read_only=True) for _ in range(2)]:
        assert client.connect().pread(4096, 0) == pattern(4096)


def test_one_server_does_not_export_a_file_twice(native):
    image = native.image(MiB)
    assert_explains(Server(native, f"one={image}", f"two={image}").refused(), image)


def test_qemu_and_the_server_lock_each_other_out(native):
    image = native.image(MiB)
    server = native.start_server(image)
    qemu = native.run(["qemu-io", "-f", "raw", "-c", "write 0 512", image], check=False)
    assert qemu.status != 0 and "lock" in qemu.log
    server.stop()
    native.spawn(["qemu-nbd", "-f", "raw", "-k", native.path("qemu"), image])

    def connect():
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return native.connect(native.path("qemu"))
    # qemu-nbd listens before it opens the image, but greets only afterwards.
    with wait_for(connect, "qemu-nbd") as connection:
        assert connection.recv(8) == b"NBDMAGIC"
        assert_explains(server.refused(), image)
    assert native.read(image) == bytes(MiB)


def test_the_file_size_limit_reads_as_a_full_disk(native):
    image = native.image(4 * MiB, data=pattern(4096))
    disk = native.serve(image, wrapper=["prlimit", f"--fsize={MiB}"]).connect()
    with nbd_error("ENOSPC"):
        disk.pwrite(pattern(4096), 2 * MiB)
    assert disk.pread(4096, 0) == pattern(4096)
