"""The RDMA link by itself, through tests/rdma/exercise_link.c."""

import pytest

from harness.node import CHECKOUT
from harness.strict_card import PROFILES, StrictCard

VERIFIED = "700 messages, 600 pieces verified"


def exercise(guest, build="build", **options):
    return guest.run([f"{CHECKOUT}/{build}/tests/exercise_link", guest.address], **options)


@pytest.mark.parametrize("profiles", [[], PROFILES], ids=["plain", "strictest"])
def test_floods_and_long_chains_keep_the_rules(guest, profiles):
    assert VERIFIED in exercise(guest, env=StrictCard(guest, *profiles).env).stdout


def test_few_sends_ask_for_a_completion(guest):
    card = StrictCard(guest)
    exercise(guest, env=card.env)
    tallies = card.tallies()
    # 900 messages, and 1200 transfers
    assert 900 <= tallies["receive completion"] <= 900 + 500 // 4 + 2
    assert tallies["send completion"] < 100


def test_the_handover_between_threads_has_no_race(guest):
    assert VERIFIED in exercise(guest, build="build/tsan").stdout
