"""The lab's cables and power switch do what the tests of failures rely on."""

import pytest

from harness import CHECKOUT, MachineDied, wait_for


def reaches(node, address):
    return node.run(["busybox", "ping", "-c1", "-W1", "-s8000", address], check=False).status == 0


def test_a_pulled_cable_carries_nothing_while_the_other_works(pair):
    first, second = pair.server.addresses
    wait_for(lambda: reaches(pair.client, first), "the first cable")
    pair.cables[0].pull()
    assert not reaches(pair.client, first)
    wait_for(lambda: reaches(pair.client, second), "the second cable")
    pair.cables[0].plug()
    wait_for(lambda: reaches(pair.client, first), "the first cable again")


def test_a_power_off_loses_only_what_was_not_synced(pair):
    node = pair.server
    process = node.spawn(["sleep", "600"])
    node.write(node.path("synced"), "kept")
    node.os("sync")
    node.write(node.path("synced"), "lost", offset=0)
    node.power_off()
    with pytest.raises(MachineDied):
        process.wait()
    node.boot()
    assert node.read_text(node.path("synced")) == "kept"
    wait_for(lambda: reaches(pair.client, node.address), "the cable")


@pytest.mark.soak
@pytest.mark.lab
@pytest.mark.parametrize("kernel", ["6.12", pytest.param("backports", marks=pytest.mark.soak)])
def test_the_lab_command_gives_soft_iwarp_in_place_of_soft_roce(native, kernel):
    links = native.run([CHECKOUT / "tools/lab", "--kernel", kernel, "--fabric", "siw", "rdma",
                        "link"], timeout=600).stdout
    assert "siw0/1 state ACTIVE" in links and "netdev lab0" in links and "rxe" not in links


@pytest.mark.soak
@pytest.mark.lab
def test_the_lab_command_passes_on_streams_and_status_and_writes_only_to_shares(native):
    script = (f"cat >{native.tmpfs}/shared; echo x >{native.directory}/forgotten; "
              "rdma link; echo complaint >&2; exit 3")
    process = native.run([CHECKOUT / "tools/lab", "--share", native.tmpfs, "sh", "-ec", script],
                         input=b"typed", check=False, timeout=600)
    assert process.status == 3
    assert "rxe0/1 state ACTIVE" in process.stdout and process.stderr.endswith("complaint\n")
    assert native.read_text(f"{native.tmpfs}/shared") == "typed"
    assert not native.exists(native.path("forgotten"))
