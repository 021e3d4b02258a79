"""NBD clients that we did not write."""

import json

import pytest

from harness import GiB, MiB, data_extents, pattern

SIZE = 4 * MiB


def test_qemu_and_libnbd_tools_and_fio(native, data_path):
    image = native.pinnable_image(SIZE)
    client = native.serve(image, data_path=data_path)
    source, copy = native.path("source"), native.path("copy")

    info, = json.loads(native.run(["nbdinfo", "--json", client.uri]).stdout)["exports"]
    assert info["export-size"] == SIZE and "base:allocation" in info["contexts"]
    assert all(info[f"can_{ability}"] for ability in
               ("cache", "fast_zero", "flush", "fua", "multi_conn", "trim", "zero"))
    listed, = json.loads(native.run(["nbdinfo", "--json", "--list", client.uri]).stdout)["exports"]
    assert listed["export-name"] == "disk"

    for seed, (copy_in, copy_out) in enumerate([
            (["nbdcopy", "--flush"], ["nbdcopy"]),
            (["qemu-img", "convert", "-n", "-fraw", "-Oraw"], ["qemu-img", "convert", "-fraw"])]):
        data = pattern(MiB, seed) + bytes(MiB) + pattern(2 * MiB, seed + 2)
        native.write(source, data)
        native.run([*copy_in, source, client.uri])
        assert native.read(image) == data
        native.run([*copy_out, client.uri, copy])
        assert native.read(copy) == data

    commands = ["write -P 17 1 70000", "write -f -P 34 3 5", "write -z 1000 3000", "flush",
                "discard 1M 1M", "read -P 34 3 5", "read -P 0 1000 3000", "read -P 17 4000 66001"]
    native.run(["qemu-io", "-fraw", *(f"--cmd={command}" for command in commands), client.uri])
    assert native.read(image, 1, 8) == bytes([17, 17, 34, 34, 34, 34, 34, 17])

    native.run(["nbdsh", "-u", client.uri, "-c", "h.pwrite(h.pread(5, 3) + b'!', 9); h.shutdown()"],
               env={"PATH": "/usr/bin:/bin"})
    assert native.read(image, 9, 6) == bytes([34] * 5) + b"!"

    assert native.load(client, size=SIZE)["write"]["io_bytes"] == SIZE


@pytest.mark.parametrize("inwards, outwards", [
    (["nbdcopy"], ["nbdcopy"]),
    (["qemu-img", "convert", "-n", "-fraw", "-Oraw"], ["qemu-img", "convert", "-fraw"]),
], ids=["nbdcopy", "qemu-img"])
def test_a_huge_sparse_image_is_copied_both_ways_and_stays_sparse(native, inwards, outwards):
    source, image = native.image(100 * GiB, "source"), native.image(100 * GiB)
    copy = native.path("copy")
    offsets = [number * 11 * GiB + number * 4096 for number in range(10)]
    for offset in offsets:
        native.write(source, pattern(MiB, offset), offset)
    native.write(image, b"stale", 50 * GiB)
    client = native.serve(image)

    native.run([*inwards, source, client.uri])
    extents = data_extents(client.connect())
    assert all(any(start <= offset and offset + MiB <= end for start, end in extents)
               for offset in offsets)
    native.run([*outwards, client.uri, copy])

    for path in image, copy:
        assert native.stat(path).st_size == 100 * GiB
        assert native.stat(path).st_blocks * 512 < 64 * MiB
        assert native.read(path, 50 * GiB, 5) == bytes(5)
        assert all(native.read(path, offset, MiB) == pattern(MiB, offset) for offset in offsets)
