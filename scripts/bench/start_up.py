"""Times the quickstart from the command to its first rollout, here and in an earlier release, and fails above the bar.

usage: python -m scripts.bench.start_up [--release COMMIT] [--runs N] [OVERRIDE ...]

The first rollout is the first episode whose saved messages hold a reply of the model. Both trees use this Python
environment, have their bytecode compiled, and run once untimed to fill their caches. Then they run in turns, and the
medians are compared. Each job is interrupted after its first rollout, and has ended before the next one starts.
"""

import argparse
import compileall
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
MAX_RATIO = 0.5
PACKAGES = ("entrypoints", "skyrl_core", "environments")
POLL_SEC = 0.1
START_LIMIT_SEC = 900
STOP_LIMIT_SEC = 300


class Timing(NamedTuple):
    """What one start has taken. The CPU time is that of all its processes."""

    seconds: float
    cpu_seconds: float


def extract(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def has_a_rollout(run: Path) -> bool:
    for file in run.glob("trace_jobs/*/agent/messages.json"):
        with suppress(OSError, ValueError):  # it is still being written
            if any(message["role"] == "assistant" for message in json.loads(file.read_text())["messages"]):
                return True
    return False


def cpu_seconds(job: psutil.Process) -> float:
    total = 0.0
    for process in [job, *job.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def time_one_start(tree: Path, experiments: Path, overrides: Sequence[str]) -> Timing:
    run = experiments / "run"
    log = experiments.with_suffix(".log")
    settings = [f"experiments_dir={experiments}", f"trainer.run_name={run.name}", *overrides]
    began = time.monotonic()
    with log.open("w") as output:
        job = subprocess.Popen(
            [sys.executable, "-m", "entrypoints.main", *settings],
            cwd=tree,
            env=os.environ | {"PYTHONPATH": str(tree)},
            stdout=output,
            stderr=output,
        )
    try:
        while not has_a_rollout(run):
            if job.poll() is not None or time.monotonic() - began > START_LIMIT_SEC:
                sys.exit(f"The job in {tree} made no rollout:\n{log.read_text()}")
            time.sleep(POLL_SEC)
        return Timing(time.monotonic() - began, cpu_seconds(psutil.Process(job.pid)))
    finally:
        job.send_signal(signal.SIGTERM)
        job.wait(STOP_LIMIT_SEC)
        shutil.rmtree(run, ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", default="3a6e126")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="start-up-") as folder:
        trees = {"release": extract(options.release, Path(folder, "tree")), "now": ROOT}
        for tree in trees.values():
            for package in PACKAGES:
                compileall.compile_dir(tree / package, quiet=1)
        seconds: dict[str, list[float]] = {name: [] for name in trees}
        for number in range(options.runs + 1):
            for name, tree in trees.items():
                timing = time_one_start(tree, Path(folder, name), options.overrides)
                label = f"run {number}" if number else "warm-up"
                print(f"{name}, {label}: {timing.seconds:.1f} s, {timing.cpu_seconds:.1f} CPU s", flush=True)
                if number:
                    seconds[name].append(timing.seconds)
    release = median(seconds["release"])
    now = median(seconds["now"])
    print(f"To the first rollout: {now:.1f} s against the release's {release:.1f} s, {now / release:.2f} times")
    return 0 if now <= MAX_RATIO * release else 1


if __name__ == "__main__":
    sys.exit(main())
