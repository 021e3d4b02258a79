"""The suites of tools/bench that count instructions."""

import json
import sys
from pathlib import Path

import pytest

TOOL = [sys.executable, Path(__file__).parents[3] / "tools/bench"]


@pytest.mark.soak
def test_the_samples_account_for_all_the_time_of_a_busy_guest(native):
    native.run([*TOOL, "--suites", "cost-tmpfs", "--stacks", "ublk-one-sided", "--jobs",
                "randread-4k-32", "--output", native.directory], timeout=900)
    sample, = json.loads(native.read(native.path("results.json")))["cost-tmpfs"]["samples"]
    figures = sample["figures"]
    assert figures["hosts"] + figures["card"] == pytest.approx(figures["elapsed"], rel=0.02)
    assert figures["thread client: worker, own code"] > 0
    assert "thread server: worker, own code" not in figures, "the one-sided path needs no server"
