"""librdma-nbd, through the scenarios of tests/library and through fio."""

import signal
from itertools import product

import pytest

from harness import KiB, MiB, Server, pattern, wait_for
from harness.library import Engine, Scenario, built
from harness.outage import one_sided_in_soak, short_and_long
from harness.relay import Relay
from harness.strict_card import StrictCard

SIZE = 16 * MiB
HOLE_AND_ZERO = 3
MODES = ["staged", "one-sided", "encrypted"]


def everywhere(names, cases, quick):
    """Runs each case natively and in the lab, where all but the `quick` ones wait for the soak."""
    def in_lab(case):
        return pytest.param("guest", *case,
                            marks=[pytest.mark.lab] + ([] if case in quick else [pytest.mark.soak]))
    return pytest.mark.parametrize(
        f"node, {names}", [*(("native", *case) for case in cases), *map(in_lab, cases)],
        indirect=["node"] + (["mode"] if "mode" in names else []))


@pytest.fixture(params=MODES)
def mode(request):
    """A server's options."""
    if request.param == "encrypted":
        return {"data_path": "staged", "encrypt": True}
    return {"data_path": request.param, "encrypt": "off"}


def start_server(node, name="disk", **options):
    return node.start_server(node.pinnable_image(SIZE, name), **options)


def test_the_calls_that_wait_take_any_range_and_buffer(node, mode):
    server = start_server(node, **mode)
    extents = Scenario(node, "simple", server).finish()
    assert node.read(server.arguments[0], SIZE - 7) == b"the end"
    if mode["data_path"] == "staged":
        assert extents == [[MiB, 0], [MiB, HOLE_AND_ZERO], [MiB, 0]]


def test_only_data_outside_a_registered_buffer_is_copied(node, data_path):
    server = start_server(node, data_path=data_path, encrypt="off")
    before, registered, after = Scenario(node, "copies", server).finish()
    moved, copied, copied_by_libc, allocations, locks, requests = registered
    assert before[:2] == after[:2] == [moved, moved] and copied == 0
    if node.link == "rdma":  # natively, the sanitizer stands between us and libc
        assert before[2] >= moved and copied_by_libc < 256 * requests
        # A caller that has been away takes a lock or two to get its queue back.
        assert allocations == 0 and locks < requests / 4


@pytest.mark.parametrize("scenario", ["copies", "threads"])
def test_a_buffer_stays_registered_while_the_card_may_resend_from_it(guest, scenario):
    server = start_server(guest, data_path="staged")
    Scenario(guest, scenario, server, env=StrictCard(guest, "lost-acks").env).finish()


def test_memory_that_cannot_be_pinned_is_refused_and_still_usable(guest):
    Scenario(guest, "unpinnable", start_server(guest)).finish()


@everywhere("mode, scenario", list(product(MODES, ["event-loop", "threads", "close-in-flight"])),
            quick=[("staged", "event-loop"), ("one-sided", "close-in-flight")])
def test_queues(node, mode, scenario):
    Scenario(node, scenario, start_server(node, **mode)).finish()


def test_a_forked_child_gets_errors_and_leaves_the_parent_alone(node):
    Scenario(node, "forks", start_server(node, encrypt="off")).finish()


def test_bad_arguments_get_an_error_with_a_next_step(native):
    Scenario(native, "bad-arguments", start_server(native, encrypt="off")).finish()


def test_two_handles_on_two_servers_from_two_threads(node):
    servers = [start_server(node, name) for name in "ab"]
    Scenario(node, "two-handles", servers[0], servers[1].target()).finish()
    for server in servers:
        assert node.read(server.arguments[0], 0, len(server.target())) == server.target().encode()


def test_a_caller_that_does_not_poll_has_its_replies_taken_for_it(node):
    server = start_server(node, data_path="staged", encrypt="off")
    Scenario(node, "slow-caller", server).finish()


def test_callbacks_tell_of_outages_and_buffers_stay_registered(node):
    server = Server(node, node.pinnable_image(SIZE), encrypt="off")
    scenario = Scenario(node, "outages", server)
    for word, action in [("starting", server.start), ("live", server.kill),
                         ("waiting", server.start), ("back", server.kill)]:
        scenario.wait_for(word)
        action()
    scenario.finish()


def act(scenario, word, action):
    scenario.wait_for(word)
    action()
    scenario.process.feed(b"\n")


@everywhere("mode", [("staged",), ("encrypted",)], quick=[("staged",)])
def test_a_call_ends_at_its_deadline_and_gives_its_buffer_back(node, mode):
    server = start_server(node, **mode)
    scenario = Scenario(node, "deadlines", server)
    for name in "read 1", "write 1", "read 2", "write 2":
        act(scenario, f"stall {name}", server.pause)
        act(scenario, f"go on {name}", server.resume)
    act(scenario, "stall close", server.pause)
    scenario.finish()
    server.resume()


def test_a_signal_ends_a_wait_unless_it_asks_for_a_restart(native):
    server = Server(native, native.image(SIZE))
    scenario = Scenario(native, "signals", server)
    scenario.wait_for("starting")
    server.start()
    act(scenario, "live", server.kill)
    scenario.wait_for("waiting")
    server.start()
    act(scenario, "back", server.kill)
    scenario.finish()


def test_each_refusal_has_its_code(native):
    Scenario(native, "refusals", start_server(native)).finish()


def test_a_program_changes_its_targets(native):
    server = start_server(native)
    relay = Relay(server)
    scenario = Scenario(native, "new-target", server, server.target(), target=relay.target)
    act(scenario, "moved", relay.cut)
    scenario.finish()


@pytest.mark.parametrize("link", ["rdma", "tcp"])
def test_a_program_that_drops_its_privileges_goes_on_or_is_told_why(guest, link):
    server = start_server(guest, link=link)
    scenario = Scenario(guest, "dropped-privileges", server)
    act(scenario, "dropped", lambda: (server.kill(), server.start()))
    scenario.finish()


@short_and_long("count", 3, 40)
def test_a_server_that_dies_raises_no_signal_in_the_program(siw_guest, count):
    server = start_server(siw_guest, data_path="staged", no_auth=True, wait="20s")
    scenario = Scenario(siw_guest, "write-on", server)
    for kills in range(count):
        scenario.wait_for("writing\n" * (kills + 1))
        server.kill()
        server.start()
    scenario.wait_for("writing\n" * (count + 1))
    scenario.process.kill()


def test_it_can_be_unloaded_once_closed(node):
    node.run([built(node, "tests/unload_library"), built(node, "lib/librdma-nbd.so.0"), node.key,
              start_server(node).target()])


@pytest.mark.parametrize("node, count", [
    ("native", 1000), pytest.param("guest", 30, marks=pytest.mark.lab),
    pytest.param("guest", 1000, marks=[pytest.mark.lab, pytest.mark.soak])], indirect=["node"])
def test_opens_and_closes_leak_nothing(node, count):
    server = start_server(node, no_auth=True)
    resources = node.rdma_resources if node.link == "rdma" else dict
    before = resources()
    scenario = Scenario(node, "open-and-close", server, count)
    scenario.wait_for("\n", timeout=3000)
    # librdmacm may keep the device open for the process.
    wait_for(lambda: resources() | {"ctx": 0} == before | {"ctx": 0}, "all resources to be freed")
    (heap_bytes, mapped_kib), = scenario.finish()
    print(f"the heap grew by {heap_bytes} bytes, and the mappings by {mapped_kib} KiB")
    if node.link == "rdma":  # natively, LeakSanitizer has judged
        # libc keeps some freed blocks, thread stacks and arenas, however many opens there are.
        assert heap_bytes < 24 * 1024 and mapped_kib < 3 * 65536


@everywhere("mode, registers", list(product(MODES, [1, 0])), quick=list(product(MODES, [1])))
def test_verified_fio_with_several_jobs_survives_a_server_kill(node, mode, registers):
    server = start_server(node, **mode)
    load = node.start_load(Engine(node, server, register_buffers=registers))
    server.kill()
    server.start()
    load.wait_for_progress()
    assert "reconnected after" in load.process.stderr
    assert ("encrypted" in load.process.stderr) == (mode["encrypt"] is True)
    assert mode["data_path"] in load.process.stderr and "4 queues" in load.process.stderr
    load.stop()


def test_each_of_64_queues_carries_verified_data(native, mode):
    server = start_server(native, max_buffers="1G", **mode)
    native.load(Engine(native, server), size=256 * KiB, offset_increment=256 * KiB, numjobs=64,
                iodepth=4)


def survive_a_path_loss(load, lose, mend):
    wait_for(lambda: load.process.stderr.count(" from ") + load.process.stderr.count(" is up") == 2,
             "both paths to be up")
    lose()
    wait_for(lambda: "path down" in load.process.stderr, "the path to be missed")
    load.wait_for_progress()
    mend()
    assert "reconnecting for" not in load.process.stderr
    load.stop()


def test_verified_fio_survives_a_lost_path_over_tcp(native, mode):
    server = start_server(native, **mode)
    relay = Relay(server)
    load = native.start_load(Engine(native, server, relay.target, server.target()))
    survive_a_path_loss(load, relay.freeze, relay.mend)


@pytest.mark.soak
@one_sided_in_soak
def test_verified_fio_survives_a_pulled_cable(pair, data_path):
    server = start_server(pair.server, data_path=data_path)
    load = pair.client.start_load(Engine(pair.client, server, *server.addresses))
    survive_a_path_loss(load, pair.cables[0].pull, pair.cables[0].plug)


@pytest.mark.parametrize("options, words", [
    ({"thread": 0}, "give thread=1"),
    ({"target": "ftp://x"}, "rdma://"),
    ({"numjobs": 65}, "at most 64"),
])
def test_the_engine_explains_a_job_that_it_cannot_run(native, options, words):
    engine = Engine(native, start_server(native))
    job = {"name": "job", "thread": 1, **engine.options, **options}
    process = native.run(["fio", *(f"--{name}={value}" for name, value in job.items())],
                         env=engine.env, check=False)
    assert process.status != 0 and words in process.stderr


def test_fio_flushes_trims_and_gives_the_lease_back(native):
    image = native.image(SIZE, data=pattern(MiB))
    server = native.start_server(image)
    engine = Engine(native, server, hipri=1)
    native.run(["fio", "--thread", *(f"--{name}={value}" for name, value in engine.options.items()),
                "--iodepth=4", "--size=1M", "--name=trim", "--rw=trim", "--bs=64k",
                "--name=write", "--stonewall", "--rw=write", "--offset=2M", "--fsync=16",
                "--buffer_pattern=0x07"], env=engine.env)
    assert native.read(image, 0, 3 * MiB) == bytes(2 * MiB) + b"\7" * MiB
    native.start_client(server)


def fio_command(engine, *jobs):
    return ["fio", "--thread", "--size=1M",
            *(f"--{name}={value}" for name, value in engine.options.items()), *jobs]


def test_a_handle_is_fitted_to_its_own_jobs(native):
    server = native.start_server(*(native.image(MiB, name) for name in "ab"))
    engine = Engine(native, server, server.target("a"))
    native.start_client(server, export="a")
    log = native.path("log")
    native.write(log, "fio version 2 iolog\nx add\nx open\nx read 0 4096\nx close\n")
    said = native.run(fio_command(
        engine, "--name=reads", "--numjobs=2", "--name=mix", "--rw=rw", "--rwmixread=100",
        "--name=b", f"--target={server.target('b')}", "--rw=write", "--numjobs=5",
        "--name=other", "--ioengine=null", "--rw=write", "--numjobs=70",
        "--name=log", "--stonewall", f"--read_iolog={log}"), env=engine.env).stderr
    a, b = (line for line in said.splitlines() if " from " in line)
    assert "read-only" in a and "3 queues" in a and "read-write" in b and "5 queues" in b


@pytest.mark.parametrize("memory", ["malloc", "mmap", "mmapshared"])
def test_fio_brings_its_own_memory(native, memory):
    engine = Engine(native, start_server(native))
    native.run(fio_command(engine, "--name=job", "--rw=write", "--verify=crc32c", "--iodepth=4",
                           "--verify_state_save=0", f"--iomem={memory}"), env=engine.env)


@pytest.mark.parametrize("job", [["--rw=randread"], ["--rw=write", "--thinktime=10s"]],
                         ids=["reading", "unflushed"])
def test_a_signal_ends_fio_in_an_outage(native, job):
    server = start_server(native)
    engine = Engine(native, server)
    fio = native.spawn(fio_command(engine, "--name=job", "--time_based", "--runtime=600", *job),
                       env=engine.env)
    wait_for(lambda: any(server.status()["exports"][0]["counters"][name]
                         for name in ("reads", "writes")), "a request")
    server.kill()
    wait_for(lambda: "reconnecting" in fio.stderr, "the outage")
    fio.signal(signal.SIGTERM)
    assert fio.wait() != 0 and "aborted" in fio.stderr
