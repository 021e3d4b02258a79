"""`status` on both sides, and the client's `set`."""

import json
import re
import time

from harness import MiB, assert_explains, nbd_error, pattern, start_write
from harness.programs import Client, Server


def test_both_sides_show_the_session_and_its_traffic(native):
    before = time.time()
    client = native.serve(native.image(4 * MiB))
    disk = client.connect()
    disk.pwrite(pattern(8192), 0)
    disk.pread(4096, 0)

    ours, theirs = client.status(), client.server.status()
    export, = theirs["exports"]
    session, = export["sessions"]
    assert (ours["state"], ours["healthy"], ours["reason"]) == ("live", True, None)
    assert (theirs["state"], theirs["healthy"], theirs["last_error"]) == ("serving", True, None)
    assert before <= theirs["since"] <= ours["since"] <= ours["time"] <= time.time()
    assert (ours["pid"], ours["socket"]) == (client.pid, client.socket)
    assert (ours["session"], ours["export_id"]) == (session["id"], export["id"])
    assert session["writer"] and f"pid {client.pid}" in session["client"]
    for side in ours, export:
        assert side["size_bytes"] == 4 * MiB
        assert [side["counters"][name] for name in (
            "reads", "read_bytes", "writes", "written_bytes", "errors")] == [1, 4096, 1, 8192, 0]
        assert side["latency_seconds"]["disk"]["p999"] > 0
    assert ours["latency_seconds"]["network"]["p999"] > 0
    for path, in ours["paths"], session["paths"]:
        assert (path["state"], path["data_path"], path["encrypted"]) == ("up", "staged", True)
    assert re.match(r"disk: live for \d", client.control("status").stdout)
    assert f"session {session['id'][:8]}" in client.server.control("status").stdout


def test_an_outage_shows_and_a_time_out_of_zero_ends_it(native):
    client = native.serve(native.image(MiB))
    disk = client.connect()
    client.control("set", reconnect_timeout="5m")
    client.server.kill()
    cookie = start_write(disk, pattern(512), 0)
    client.wait_for(lambda: client.status()["state"] == "reconnecting", "the outage")
    client.wait_for(lambda: client.status()["oldest_request_seconds"], "the waiting request")

    status = client.status()
    assert client.server.address in status["reason"] and status["paths"][0]["state"] == "down"
    assert 0 < status["reconnect_left_seconds"] < status["reconnect_timeout_seconds"] == 300
    shown = client.control("status", check=False)
    assert shown.status == 1 and "left of 5 min" in shown.stdout

    client.control("set", reconnect_timeout=0)
    with nbd_error("EIO"):
        while not disk.aio_command_completed(cookie):
            disk.poll(-1)
    assert client.status()["state"] == "failed"
    assert_explains(client.control("set", reconnect_timeout="1m", check=False).stderr, "for good")
    client.stop(status=1)


def test_a_path_that_is_down_is_unhealthy(native):
    server = native.start_server("memory:1M")
    client = native.start_client(server, f"tcp://127.0.0.1:{native.free_port()}")
    status = client.status()
    assert (status["state"], status["healthy"]) == ("live", False)
    assert "1 of 2 paths down" in status["reason"]
    assert [path["state"] for path in status["paths"]] == ["up", "down"]


def test_a_writer_that_is_cut_off_shows_with_its_lease(native):
    client = native.serve(native.image(MiB))
    client.connect().pwrite(pattern(512), 0)
    client.kill()

    def session():
        return client.server.status()["exports"][0]["sessions"][0]
    client.server.wait_for(lambda: session()["state"] == "away" and session()["lease_left_seconds"],
                           "the writer to be missed")
    assert 0 < session()["lease_left_seconds"] <= 600
    assert "lost" in client.server.status()["last_error"]


def test_programs_that_wait_at_start_say_what_for(native):
    image = native.image(MiB)
    native.start_server(image)
    server = Server(native, image, wait="forever").spawn()
    client = Client(native, server, wait="forever").spawn()
    for program, word in (server, image), (client, server.address):
        program.wait_for_log("waiting")
        status = program.status()
        assert (status["state"], status["healthy"]) == ("starting", False)
        assert word in status["reason"]


def test_a_client_is_found_by_any_path_to_its_socket(native):
    native.os("symlink", native.directory, native.path("link"))
    client = native.start_client(native.start_server("memory:1M"),
                                 socket=native.path("link/nbd.sock"))
    assert client.status()["socket"] == native.path("nbd.sock")
    for path in native.path("nbd.sock"), "./link/nbd.sock":
        native.run(f"cd {native.directory} && {client.binary} status {path} "
                   f"--control {client.options['control']}")


def test_watch_shows_rates(native):
    client = native.serve("memory:1M")
    disk = client.connect()
    watchers = [native.spawn([each.binary, "status", flag, "--control", each.options["control"]])
                for each, flag in ((client, "--watch"), (client.server, "--interval=20ms"))]

    def all_show_a_rate():
        disk.pread(4096, 0)
        return all(re.search(r"reads .*; now [1-9]\d*/s", each.stdout) for each in watchers)
    native.wait_for(all_show_a_rate, "a rate")
    assert "latency" in client.control("status").stdout
    native.wait_for(lambda: "latency" not in watchers[0].stdout.split("\n\n")[-2],
                    "an interval with no request")
    for watcher in watchers:
        watcher.kill()


def test_prometheus_text_is_grouped_and_quoted(native):
    server = native.start_server('a"b\\c=memory:1M', "plain=memory:2M")
    client = native.start_client(server, export="plain")
    client.connect().pwrite(pattern(512), 0)
    label = r'\w+="(?:[^"\\]|\\.)*"'
    for program in client, server:
        text = program.control("status", prometheus=True).stdout
        families = []
        for line in text.splitlines():
            if line.startswith("# TYPE"):
                families.append(line.split()[2])
            elif not line.startswith("# HELP"):
                name = f"{families[-1]}(_bucket|_sum|_count)?"
                assert re.fullmatch(rf"{name}\{{{label}(,{label})*\}} [\d.e+-]+", line)
        assert len(families) == len(set(families))
        assert re.search(r'_written_bytes_total\{.*export="plain"\} 512\n', text)
    assert r'export="a\"b\\c"} 1048576' in text


def test_each_session_has_counters_that_outlast_its_connections(native):
    server = native.start_server(native.image(MiB), writers=2)
    noisy, quiet = native.start_client(server), native.start_client(server)
    disk = noisy.connect()
    disk.pwrite(pattern(8192), 0)
    noisy.pause()
    server.wait_for(lambda: server.status()["exports"][0]["sessions"][-1]["state"] == "away",
                    "the paused client to be dropped")
    noisy.resume()
    disk.pwrite(pattern(4096), 0)
    quiet.connect().pwrite(pattern(512), 0)

    session = noisy.status()["session"]
    assert {each["id"]: each["counters"]["written_bytes"]
            for each in server.status()["exports"][0]["sessions"]} == {
        session: 12288, quiet.status()["session"]: 512}
    assert re.search(rf'_session_written_bytes_total\{{.*session="{session}",host=.*\}} 12288\n',
                     server.control("status", prometheus=True).stdout)
    noisy.stop()
    assert server.status()["exports"][0]["counters"]["written_bytes"] == 12800


def test_histograms_agree_with_the_percentiles(native):
    client = native.serve(native.image(MiB))
    client.connect().pwrite(pattern(512), 0)
    for side, part in (client.status(), "total"), (client.server.status()["exports"][0], "disk"):
        histogram = side["latency_histograms"][part]
        only = histogram["sum_seconds"]
        assert histogram["count"] == 1
        assert abs(side["latency_seconds"][part]["p50"] - only) <= 0.13 * only
        assert histogram["buckets"] == {
            bound: int(only < float(bound)) for bound in histogram["buckets"]}
    text = client.server.control("status", prometheus=True).stdout
    assert re.search(r'_request_duration_seconds_bucket\{.*part="disk",le="\+Inf"\} 1\n', text)
    assert f'version="{client.status()["version"]}"}} 1\n' in text


def test_allocated_space_follows_the_writes(native):
    image = native.path("sparse")
    server = native.start_server(image, "memory:1M", size="8M")
    sparse, memory = server.status()["exports"]
    assert sparse["allocated_bytes"] < MiB < sparse["free_bytes"]
    assert memory["allocated_bytes"] is memory["free_bytes"] is None
    native.start_client(server, export="sparse").connect().pwrite(pattern(2 * MiB), 0)
    server.wait_for(lambda: server.status()["exports"][0]["allocated_bytes"] >= 2 * MiB, "space")


def test_control_characters_never_reach_the_terminal(native):
    image = native.image(MiB, name="a\x1b[2Jb")
    server = native.start_server(f"disk={image}")
    assert "a\\x1b[2Jb" in server.control("status").stdout
    assert server.status()["exports"][0]["source"].endswith("a\\x1b[2Jb")


def test_a_package_script_can_ask_what_a_restart_would_lose(native):
    env = {"RDMA_NBD_RUNTIME_DIR": f"{native.tmpfs}/run"}

    def ask(*words):
        return native.run([native.server_binary, "status", "--safe-to-restart", *words],
                          env=env, check=False)
    assert ask().status == 0
    native.start_server(native.image(MiB), control=None, env=env)
    assert ask().status == 0
    native.run([native.server_binary, "add", f"extra={native.path('extra')}", "--size=1M"], env=env)
    assert_explains(ask().stderr, "extra", "config file")
    native.run([native.server_binary, "remove", "extra"], env=env)
    server = native.start_server("scratch=memory:1M", control=None, env=env)
    assert ask().status == 1
    assert_explains(ask().stderr, "scratch")
    server.pause()
    unanswered = ask("--timeout=50ms")
    assert unanswered.status == 1 and "not answered" in unanswered.stderr


def test_a_bare_command_finds_the_running_programs(native):
    directory = f"{native.tmpfs}/run"
    default = {"control": None, "env": {"RDMA_NBD_RUNTIME_DIR": directory}}

    def run(*words):
        return native.run([native.client_binary, *words], env=default["env"], check=False)

    def timeouts(*words):
        return {status["export"]: status["reconnect_timeout_seconds"] for status in
                map(json.loads, run("status", "--json", *words).stdout.splitlines())}
    assert run("status").status == 1
    assert_explains(run("status").stderr, "no client is running")

    server = native.start_server("a=memory:1M", "b=memory:1M", **default)
    first = native.start_client(server, export="a", **default)
    assert native.stat(directory).st_mode & 0o777 == 0o700
    assert native.stat(f"{directory}/client-{first.pid}.sock").st_mode & 0o777 == 0o600
    assert run("set", "--reconnect-timeout=forever").status == 0

    second = native.start_client(server, export="b", **default)
    assert_explains(run("set", "--reconnect-timeout=1s").stderr,
                    f"client-{first.pid}.sock (", f"client-{second.pid}.sock (")
    assert run("set", "b", "--reconnect-timeout=7s").status == 0
    assert timeouts() == {"a": None, "b": 7}
    assert timeouts(first.socket) == {"a": None}

    second.kill()
    native.wait_for(lambda: run("status").status == 0, "the dead client's socket to be dropped")
    first.stop()
    # The killed client's samples stay, for one that resumes its session.
    own, record = sorted(native.os("listdir", directory))
    assert own == f"server-{server.pid}.sock" and record.endswith(".record")
