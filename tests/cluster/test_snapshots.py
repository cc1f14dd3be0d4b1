"""Harbor's and Daytona's real clients, against a stand-in for Daytona's API."""

import asyncio
import threading

import pytest

from environments.terminal_bench import snapshots
from skyrl_core.config.load import load_config
from skyrl_core.errors import UserError
from skyrl_core.trajectory import Task
from tests.support.daytona import Daytona
from tests.support.tasks import write_task

pytestmark = pytest.mark.slow


@pytest.fixture
def daytona(monkeypatch):
    with Daytona() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("DAYTONA_API_KEY", "key")
        monkeypatch.setenv("DAYTONA_API_URL", f"http://127.0.0.1:{server.server_port}/api")
        sleep = asyncio.sleep
        monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))  # Harbor looks at a build every 5 s
        yield server
        server.shutdown()


def build(folder, dockerfiles, *overrides):
    tasks = [Task(f"t{i}", str(write_task(folder / f"t{i}", dockerfile=text))) for i, text in enumerate(dockerfiles)]
    return snapshots.build_snapshots(load_config(["+recipe=terminal_bench_56gpu", *overrides]), tasks)


def test_each_environment_is_built_once(daytona, tmp_path):
    for _ in range(2):
        assert build(tmp_path, ["FROM debian\n", "FROM alpine\n", "FROM debian\n"]) == 2
    built = sorted((b["buildInfo"]["dockerfileContent"].strip(), b["cpu"], b["memory"]) for b in daytona.builds)
    assert built == [("FROM alpine", 1, 2), ("FROM debian", 1, 2)]


def test_a_failed_build_names_its_task(daytona, tmp_path):
    with pytest.raises(UserError, match=r"no snapshot for:\n  t1: .*no such package$"):
        build(tmp_path, ["FROM debian\n", "FROM debian\nRUN BROKEN\n"])


def test_nothing_is_built_unasked_or_beyond_the_limit(daytona, tmp_path):
    dockerfiles = [f"FROM debian:{number}\n" for number in range(snapshots.MOST_SNAPSHOTS + 1)]
    assert build(tmp_path, dockerfiles, "terminal_bench_config.harbor.auto_snapshot=false") == 0
    with pytest.raises(UserError, match="61 different environments"):
        build(tmp_path, dockerfiles)
    assert daytona.builds == []
