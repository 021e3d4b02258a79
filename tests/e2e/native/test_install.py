"""`make install`, and the man pages and completion that it brings."""

import os
import re

import pytest

from harness import CHECKOUT
from harness.install import make, output

PROGRAMS = ["rdma-nbd-server", "rdma-nbd-client"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    make("install", root)
    return root / "opt/x"


def test_uninstall_removes_all_that_install_made(tmp_path):
    make("install", tmp_path)
    unit = (tmp_path / "opt/x/lib/systemd/system/rdma-nbd-server.service").read_text()
    assert "ExecStart=/opt/x/sbin/rdma-nbd-server " in unit and "NoNewPrivileges=yes" in unit
    make("uninstall", tmp_path)
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_man_page_has_every_command_and_flag(prefix, program):
    page = (prefix / f"share/man/man8/{program}.8").read_text().replace("\\-", "-")
    sections = {text.split()[0]: text for text in page.split("\n.SS ")[1:]}
    commands = re.findall(r"^  ([a-z]+) ", output(prefix / "sbin" / program, "--help"), re.M)
    assert "status" in commands and "@" not in page.splitlines()[0]
    for command in commands:
        usage = output(prefix / "sbin" / program, command, "--help")
        flags = re.findall(r"^ {6}(--[-a-z]+)", usage, re.M)
        assert "--help" in flags
        for flag in flags:
            assert f".B {flag}" in sections[command]


@pytest.mark.parametrize("line, offers", [
    ("rdma-nbd-client se", ["serve", "set"]),
    ("rdma-nbd-server export --da", ["--data-path"]),
    ("rdma-nbd-server export --data-path o", ["one-sided"]),
])
def test_completion(prefix, line, offers):
    words = line.split()
    script = (f"PATH={prefix}/sbin:$PATH; . {prefix}/share/bash-completion/completions/{words[0]}; "
              f"COMP_WORDS=({line}); COMP_CWORD={len(words) - 1}; "
              f"_rdma_nbd {words[0]} {words[-1]} {words[-2]}; echo ${{COMPREPLY[*]}}")
    assert sorted(output("bash", "-c", script).split()) == offers


@pytest.mark.parametrize("is_searched", [False, True])
def test_ldconfig_runs_only_for_a_directory_that_the_loader_searches(tmp_path, is_searched):
    stand_in = tmp_path / "ldconfig"
    listed = tmp_path / "lib" if is_searched else "/usr/lib"
    stand_in.write_text(f'#!/bin/sh\nif [ $# = 0 ]; then touch "$0.ran"; '
                        f'else echo "{listed}: (from a file)"; fi\n')
    stand_in.chmod(0o755)
    said = output("env", f"PATH={tmp_path}:{os.environ['PATH']}", "flock", CHECKOUT / "Makefile",
                  "make", "-sC", CHECKOUT, "install-library", "VARIANT=asan", f"PREFIX={tmp_path}")
    assert (tmp_path / "ldconfig.ran").exists() == is_searched
    assert ("LD_LIBRARY_PATH" in said) != is_searched


def test_metrics_are_written_before_node_exporter_has_made_its_directory(native, prefix):
    directory = native.path("node/exporter")
    native.run([prefix / "share/rdma-nbd/write-metrics", directory],
               env={"PATH": f"{prefix}/sbin:/usr/bin:/bin"})
    assert sorted(os.listdir(directory)) == ["rdma-nbd-client.prom", "rdma-nbd-server.prom"]
