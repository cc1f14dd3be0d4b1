"""The fork server of a job on CPUs: a fork must be like the process that Python would have started."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from skyrl_core.config.load import load_config
from skyrl_core.placement.gpus import GpuSurvey
from skyrl_core.runtime.forks import SWITCH, starting
from skyrl_core.runtime.forks.starting import fork_server, forks_actors
from tests.support.fork_server import cold, python_path
from tests.support.jobs import ROOT
from tests.support.waiting import wait_until

PRELOADED = """
import os
os.environ["SET_BY_IMPORT"] = "yes"
"""
DESCRIBE = """
import json, os, sys
print(json.dumps({
    "forked": "preloaded" in sys.modules,
    "arguments": sys.argv[1:],
    "directory": os.getcwd(),
    "variables": dict(os.environ),
    "path": sys.path,
    "input": sys.stdin.read(),
}))
sys.exit(7)
"""
WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
SPAWN = """
import multiprocessing, sys

def answer(pipe):
    pipe.send(("preloaded" in sys.modules, multiprocessing.parent_process().is_alive()))

if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=answer, args=(theirs,))
    child.start()
    print(ours.recv())
    child.join()
    print(child.exitcode)
"""


@contextmanager
def serving(folder, source=PRELOADED):
    (folder / "preloaded.py").write_text(source)
    path = os.pathsep.join([str(folder), *sys.path])
    with fork_server(["preloaded"], cold() | {"PYTHONPATH": path, "SERVER_ONLY": "1"}) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def launcher(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("forks")) as launcher:
        yield launcher


def describe(launcher, folder, **variables):
    (folder / "describe.py").write_text(DESCRIBE)
    command = [launcher, folder / "describe.py", "two words", "-c"]
    result = subprocess.run(command, cwd=folder, env=cold() | variables, input="typed", capture_output=True, text=True)
    assert result.returncode == 7, result.stderr
    return json.loads(result.stdout)


@contextmanager
def waiting_fork(launcher):
    with subprocess.Popen([launcher, "-B", "-c", WAIT], env=cold(), stdout=subprocess.PIPE) as process:
        fork = psutil.Process(int(process.stdout.readline()))
        try:
            assert fork.pid != process.pid
            yield process, fork
        finally:
            process.kill()


def wait_until_gone(process):
    def is_gone():
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(is_gone)


def test_a_fork_inherits_from_its_launcher_and_not_from_the_server(launcher, tmp_path):
    found = describe(launcher, tmp_path, WORD="set", PYTHONPATH="/first", OMP_NUM_THREADS="3")
    assert found["forked"]
    assert (found["arguments"], found["directory"], found["input"]) == (["two words", "-c"], str(tmp_path), "typed")
    assert found["path"][:2] == [str(tmp_path), "/first"]
    assert (found["variables"]["WORD"], found["variables"]["SET_BY_IMPORT"]) == ("set", "yes")
    assert "SERVER_ONLY" not in found["variables"]


@pytest.mark.parametrize("name", ["GOMP_SPINCOUNT", "HF_HOME"])
def test_a_process_that_needs_the_libraries_loaded_otherwise_is_no_fork(launcher, tmp_path, name):
    assert not describe(launcher, tmp_path, **{name: "12345"})["forked"]


@pytest.mark.parametrize(
    "source", ["raise ImportError", "import threading, time; threading.Timer(1, time.time).start()"]
)
def test_commands_still_run_if_an_import_fails_or_starts_a_thread(tmp_path, source):
    with serving(tmp_path, source) as launcher:
        assert not describe(launcher, tmp_path)["forked"]


def test_what_a_fork_spawns_is_a_fork_with_its_pipes(launcher, tmp_path):
    (tmp_path / "spawn.py").write_text(SPAWN)
    assert subprocess.check_output([launcher, tmp_path / "spawn.py"], env=cold(), text=True) == "(True, True)\n0\n"


def test_a_stopped_fork_ends_with_its_killed_launcher(launcher):
    with waiting_fork(launcher) as (process, fork):
        fork.suspend()
        process.kill()
        wait_until_gone(fork)


def test_a_signal_reaches_the_fork_and_its_end_the_launcher(launcher):
    with waiting_fork(launcher) as (process, fork):
        wait_until(lambda: not psutil.Process(process.pid).num_fds() > 1)  # it has heard from the server
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
        assert not fork.is_running()


def test_forks_end_with_the_server(tmp_path):
    with serving(tmp_path) as launcher, waiting_fork(launcher) as (process, fork):
        fork.parent().kill()
        assert process.wait(60) == 128 + signal.SIGKILL
        wait_until_gone(fork)


def test_a_killed_driver_leaves_neither_server_nor_fork(tmp_path):
    program = (
        "import os, sys; from skyrl_core.runtime.forks.starting import fork_server\n"
        "with fork_server([], os.environ) as launcher: print(launcher, flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", program], env=cold() | python_path(ROOT), **pipes) as driver,
        waiting_fork(launcher := driver.stdout.readline().strip()) as (_, fork),
    ):
        server = fork.parent()
        driver.kill()
        wait_until_gone(fork)
        wait_until_gone(server)
    shutil.rmtree(os.path.dirname(launcher))


def test_the_server_can_begin_before_the_driver_has_imported_a_large_library():
    program = "import sys, skyrl_core.jobs.run; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=cold(), text=True).split()
    assert "skyrl_core.runtime.forks.starting" in imported
    assert not {"torch", "transformers", "vllm", "litellm", "harbor", "ray"} & set(imported)


@pytest.mark.parametrize(
    ("device", "driver_cuda", "variables", "forks"),
    [
        ("auto", None, {}, True),
        ("cpu", 13, {}, True),
        ("auto", 13, {}, False),
        ("cpu", None, {"RAY_ADDRESS": "head:6379"}, False),
        ("cpu", None, {SWITCH: "0"}, False),
    ],
)
def test_only_a_private_cluster_of_cpus_has_forks(monkeypatch, device, driver_cuda, variables, forks):
    monkeypatch.setattr(starting, "survey_gpus", lambda: GpuSurvey([], driver_cuda, 13))
    monkeypatch.delenv(SWITCH, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert forks_actors(load_config([f"device={device}"])) == forks
