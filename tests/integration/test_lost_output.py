"""A job whose output has lost its reader still ends in order."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

JOB = """
import logging, sys
from pathlib import Path
from skyrl_core.tracking.progress import Progress
with Progress("INFO") as progress:
    progress.log_to(Path(sys.argv[1]))
    logging.getLogger("skyrl_core").info("Started")
    sys.stdin.read()
    logging.getLogger("skyrl_core").info("Checkpoint")
    progress.conclude("interrupted", "received SIGHUP", Path("run"))
print("A last word", file=sys.stderr)
sys.exit(130)
"""


@pytest.mark.parametrize("ends", [os.pipe, pty.openpty])
def test_the_status_and_the_log_survive_the_reader(tmp_path, ends):
    reader, writer = ends()
    command = [sys.executable, "-c", JOB, tmp_path]
    variables = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdin=subprocess.PIPE, stdout=writer, stderr=writer) as job:
        os.close(writer)
        shown = b""
        while b"Started" not in shown:
            shown += (more := os.read(reader, 4096))
            assert more
        os.close(reader)

    assert job.returncode == 130
    log = (tmp_path / "train.log").read_text()
    assert "Checkpoint" in log and "Run interrupted" in log
