"""Write-back to our device must not wait for memory that only that write-back can free."""

import re

from harness import MiB
from harness.outage import short_and_long, ublk_in_soak


def available(node):
    return int(re.search(r"MemAvailable: *(\d+)", node.read_text("/proc/meminfo"))[1]) * 1024


@ublk_in_soak
@short_and_long("ram_mib", 64, 1024)
def test_a_buffered_copy_of_four_times_the_ram_finishes(pair, front_end, ram_mib):
    """The guest has 1 GiB. A file on tmpfs takes what is beyond `ram_mib` out of use."""
    server = pair.server.start_server(pair.server.disk, id="disk")
    device = pair.client.attach(pair.client.start_client(server, **front_end))
    pair.client.image(max(available(pair.client) - ram_mib * MiB, 0), "ballast", pair.client.tmpfs,
                      allocate=True)
    end = 4 * ram_mib * MiB
    pair.server.write(pair.server.disk, b"left over", offset=end - 9)
    pair.server.drop_caches()
    pair.client.run(f"dd if=/dev/zero of={device} bs=1M count={4 * ram_mib} conv=fsync",
                    timeout=1800)
    pair.server.drop_caches()
    assert pair.server.read(pair.server.disk, end - 9, 9) == bytes(9)
