"""The installed library: its symbols, its manual and its examples."""

import re
import subprocess

import pytest

from harness import MiB, pattern
from harness.install import make, output
from harness.library import stranger_env
from harness.node import CHECKOUT

FUNCTIONS = set(re.findall(r"\b(rdma_nbd_\w+)\(", (CHECKOUT / "client/lib/rdma-nbd.h").read_text()))
NEW_IN_0_3 = {f"rdma_nbd_{name}" for name in
              ("add_target", "last_reason", "remove_target", "set_timeout")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("root")
    make("install", directory)
    return directory


def symbols(which, *files):
    return {line.split()[-1] for line in output("nm", *which.split(), *files).splitlines()
            if len(line.split()) > 1}


def test_it_exports_the_header_with_versions_and_nothing_else(root):
    exported = symbols("--dynamic --defined-only", root / "opt/x/lib/librdma-nbd.so.0")
    versions = {name: "RDMA_NBD_0.3" if name in NEW_IN_0_3 else "RDMA_NBD_0.1"
                for name in FUNCTIONS}
    assert exported == {*versions.values(), *map("@@".join, versions.items())}
    page = (root / "opt/x/share/man/man3/librdma-nbd.3").read_text()
    assert [name for name in FUNCTIONS if f"{name}(" not in page] == []


def test_it_calls_nothing_that_belongs_to_the_program(root):
    used = symbols("--dynamic --undefined-only", root / "opt/x/lib/librdma-nbd.so.0")
    forbidden = re.compile(r"(__)?(std(in|out|err)|v?[fd]?printf|f?puts|fwrite|fopen|perror|syslog|"
                           r"_?exit|abort|(cxa_)?atexit|signal|sigaction|setrlimit|setenv|"
                           r"setlocale|pthread_atfork|pthread_key_create)(64|_chk)?(@|$)")
    assert any(name.startswith("pthread_create") for name in used)
    assert [name for name in used if forbidden.match(name)] == []


def test_the_engine_uses_only_the_public_functions():
    objects = CHECKOUT / "build/asan/obj"
    private = symbols("--extern-only --defined-only", *objects.glob("client/lib/*.o"),
                      *objects.glob("client/session/*.o"))
    used = symbols("--undefined-only", *objects.glob("tools/fio/*.o"))
    assert "rdma_nbd_submit" in used and used & private <= FUNCTIONS


def test_the_header_is_plain_c_and_cplusplus(root):
    header = root / "opt/x/include/rdma-nbd.h"
    for language in ["-xc", "-std=c99"], ["-xc++", "-std=c++11"]:
        output("gcc", *language, "-pedantic", "-Wall", "-Werror", "-fsyntax-only", header)


@pytest.mark.parametrize("example, size", [("read-block", 512), ("load-export", 20 * MiB + 512)])
def test_an_example_builds_against_the_installed_files_and_runs(native, root, example, size):
    program, copy = native.path(example), native.path("copy")
    subprocess.run(
        f"cc -Wall -Werror -o {program} {root}/opt/x/share/doc/librdma-nbd-dev/examples/{example}.c"
        " $(pkg-config --cflags --libs librdma-nbd)", shell=True, check=True,
        env={"PATH": "/usr/bin", "PKG_CONFIG_PATH": f"{root}/opt/x/lib/pkgconfig",
             "PKG_CONFIG_SYSROOT_DIR": root})
    data = pattern(20 * MiB + 512)
    server = native.start_server(native.image(data=data), read_only=True)
    env = " ".join(f"{name}={value}" for name, value in stranger_env(native).items())
    # As a user with a key of their own, in the default place.
    native.run(f"install -Dm600 {native.key} {native.path('config/rdma-nbd/key.psk')}")
    native.run(f"unshare --map-user=1000 env {env} XDG_CONFIG_HOME={native.path('config')} "
               f"LD_LIBRARY_PATH={root}/opt/x/lib {program} {server.target()} >{copy}")
    assert native.read(copy) == data[:size]
