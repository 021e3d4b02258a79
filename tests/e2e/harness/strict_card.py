"""Runs a program on the strict card of tests/rdma/strict_card, and works its control panel."""

import struct

from .node import CHECKOUT

LIBRARY = CHECKOUT / "build/tests/strict_card.so"
PROFILES = ["small-budget", "no-tiny-queues", "no-inline", "one-sge", "one-read", "lowered-depth",
            "no-sends-after-error", "iwarp", "hns"]
# Rules that today's programs keep on any card.
RULES = ["slow-firmware", "mlx4-large-pages", "rounds-reads-up"]

# struct panel
ORDER = struct.Struct("I")
FAULT = struct.Struct("I32s")
TALLY = struct.Struct("28sI")
TALLIES_OFFSET = ORDER.size + FAULT.size
TALLIES_SIZE = 64 * TALLY.size


class StrictCard:
    """One program's card. Pass `env` to the program."""

    def __init__(self, node, *profiles):
        assert LIBRARY.exists(), "run: make rdma-test-tools"
        self.node = node
        self.panel = f"{node.tmpfs}/{node.unique('panel')}"
        node.write(self.panel, bytes(TALLIES_OFFSET + TALLIES_SIZE), mode=0o666)
        self.env = {"LD_PRELOAD": str(LIBRARY), "STRICT_CARD": ",".join(profiles),
                    "STRICT_CARD_PANEL": self.panel, "ASAN_OPTIONS": "verify_asan_link_order=0"}

    def tallies(self):
        """How often each call has been made."""
        entries = TALLY.iter_unpack(self.node.read(self.panel, TALLIES_OFFSET, TALLIES_SIZE))
        return {name.rstrip(b"\0").decode(): count for name, count in entries if count}

    def fail(self, call, ordinal=1):
        """Has that call fail once, the `ordinal`th time from now. 0 withdraws the fault."""
        self.node.write(self.panel, FAULT.pack(0, call.encode()), offset=ORDER.size)
        self.node.write(self.panel, FAULT.pack(ordinal, call.encode()), offset=ORDER.size)

    @property
    def has_failed(self):
        return FAULT.unpack(self.node.read(self.panel, ORDER.size, FAULT.size))[0] == 0

    def change_address(self):
        self._order(1)

    def remove_device(self):
        self._order(2)

    def restore_device(self):
        self._order(3)

    def move_address(self):
        self._order(4)

    def _order(self, number):
        self.node.write(self.panel, ORDER.pack(number), offset=0)
        self.node.wait_for(lambda: self.node.read(self.panel, 0, ORDER.size) == ORDER.pack(0),
                           "the program to fetch its events")
