"""NBD clients that we did not write."""

import json

import pytest

from harness import GiB, MiB, data_extents, pattern

SIZE = 4 * MiB
# The commands that copy into an export, and out of it.
COPIERS = {
    "nbdcopy": (["nbdcopy"], ["nbdcopy"]),
    "qemu-img": (["qemu-img", "convert", "-n", "-fraw", "-Oraw"], ["qemu-img", "convert", "-fraw"]),
}


def test_qemu_and_libnbd_tools_and_fio(node, data_path):
    image = node.pinnable_image(SIZE)
    client = node.serve(image, data_path=data_path)
    source, copy = node.path("source"), node.path("copy")

    info, = json.loads(node.run(["nbdinfo", "--json", client.uri]).stdout)["exports"]
    assert info["export-size"] == SIZE and "base:allocation" in info["contexts"]
    assert all(info[f"can_{ability}"] for ability in
               ("cache", "fast_zero", "flush", "fua", "multi_conn", "trim", "zero"))
    listed, = json.loads(node.run(["nbdinfo", "--json", "--list", client.uri]).stdout)["exports"]
    assert listed["export-name"] == "disk"

    for seed, (copy_in, copy_out) in enumerate([(["nbdcopy", "--flush"], ["nbdcopy"]),
                                                COPIERS["qemu-img"]]):
        data = pattern(MiB, seed) + bytes(MiB) + pattern(2 * MiB, seed + 2)
        node.write(source, data)
        node.run([*copy_in, source, client.uri])
        assert node.read(image) == data
        node.run([*copy_out, client.uri, copy])
        assert node.read(copy) == data

    commands = ["write -P 17 1 70000", "write -f -P 34 3 5", "write -z 1000 3000", "flush",
                "discard 1M 1M", "read -P 34 3 5", "read -P 0 1000 3000", "read -P 17 4000 66001"]
    node.run(["qemu-io", "-fraw", *(f"--cmd={command}" for command in commands), client.uri])
    assert node.read(image, 1, 8) == bytes([17, 17, 34, 34, 34, 34, 34, 17])

    node.run(["nbdsh", "-u", client.uri, "-c", "h.pwrite(h.pread(5, 3) + b'!', 9); h.shutdown()"],
             env={"PATH": "/usr/bin:/bin"})
    assert node.read(image, 9, 6) == bytes([34] * 5) + b"!"

    assert node.load(client, size=SIZE)["write"]["io_bytes"] == SIZE


@pytest.mark.parametrize("node, tool", [
    ("native", "nbdcopy"), ("native", "qemu-img"),
    pytest.param("guest", "nbdcopy", marks=[pytest.mark.lab, pytest.mark.soak]),
    pytest.param("guest", "qemu-img", marks=[pytest.mark.lab, pytest.mark.soak]),
], indirect=["node"])
def test_a_huge_sparse_image_is_copied_both_ways_and_stays_sparse(node, tool):
    inwards, outwards = COPIERS[tool]
    source, image, copy = node.image(100 * GiB, "source"), node.image(100 * GiB), node.path("copy")
    offsets = [number * 11 * GiB + number * 4096 for number in range(10)]
    for offset in offsets:
        node.write(source, pattern(MiB, offset), offset)
    node.write(image, b"stale", 50 * GiB)
    client = node.serve(image)

    node.run([*inwards, source, client.uri])
    extents = data_extents(client.connect())
    assert all(any(start <= offset and offset + MiB <= end for start, end in extents)
               for offset in offsets)
    node.run([*outwards, client.uri, copy])

    for path in image, copy:
        assert node.stat(path).st_size == 100 * GiB
        assert node.stat(path).st_blocks * 512 < 64 * MiB
        assert node.read(path, 50 * GiB, 5) == bytes(5)
        assert all(node.read(path, offset, MiB) == pattern(MiB, offset) for offset in offsets)
