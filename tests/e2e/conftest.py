"""The fixtures of the end-to-end tests. See docs/dev/testing.md."""

import os
import zlib

import pytest

pytest.register_assert_rewrite("harness")

from harness import UBLK  # noqa: E402
from harness.guest_node import Lab  # noqa: E402
from harness.node import NativeNode, Trial  # noqa: E402
from labkit import Native  # noqa: E402

# The tests of each of these go to one job, so that their guests boot once. The longest come first.
GROUPS = {"pair": "pair", "systemd_guest": "systemd", "systemd_pair": "systemd", "siw_guest": "siw",
          "old_guest": "old", "counting_guest": "counting"}
GUEST_FIXTURES = {"guest", *GROUPS}
TEST_TIMEOUT = int(os.environ.get("RDMA_NBD_TEST_TIMEOUT", 600))
TRIAL = pytest.StashKey()
PASSED = pytest.StashKey()


def group_of(item):
    return next((group for name, group in GROUPS.items() if name in item.fixturenames), None)


def leave_the_matrix_to_soak(items):
    """Of a lab test's cases, `make test` runs one. Its name picks which, so tests differ in it."""
    cases = {}
    for item in items:
        if item.get_closest_marker("lab") and not item.get_closest_marker("soak"):
            cases.setdefault((item.path, item.originalname), []).append(item)
    for (_, name), group in cases.items():
        del group[zlib.crc32(name.encode()) % len(group)]
        for item in group:
            item.add_marker("soak")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if GUEST_FIXTURES & set(item.fixturenames):
            item.add_marker("lab")
        if group_of(item):
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    leave_the_matrix_to_soak(items)
    order = [*GROUPS.values(), None]
    items.sort(key=lambda item: order.index(group_of(item)))
    if "soak" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item):
    if item.get_closest_marker("soak") or TRIAL not in item.stash:
        yield
        return
    with item.stash[TRIAL].watchdog(TEST_TIMEOUT):
        yield


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if call.when == "call":
        item.stash[PASSED] = call.excinfo is None
    if report.failed and TRIAL in item.stash:
        report.sections.append(("commands and logs", item.stash[TRIAL].transcript()))


@pytest.fixture(scope="session")
def host():
    with Native() as machine:
        yield machine


@pytest.fixture(scope="session")
def lab():
    with Lab() as guests:
        yield guests


@pytest.fixture
def trial(request, host, lab):
    trial = request.node.stash[TRIAL] = Trial()
    yield trial
    trial.finish(request.node.stash.get(PASSED, False))


@pytest.fixture
def native(host, trial):
    """The host: TCP on loopback, and by default the sanitized programs."""
    return NativeNode(host, trial)


@pytest.fixture
def guest(lab, trial):
    """A two-CPU guest on Linux 6.12, with RDMA."""
    return lab.single("6.12", trial)


@pytest.fixture
def old_guest(lab, trial):
    """The same on Linux 6.1."""
    return lab.single("6.1", trial)


@pytest.fixture
def siw_guest(lab, trial):
    """The same on Linux 6.12, with Soft-iWARP in the place of Soft-RoCE."""
    return lab.single("6.12", trial, fabric="siw")


@pytest.fixture
def counting_guest(lab, trial):
    """A one-CPU guest in which a nanosecond of CPU time is one instruction, on any host."""
    return lab.counting(trial)


@pytest.fixture
def pair(lab, trial):
    """Two one-CPU guests joined by two cables."""
    return lab.pair(trial)


@pytest.fixture
def systemd_guest(lab, trial):
    """A guest with systemd and udev, booted for this test alone."""
    return lab.with_systemd(trial)


@pytest.fixture
def systemd_pair(lab, trial):
    """A server guest, and a client guest with systemd."""
    return lab.pair_with_systemd(trial)


@pytest.fixture(params=["native", pytest.param("guest", marks=pytest.mark.lab)])
def node(request):
    """Runs a test twice: natively over TCP, and in the lab over RDMA."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["staged", "one-sided"])
def data_path(request):
    return request.param


@pytest.fixture(params=[{}, UBLK], ids=["nbd", "ublk"])
def front_end(request):
    """A client's options, for an NBD socket and then for a ublk device."""
    return request.param
