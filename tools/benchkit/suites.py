"""What each suite compares."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .stacks import Nbdkit, NvmeOf, Ours, Perftest, QemuNbd, Stack, StorageDaemon

DEEP = ("randread-4k-32", "randwrite-4k-32")
SHALLOW = ("randread-4k-1", "randwrite-4k-1")
LARGE = ("read-1m-4", "write-1m-4")
DURABLE = ("flush-4k-1", "flush-4k-32", "fua-4k-32")

NBD = Ours("nbd", "rdma-nbd, nbd-client", "nbd", "auto")
ATTACH = Ours("attach", "rdma-nbd, attach on NBD", "attach", "auto")
UBLK = Ours("ublk", "rdma-nbd, ublk", "ublk", "auto")
VHOST = Ours("vhost", "rdma-nbd, vhost-user", "vhost", "auto")
LIBRARY = Ours("library", "rdma-nbd, library", "library", "auto")
LIBRARY_DIRECT = Ours("library-direct", "rdma-nbd, library, --cache none", "library", "auto",
                      server_flags=("--cache", "none"))
NBD_ONE_SIDED = Ours("nbd-one-sided", "rdma-nbd, nbd-client, one-sided", "nbd", "one-sided")
NBD_STAGED = Ours("nbd-staged", "rdma-nbd, nbd-client, staged", "nbd", "staged")
UBLK_ONE_SIDED = Ours("ublk-one-sided", "rdma-nbd, ublk, one-sided", "ublk", "one-sided")
UBLK_STAGED = Ours("ublk-staged", "rdma-nbd, ublk, staged", "ublk", "staged")
DEVICES = (UBLK_ONE_SIDED, UBLK_STAGED, NBD_ONE_SIDED, NBD_STAGED)
LIBRARY_ONE_SIDED = Ours("library-one-sided", "rdma-nbd, library, one-sided", "library",
                         "one-sided")
LIBRARY_STAGED = Ours("library-staged", "rdma-nbd, library, staged", "library", "staged")
SOCKET_STAGED = Ours("socket-staged", "rdma-nbd, staged", "socket", "staged")
TCP_NO_AUTH = Ours("tcp-no-auth", "rdma-nbd, TCP, no key", "socket", "auto", "tcp", "none")
TCP_KEY = Ours("tcp-key", "rdma-nbd, TCP, key", "socket", "auto", "tcp", "plain")
# Encryption rules out the one-sided path, so its cost shows against the staged one.
TCP_STAGED = Ours("tcp-staged", "rdma-nbd, TCP, key, staged", "socket", "staged", "tcp", "plain")
TCP_ENCRYPTED = Ours("tcp-encrypted", "rdma-nbd, TCP, encrypted", "socket", "auto", "tcp")

NVME_OF = NvmeOf("nvme-of", "Kernel NVMe-oF, RDMA")
DAEMON_ON_NVME_OF = StorageDaemon("qsd-nvme-of", "qemu-storage-daemon, kernel NVMe-oF", NVME_OF)
DAEMON_ON_SOCKET = StorageDaemon("qsd-nbd", "qemu-storage-daemon, rdma-nbd's NBD socket",
                                 Ours("socket", "", "socket", "auto"))
NBDKIT = Nbdkit("nbdkit", "nbdkit, TCP")
NBDKITS = (NBDKIT, Nbdkit("nbdkit-serial", "nbdkit, TCP, one thread", is_serial=True))
NBDKIT_SOCKETS = tuple(replace(each, has_device=False) for each in NBDKITS)
QEMU_NBD = QemuNbd("qemu-nbd", "qemu-nbd, TCP")
PERFTEST = Perftest("perftest", "perftest, bare RDMA")


@dataclass
class Comparison:
    """The IOPS of a stack over those of a baseline; in a cost suite, its instructions."""

    stack: Stack
    baseline: Stack
    is_close: bool = False  # a peer then runs beside the stack, job by job


@dataclass
class Suite:
    title: str
    stacks: tuple[Stack, ...]
    jobs: tuple[str, ...]
    comparisons: tuple[Comparison, ...] = ()
    kind: str = "speed"  # or "clients", "counts", "cost"
    medium: str = "tmpfs"  # or a file on a "disk", a "fast disk" or "xfs"; or a "device"
    cache: str = "warm"  # reads come first; or "cold" to empty it before each job, or "none"
    pinned_share: float = 0  # of the file, as the server's budget; 0 for its default
    note: str = ""
    rounds: int = 5  # these three are defaults
    seconds: float = 1
    mebibytes: int = 256

    def rivals(self, chosen: list[Stack]) -> dict[str, list[Stack]]:
        """By stack, the chosen peers that run beside it."""
        rivals: dict[str, list[Stack]] = {}
        for each in self.comparisons:
            if each.is_close and each.baseline in chosen and not isinstance(each.baseline, Ours):
                rivals.setdefault(each.stack.name, []).append(each.baseline)
        return rivals


def cost_suite(title: str, medium: str, stacks: tuple[Stack, ...], jobs: tuple[str, ...],
               note: str, cache: str = "warm", pinned_share: float = 0, mebibytes: int = 32,
               peer: Stack = NVME_OF) -> Suite:
    """The peer is the last of its stacks."""
    return Suite(f"Instructions: {title}", (*stacks, peer), jobs, (), "cost", medium, cache,
                 pinned_share, note, rounds=1, seconds=0.25, mebibytes=mebibytes)


ALL_HITS = "Every read hits the server's page cache."

# In the order of the report.
SUITES = {
    "cost-disk": cost_suite(
        "a file on ext4", "disk", (LIBRARY, UBLK, ATTACH, NBD, LIBRARY_STAGED),
        DEEP + SHALLOW + LARGE, ALL_HITS),
    "cost-vhost": cost_suite(
        "vhost-user-blk, on a file on ext4", "disk", (VHOST, DAEMON_ON_SOCKET),
        DEEP + SHALLOW + LARGE, f"libblkio is the driver. {ALL_HITS}", peer=DAEMON_ON_NVME_OF),
    "cost-hot": cost_suite(
        "a partly hot file on ext4", "disk", (LIBRARY, UBLK, LIBRARY_STAGED),
        ("hot-4k-32", "hot-4k-1"), f"The file is four times the budget for pins. {ALL_HITS}",
        pinned_share=0.25, mebibytes=256),
    "cost-cold": cost_suite(
        "a cold file on ext4", "fast disk", (LIBRARY, UBLK, LIBRARY_DIRECT),
        (*DEEP, SHALLOW[0], LARGE[0]),
        "Each job starts with none of the file in the server's page cache. NVMe-oF uses O_DIRECT.",
        # Through the page cache, it fails some reads of a file that is partly cached.
        cache="cold", mebibytes=256, peer=replace(NVME_OF, is_direct=True)),
    "cost-mixed": cost_suite(
        "mixed loads and flushes on ext4", "fast disk", (LIBRARY, UBLK, NBD),
        ("mixed-4k-32", "mixed-4k-1", *DURABLE), f"{ALL_HITS} A flush is counted with its writes."),
    "cost-xfs": cost_suite("a file on XFS", "xfs", (LIBRARY,), DEEP + SHALLOW + LARGE, ALL_HITS),
    "cost-device": cost_suite(
        "a block device, with O_DIRECT", "device", (LIBRARY, UBLK, ATTACH),
        DEEP + SHALLOW + LARGE + DURABLE, "No read hits a cache. The device has no write cache.",
        cache="none"),
    "cost-tmpfs": cost_suite("a file on tmpfs", "tmpfs", (LIBRARY_ONE_SIDED, UBLK_ONE_SIDED),
                             DEEP + SHALLOW + LARGE, ""),
    "disk": Suite(
        "A file on a disk", (UBLK, NBD, NVME_OF, *NBDKITS, QEMU_NBD), DEEP,
        (Comparison(UBLK, NVME_OF, is_close=True), Comparison(NBD, NVME_OF, is_close=True),
         *(Comparison(NBD, peer, is_close=True) for peer in NBDKITS), Comparison(NBD, QEMU_NBD)),
        medium="disk", note="Reads hit the server's page cache, as far as the file fits in it."),
    "tmpfs": Suite(
        "A file on tmpfs", (LIBRARY_ONE_SIDED, *DEVICES, NVME_OF, *NBDKITS, QEMU_NBD, PERFTEST),
        DEEP + SHALLOW + LARGE,
        (Comparison(LIBRARY_ONE_SIDED, NVME_OF, is_close=True),
         Comparison(UBLK_ONE_SIDED, NVME_OF, is_close=True),
         Comparison(UBLK_STAGED, NVME_OF, is_close=True),
         Comparison(NBD_ONE_SIDED, NVME_OF, is_close=True),
         Comparison(NBD_STAGED, NVME_OF, is_close=True),
         *(Comparison(peer, NVME_OF) for peer in (*NBDKITS, QEMU_NBD, PERFTEST)))),
    "clients": Suite("Many clients on one server", (SOCKET_STAGED,), DEEP[:1], kind="clients"),
    "counts": Suite("Counts for each request", DEVICES, DEEP, kind="counts"),
    "native": Suite(
        "The TCP link, with fio's nbd engine",
        (TCP_NO_AUTH, TCP_KEY, TCP_STAGED, TCP_ENCRYPTED, *NBDKIT_SOCKETS), DEEP + LARGE,
        (*(Comparison(TCP_NO_AUTH, peer, is_close=True) for peer in NBDKIT_SOCKETS),
         Comparison(TCP_KEY, TCP_NO_AUTH, is_close=True),
         Comparison(TCP_ENCRYPTED, TCP_KEY, is_close=True),
         Comparison(TCP_ENCRYPTED, TCP_STAGED))),
}
