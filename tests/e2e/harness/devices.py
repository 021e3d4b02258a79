"""What the tests of attached devices share."""

import pytest

both_frontends = pytest.mark.parametrize("frontend", ["nbd", "ublk"])


def command(node, *arguments, check=True):
    return node.run([node.client_binary, *arguments], check=check)


def refusal(node, *arguments, status=1):
    process = command(node, *arguments, check=False)
    assert process.status == status, repr(process)
    return process.stderr


def attribute(guest, device, name):
    return guest.read_text(f"/sys/class/block/{device[5:]}/{name}").strip()


def is_attached(guest, device):
    return guest.exists(f"/sys/block/{device[5:]}/" + ("pid" if "nbd" in device else "size"))
