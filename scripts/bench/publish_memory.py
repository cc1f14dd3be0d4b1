"""Peak memory of entrypoints.publish as a run grows. Run: .venv/bin/python -m scripts.bench.publish_memory [TRIALS...]

It archives made-up trials, builds their traces, uploads them to a stand-in Hub on loopback, and cleans up.
"""

import io
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

from tests.support.made_run import MadeRun, turn
from tests.support.servers import Hub

GROUP, TURNS, PROMPT, REPLY = 8, 12, 1500, 1000
SETTINGS = ["archiving.enabled=true", "trace_upload.enabled=true", "trace_upload.repo_org=org"]
TEXT = "".join(path.read_text() for path in sorted(Path(os.__file__).parent.glob("*.py")))


def make_run(root, trials):
    run, dice = MadeRun(root, *(f"terminal_bench_config.{setting}" for setting in SETTINGS)), random.Random(0)

    def text(size):
        start = dice.randrange(len(TEXT) - size)
        return TEXT[start : start + size]

    for number in range(trials // GROUP):
        turns = [turn(index - 1 if index else None, text(PROMPT), text(REPLY)) for index in range(TURNS)]
        run.play(f"train{number}", step=1 + number // 64, turns=turns, episodes=GROUP)
    return run.end()


def measure(trials):
    with tempfile.TemporaryDirectory() as root, Hub() as hub:
        run, began, peak = make_run(root, trials), time.monotonic(), 0
        variables = os.environ | hub.variables | {"HF_HOME": root, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        child = subprocess.Popen([sys.executable, "-m", "entrypoints.publish", run.path], env=variables)
        # ru_maxrss would start from this process's own peak.
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(OSError, TypeError):
                peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())[1])
            time.sleep(0.02)
        seconds, cpu = time.monotonic() - began, ended[2].ru_utime + ended[2].ru_stime
        shards = [content for name, content in hub.repos["datasets/org/run"].files.items() if name.startswith("data/")]
        sent = [name for shard in shards for name in pq.read_table(io.BytesIO(shard), columns=["trial_name"])[0]]
        assert ended[1] == 0 and sorted(name.as_py() for name in sent) == sorted(run.played)
        print(f"{trials} trials: {peak / 1024:.0f} MiB, {cpu:.0f} CPU s in {seconds:.0f} s, {len(shards)} shard(s)")


if __name__ == "__main__":
    for count in sys.argv[1:] or ["4000", "40000"]:
        measure(int(count))
