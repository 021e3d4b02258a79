"""tools/bench: its arithmetic, and its way to other hosts, with a stand-in for ssh."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

TOOL = [sys.executable, Path(__file__).parents[3] / "tools/bench"]
PAGE = "before\n<!-- figures: begin -->\nstale\n<!-- figures: end -->\nafter\n"


def publish(native, failures=(), **rounds):
    samples = [{"stack": stack.replace("_", "-"), "build": "", "job": "randread-4k-32",
                "round": number, "figures": each if isinstance(each, dict) else {"iops": each}}
               for stack, values in rounds.items() for number, each in enumerate(values)]
    native.write(native.path("in.json"), json.dumps(
        {"tmpfs": {"setting": "A & B.", "samples": samples, "failures": failures}}))
    native.write(native.path("page.md"), PAGE)
    process = native.run([*TOOL, "--report", native.path("in.json"), "--output", native.directory,
                          "--docs", native.path("page.md")], check=False)
    return process.status, native.read_text(native.path("page.md"))


def test_figures_go_between_the_markers(native):
    status, page = publish(native, nvme_of=[90, 100, 130], nbd_staged=[500, 110, 105],
                           nbd_one_sided=[110])
    assert status == 0
    assert page.startswith("before\n") and page.endswith("after\n") and "stale" not in page
    assert "| Kernel NVMe-oF, RDMA | 100 ±20% |" in page
    assert "staged / Kernel NVMe-oF, RDMA | 1.10 (1) |" in page
    assert "one-sided / Kernel NVMe-oF, RDMA | 1.10 (1.2, missed) |" in page
    assert "110 (1.10×)" in ElementTree.parse(native.path("page.svg")).getroot().itertext()


def test_a_ratio_comes_from_the_runs_that_were_side_by_side(native):
    pairs = [{"iops": ours, "iops_of_nvme-of": theirs}
             for ours, theirs in ((100, 50), (90, 60), (200, 80))]
    _, page = publish(native, nvme_of=[1000], ublk_staged=pairs)
    assert "staged / Kernel NVMe-oF, RDMA | 2.00 ±25% (1.2) |" in page
    assert "100 (2.00×)" in ElementTree.parse(native.path("page.svg")).getroot().itertext()


def test_a_run_with_a_failure_is_not_published(native):
    assert publish(native, failures=["nbdkit"], nvme_of=[100]) == (1, PAGE)


def test_two_builds_on_two_hosts_leave_nothing_behind(native):
    log, ssh = native.path("ssh.log"), native.path("ssh")
    native.write(ssh, f'#!/bin/sh\ncat | sh -c "$2" | tee -a {log}\n', mode=0o755)
    native.run([*TOOL, "--ssh", ssh, "--server", "first", "--client", "second", "--address",
                native.address, "--port", native.free_port(), "--suites", "native", "--stacks",
                "tcp-encrypted", "--jobs", "randwrite-4k-32", "--rounds", 1, "--seconds", 0.2,
                "--size", 4, "--build", f"a={native.binaries}", "--build", f"b={native.binaries}",
                "--output", native.directory])
    samples = json.loads(native.read(native.path("results.json")))["native"]["samples"]
    assert [sample["build"] for sample in samples] == ["a", "b"]
    assert "encrypted (b) / rdma-nbd, TCP, encrypted (a)" in native.read_text(
        native.path("results.md"))
    directories = set(re.findall(rb"(?:/tmp|/dev/shm)/rdma-nbd-bench\.\w{6}", native.read(log)))
    assert len(directories) == 3
    assert not any(native.exists(directory.decode()) for directory in directories)
