"""What each suite compares, and the ratios that we aim for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from .stacks import Nbdkit, NvmeOf, Ours, Perftest, QemuNbd, Stack

DEEP = ("randread-4k-32", "randwrite-4k-32")
SHALLOW = ("randread-4k-1", "randwrite-4k-1")
LARGE = ("read-1m-4", "write-1m-4")
DURABLE = ("flush-4k-1", "flush-4k-32", "fua-4k-32")

NBD = Ours("nbd", "rdma-nbd, nbd-client", "nbd", "auto")
ATTACH = Ours("attach", "rdma-nbd, attach on NBD", "attach", "auto")
UBLK = Ours("ublk", "rdma-nbd, ublk", "ublk", "auto")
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
    targets: dict[str, float] = field(default_factory=dict)  # by job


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
        """By stack, the chosen peers against which it has a target."""
        rivals: dict[str, list[Stack]] = {}
        for each in self.comparisons:
            if each.targets and each.baseline in chosen and not isinstance(each.baseline, Ours):
                rivals.setdefault(each.stack.name, []).append(each.baseline)
        return rivals


def targets(deep: float | None = None, shallow: float | None = None,
            large: float | None = None) -> dict[str, float]:
    return {job: ratio for jobs, ratio in ((DEEP, deep), (SHALLOW, shallow), (LARGE, large))
            for job in jobs if ratio}


def cost_suite(title: str, medium: str, stacks: tuple[Stack, ...], jobs: tuple[str, ...],
               note: str, limits: dict[str, tuple[float, ...]] | None = None, cache: str = "warm",
               pinned_share: float = 0, mebibytes: int = 32) -> Suite:
    """`limits` has the targets of a stack, by its name, for the first jobs."""
    comparisons = tuple(Comparison(stack, NVME_OF, dict(zip(jobs, limits[stack.name])))
                        for stack in stacks if limits and stack.name in limits)
    # Through the page cache, it fails some reads of a file that is partly cached.
    peer = replace(NVME_OF, is_direct=cache == "cold")
    return Suite(f"Instructions: {title}", (*stacks, peer), jobs, comparisons, "cost", medium,
                 cache, pinned_share, note, rounds=1, seconds=0.25, mebibytes=mebibytes)


ALL_HITS = "Every read hits the server's page cache."

# In the order of the report.
SUITES = {
    "cost-disk": cost_suite(
        "a file on ext4", "disk", (LIBRARY, UBLK, ATTACH, NBD, LIBRARY_STAGED),
        DEEP + SHALLOW + LARGE, ALL_HITS,
        {"library": (0.3, 0.55, 0.45, 0.7, 0.1, 0.6), "ublk": (0.75, 1.05, 0.95, 1.2, 0.45, 0.9),
         "nbd": (1.1, 1.6, 1.3, 1.6, 1.2, 2.1)}),
    "cost-hot": cost_suite(
        "a partly hot file on ext4", "disk", (LIBRARY, UBLK, LIBRARY_STAGED),
        ("hot-4k-32", "hot-4k-1"), f"The file is four times the budget for pins. {ALL_HITS}",
        pinned_share=0.25, mebibytes=256),
    "cost-cold": cost_suite(
        "a cold file on ext4", "fast disk", (LIBRARY, UBLK, LIBRARY_DIRECT),
        (*DEEP, SHALLOW[0], LARGE[0]),
        "Each job starts with none of the file in the server's page cache. NVMe-oF uses O_DIRECT.",
        cache="cold", mebibytes=256),
    "cost-mixed": cost_suite(
        "mixed loads and flushes on ext4", "fast disk", (LIBRARY, UBLK, NBD),
        ("mixed-4k-32", "mixed-4k-1", *DURABLE), f"{ALL_HITS} A flush is counted with its writes."),
    "cost-xfs": cost_suite("a file on XFS", "xfs", (LIBRARY,), DEEP + SHALLOW + LARGE, ALL_HITS),
    "cost-device": cost_suite(
        "a block device, with O_DIRECT", "device", (LIBRARY, UBLK, ATTACH),
        DEEP + SHALLOW + LARGE + DURABLE, "No read hits a cache. The device has no write cache.",
        {"library": (0.5, 0.6), "ublk": (0.95, 1.05)}, cache="none"),
    "cost-tmpfs": cost_suite("a file on tmpfs", "tmpfs", (LIBRARY_ONE_SIDED, UBLK_ONE_SIDED),
                             DEEP + SHALLOW + LARGE, ""),
    "disk": Suite(
        "A file on a disk", (UBLK, NBD, NVME_OF, *NBDKITS, QEMU_NBD), DEEP,
        (Comparison(UBLK, NVME_OF, targets(1.0)), Comparison(NBD, NVME_OF, targets(1.0)),
         *(Comparison(NBD, peer, targets(2.0)) for peer in NBDKITS), Comparison(NBD, QEMU_NBD)),
        medium="disk", note="Reads hit the server's page cache, as far as the file fits in it."),
    "tmpfs": Suite(
        "A file on tmpfs", (LIBRARY_ONE_SIDED, *DEVICES, NVME_OF, *NBDKITS, QEMU_NBD, PERFTEST),
        DEEP + SHALLOW + LARGE,
        (Comparison(LIBRARY_ONE_SIDED, NVME_OF, targets(2.0)),
         Comparison(UBLK_ONE_SIDED, NVME_OF, targets(1.5, 1.0, 1.0)),
         Comparison(UBLK_STAGED, NVME_OF, targets(1.2, 0.6, 1.0)),
         Comparison(NBD_ONE_SIDED, NVME_OF, targets(1.2, 0.5, 0.9)),
         Comparison(NBD_STAGED, NVME_OF, targets(1.0, 0.45, 0.9)),
         *(Comparison(peer, NVME_OF) for peer in (*NBDKITS, QEMU_NBD, PERFTEST)))),
    "clients": Suite("Many clients on one server", (SOCKET_STAGED,), DEEP[:1], kind="clients"),
    "counts": Suite("Counts for each request", DEVICES, DEEP, kind="counts"),
    "native": Suite(
        "The TCP link, with fio's nbd engine",
        (TCP_NO_AUTH, TCP_KEY, TCP_STAGED, TCP_ENCRYPTED, *NBDKIT_SOCKETS), DEEP + LARGE,
        (*(Comparison(TCP_NO_AUTH, peer, targets(1.5)) for peer in NBDKIT_SOCKETS),
         Comparison(TCP_KEY, TCP_NO_AUTH, targets(deep=0.98, large=0.98)),
         Comparison(TCP_ENCRYPTED, TCP_KEY, targets(deep=0.7, large=0.7)),
         Comparison(TCP_ENCRYPTED, TCP_STAGED))),
}
