"""A newcomer's slip on the client's command line is answered with what was meant."""

import pytest

from harness import Client, assert_explains
from harness.devices import refusal

HOST = "tcp://127.0.0.1:1"


@pytest.mark.parametrize("line, cure", [
    (f"attach {HOST} disk.img", f"{HOST}/disk.img"),
    (f"attach {HOST} /srv/disk.img", f"{HOST}/disk.img"),
    (f"attach {HOST} /dev/nbd0", "--device /dev/nbd0"),
    (f"attach /dev/ublkb3 {HOST}", "--device /dev/ublkb3"),
    (f"serve {HOST} /run/disk.sock", "--socket /run/disk.sock"),
    ("attach 127.0.0.1:disk.img", "127.0.0.1/disk.img"),
    ("attach 127.0.0.1:/srv/disk.img", "127.0.0.1/disk.img"),
    (f"attach {HOST}:vm", f"{HOST}/vm"),
    ("attach [::1]:vm", "[::1]/vm"),
    ("attach 127.0.0.1:99999/vm", "is not a port"),
    ("attach ::1", "brackets"),
    ("attach fd00::a", "brackets"),
    (f"list {HOST}/vm", f"rdma-nbd-client list {HOST}'"),
    (f"doctor {HOST}/vm", f"rdma-nbd-client doctor {HOST}'"),
])
def test_a_slip_gets_its_cure(native, line, cure):
    assert_explains(refusal(native, *line.split(), status=2), cure)


def test_a_name_that_no_device_has_is_explained(native):
    assert_explains(refusal(native, "detach", "no-such-disk"), "no-such-disk", "status")


def test_an_export_given_as_a_second_target_gets_no_other_export(native):
    """The word is a host's name too, so that no name server is asked."""
    server = native.start_server("payroll=memory:1M")
    for targets in (server, "localhost"), ("localhost", server):
        assert_explains(Client(native, *targets).refused(), f"{server.address}/localhost")
    writer = native.start_client(server, "localhost", export="payroll")
    assert_explains(Client(native, server, "localhost", takeover=True).refused(), "takeover")
    writer.connect().pwrite(bytes(512), 0)
