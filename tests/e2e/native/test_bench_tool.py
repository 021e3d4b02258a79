"""tools/bench: its arithmetic, and its way to other hosts, with a stand-in for ssh."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

from benchkit.cost import steady_window
from benchkit.profile import KernelSymbols, parse_stops, tally

TOOL = [sys.executable, Path(__file__).parents[3] / "tools/bench"]
PAGE = "before\n<!-- figures: begin -->\nstale\n<!-- figures: end -->\nafter\n"


def publish(native, failures=(), suite="tmpfs", page=PAGE, **rounds):
    samples = [{"stack": stack.replace("_", "-"), "build": "", "job": "randread-4k-32",
                "round": number, "figures": each if isinstance(each, dict) else {"iops": each}}
               for stack, values in rounds.items() for number, each in enumerate(values)]
    native.write(native.path("in.json"), json.dumps(
        {suite: {"setting": "A & B.", "samples": samples, "failures": failures}}))
    native.write(native.path("page.md"), page)
    process = native.run([*TOOL, "--report", native.path("in.json"), "--output", native.directory,
                          "--docs", native.path("page.md")], check=False)
    return process.status, native.read_text(native.path("page.md"))


def test_figures_go_between_the_markers(native):
    status, page = publish(native, nvme_of=[90, 100, 130], nbd_staged=[500, 110, 105],
                           nbd_one_sided=[110])
    assert status == 0
    assert page.startswith("before\n") and page.endswith("after\n") and "stale" not in page
    assert "| Kernel NVMe-oF, RDMA | 100 ±20% |" in page
    assert "staged / Kernel NVMe-oF, RDMA | 1.10 |" in page
    assert "one-sided / Kernel NVMe-oF, RDMA | 1.10 |" in page


def test_a_ratio_comes_from_the_runs_that_were_side_by_side(native):
    pairs = [{"iops": ours, "iops_of_nvme-of": theirs}
             for ours, theirs in ((100, 50), (90, 60), (200, 80))]
    _, page = publish(native, nvme_of=[1000], ublk_staged=pairs)
    assert "staged / Kernel NVMe-oF, RDMA | 2.00 ±25% |" in page


def test_a_run_with_a_failure_is_not_published(native):
    assert publish(native, failures=["nbdkit"], nvme_of=[100]) == (1, PAGE)


def test_a_suite_that_was_not_measured_keeps_its_figures(native):
    other = "### A file on a disk\n\nkept\n\n"
    _, page = publish(native, page=PAGE.replace("stale\n", f"### A file on tmpfs\nstale\n{other}"),
                      nvme_of=[100])
    assert other in page and "stale" not in page and page.count("### A file on tmpfs") == 1
    assert page.index(other) < page.index("### A file on tmpfs"), "a disk comes first"


def test_a_cost_is_our_median_run_over_the_peers_cheapest(native):
    def runs(*costs):
        return [{"hosts": cost, "thread fio": cost / 2} for cost in costs]

    _, page = publish(native, suite="cost-disk", nvme_of=runs(39_000, 20_000, 41_000),
                      ublk=runs(90_000, 10_000, 30_000), library=runs(6_000))
    assert "ublk / Kernel NVMe-oF, RDMA | 1.50 |" in page
    assert "library / Kernel NVMe-oF, RDMA | 0.30 |" in page
    assert "1.5×" in ElementTree.parse(native.path("page.svg")).getroot().itertext()
    assert "| `fio` | 15.0 |" in native.read_text(native.path("breakdown.md"))


def test_a_peers_cost_can_come_from_an_earlier_run(native):
    earlier, later = native.path("earlier.json"), native.path("in.json")
    publish(native, suite="cost-disk", nvme_of=[{"hosts": 20}], attach=[{"hosts": 1}] * 3)
    native.os("rename", later, earlier)
    publish(native, suite="cost-disk", attach=[{"hosts": 50}])
    report = native.run([*TOOL, "--report", earlier, later, "--output", native.directory]).stdout
    assert "attach on NBD / Kernel NVMe-oF, RDMA | 2.50 |" in report


def test_a_sample_is_the_cards_or_the_hosts_or_idle():
    symbols = KernelSymbols("ffffffff81000000 T default_idle\n"
                            "ffffffff81000100 T _raw_spin_unlock_irq\n"
                            "ffffffff81000200 t crc32\n"
                            "ffffffffc0000000 t rxe_requester\t[rdma_rxe]\n")

    def stop(thread, pid, *frames):
        return f"{thread} {pid}/{pid + 1} 1.5: \n" + "".join(f"\t{each}\n" for each in frames)

    idle, unlock, crc, rxe = (f"ffffffff{address} [unknown] ([unknown])"
                              for address in ("81000004", "81000104", "81000204", "c0000004"))
    script = "\n".join([stop("worker", 7, crc, rxe), stop("swapper", 0, idle),
                        stop("swapper", 0, crc), stop("worker", 7, unlock, crc),
                        stop("worker", 7, "1234 on_received (/bin/server)", "9 junk (/junk)")])
    assert tally(parse_stops(script, symbols), {7: "server"}) == {
        "card": 1, "hosts": 3, "server": 2, "thread interrupts and the idle task": 1,
        "thread server: worker, in the kernel": 1, "thread server: worker, own code": 1,
        "self crc32 [kernel]": 2, "self on_received [server]": 1, "total crc32 [kernel]": 2,
        "total _raw_spin_unlock_irq [kernel]": 1}


def test_a_window_holds_exactly_the_completions_of_its_milliseconds():
    window = steady_window("".join(f"{5000 + each // 3}, {each}, 0, 4096\n" for each in range(300)))
    assert (window.start, window.end) == (5.011, 5.095)
    assert window.latencies == list(range(3 * 11, 3 * 95))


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
