"""vhost-user-blk under other people's drivers: Linux in qemu, and libblkio over RDMA."""

from contextlib import ExitStack

import pytest

from harness import MiB
from harness.manual import blocks
from harness.node import CHECKOUT
from harness.vm import Vm
from harness.vmm import vhost_client

VERIFIED = ("--rw=randwrite --bsrange=4k-512k --iodepth=16 --verify=crc32c --verify_backlog=32 "
            "--verify_fatal=1 --verify_state_save=0 --fsync=64")
FIO = (f"fio --name=load --directory=/mnt --size=24m --numjobs=2 --ioengine=libaio --direct=1 "
       f"--cpus_allowed=0,1 --cpus_allowed_policy=split {VERIFIED}")


def wait_for_io(client):
    def both_ways():
        counters = client.status()["counters"]
        return counters["reads"], counters["writes"]
    first = both_ways()
    client.wait_for(lambda: all(now > then + 50 for now, then in zip(both_ways(), first)), "I/O")


@pytest.mark.lab
def test_a_linux_guest_works_through_kills_a_resize_and_a_migration(native):
    def start_vm(client, **options):
        command = blocks("docs/vms.md", "With qemu")[1]
        vm = Vm(native, command.replace("/run/vm.sock", client.options["vhost_user"]), **options)
        cleanup.callback(vm.end)
        return vm

    server = native.start_server(f"vm={native.image(128 * MiB)}")
    client = vhost_client(native, server).start()
    with ExitStack() as cleanup:
        vm = start_vm(client)
        assert vm.run("cat /sys/block/vda/serial") == client.status()["export_id"][:20]
        assert vm.run("ls /sys/block/vda/mq").split() == ["0", "1"]
        vm.run("mkfs.ext4 -q /dev/vda; mount -t ext4 -o discard /dev/vda /mnt")
        vm.run(f"(set +e; until [ -e /stop ]; do {FIO} || touch /failed; done; touch /done) "
               ">/fio.log 2>&1 &")
        for program in server, client:
            wait_for_io(client)
            program.kill()
            program.start()
        wait_for_io(client)
        client.control("restart")
        server.control("resize", "vm", "256M")
        vm.run("until [ $(cat /sys/block/vda/size) = 524288 ]; do sleep 0.1; done")

        incoming, address = vhost_client(native, server, incoming="1h"), f"{native.tmpfs}/migration"
        new_vm = start_vm(incoming.start(), incoming=f"unix:{address}")
        native.wait_for(lambda: native.exists(address), "the new qemu")
        wait_for_io(client)
        vm.migrate(f"unix:{address}")
        vm.end()
        wait_for_io(incoming)
        client.stop()
        new_vm.run("touch /stop; until [ -e /done ]; do sleep 0.1; done; cat /fio.log; "
                   "[ ! -e /failed ]; umount /mnt; e2fsck -fn /dev/vda")
        assert "error" not in new_vm.run("dmesg | grep vda")


def test_libblkio_is_served_over_rdma_through_a_kill_of_the_server(guest):
    server = guest.start_server(guest.image(32 * MiB))
    client = vhost_client(guest, server).start()
    fio = guest.spawn(
        f"exec fio --name=load --ioengine={CHECKOUT}/build/tools/vhost-fio.so --size=32m --loops=2 "
        f"--filename={client.options['vhost_user']} --thread {VERIFIED}")
    client.wait_for(lambda: client.status()["counters"]["reads"] > 0, "I/O")
    server.kill()
    server.start()
    fio.check()
    counters = client.status()["counters"]
    assert counters["reconnects"] == 1 and counters["copied_bytes"] < counters["written_bytes"] / 8
