"""The metrics and the alert rules, as Prometheus's own promtool judges them. It needs no guest."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import MiB, pattern
from harness.node import CHECKOUT
from labkit.apt import Apt

pytestmark = pytest.mark.lab  # like the lab, it gets a package from Debian's mirror

ALERTS = CHECKOUT / "tools/package/alerts.yml"

# For each alert: series that must raise it, and the nearest ones that must not.
CASES = {
    "RdmaNbdServerUnhealthy": ({"rdma_nbd_server_healthy": "0x20"},
                               {"rdma_nbd_server_healthy": "1x19 0"}),
    "RdmaNbdExportUnhealthy": ({"rdma_nbd_server_export_healthy": "0x20"},
                               {"rdma_nbd_server_export_healthy": "1x20"}),
    "RdmaNbdServerGone": ({"rdma_nbd_server_healthy": "1x10 stale"},
                          {'rdma_nbd_server_healthy{control="old"}': "1x10 stale",
                           'rdma_nbd_server_healthy{control="new"}': "_x11 1x10"}),
    "RdmaNbdClientUnhealthy": ({"rdma_nbd_client_healthy": "0x20"},
                               {"rdma_nbd_client_healthy": "1x20"}),
    "RdmaNbdClientReconnecting": (
        {'rdma_nbd_client_state_since_seconds{state="reconnecting"}': "5x20"},
        {'rdma_nbd_client_state_since_seconds{state="live"}': "5x20"}),
    "RdmaNbdDiskErrors": ({"rdma_nbd_server_errors_total": "0x15 1x5"},
                          {"rdma_nbd_server_errors_total": "1x20"}),
    "RdmaNbdSpaceLow": tuple(
        {"rdma_nbd_server_size_bytes": "100x20", "rdma_nbd_server_free_bytes": "5x20",
         "rdma_nbd_server_allocated_bytes": f"{allocated}x20"} for allocated in (50, 100)),
    "RdmaNbdMetricsStale": tuple(
        {'node_textfile_mtime_seconds{file="/x/rdma-nbd-server.prom"}': times}
        for times in ("0x20", "0+60x20")),
}


@pytest.fixture(scope="module")
def promtool(tmp_path_factory):
    """Unpacked, since installing Debian's package would start a Prometheus on this host."""
    program = shutil.which("promtool")
    if program is None:
        root = tmp_path_factory.mktemp("prometheus")
        is_split = "promtool" in Apt().dependencies("prometheus")  # since Debian 13
        Apt().unpack(["promtool" if is_split else "prometheus"], root)
        program = root / "usr/bin/promtool"

    def run(*arguments, text=None):
        result = subprocess.run([program, *arguments], input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return run


def test_the_timers_files_are_valid_and_have_what_the_alerts_use(native, promtool):
    env = {"RDMA_NBD_RUNTIME_DIR": f"{native.tmpfs}/run",
           "PATH": f"{native.binaries}:/usr/bin:/bin"}

    def collect():
        native.run([f"{CHECKOUT}/tools/package/write-metrics", native.directory], env=env)
        return "".join(Path(native.path(f"rdma-nbd-{role}.prom")).read_text()
                       for role in ("server", "client"))

    assert collect() == ""
    server = native.start_server(f'a"b={native.image(MiB)}', control=None, env=env)
    native.start_client(server, control=None, env=env).connect().pwrite(pattern(512), 0)
    text = collect()
    promtool("check", "metrics", text=text)
    for name in re.findall(r"rdma_nbd_\w+", ALERTS.read_text()):
        assert f"\n{name}{{" in text


def test_each_alert_fires_when_it_should_and_only_then(promtool, tmp_path):
    assert set(CASES) == set(re.findall(r"alert: (\w+)", ALERTS.read_text()))
    tests = [{
        "name": f"{alert} {'fires' if fires else 'is quiet'}",
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{
            "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)',
            "eval_time": "20m", "exp_samples": [{"labels": "{}", "value": int(fires)}]}],
    } for alert, cases in CASES.items() for fires, series in zip((True, False), cases)]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", tmp_path / "tests.yml")
