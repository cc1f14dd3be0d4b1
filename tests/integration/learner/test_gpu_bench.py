"""The command that proves a GPU, at toy size on the CPU."""

import multiprocessing
import os
import time
from functools import partial

import pytest

from scripts.bench.learner_gpu import main
from scripts.bench.parts import Part, Verdict, run_parts


@pytest.fixture(autouse=True)
def warm_workers():
    multiprocessing.set_forkserver_preload(["tests.support.preloaded"])


def test_it_prints_equality_speed_and_the_prediction(capsys):
    only = "^speed, (selective|flash4)$|^equality, (tree|gpt_oss)$"
    assert main(["--device", "cpu", "--shape", "toy", "--tokens", "64", "--only", only], time.monotonic()) == 0
    device, tree, family, selective, flash, _ = capsys.readouterr().out.splitlines()
    assert "CPU, torch" in device
    assert "in the gradient [plain]" in tree and "in the gradient [selective checkpointing]" in family
    assert "tokens/s, MFU" in selective and "predicted at" in selective
    assert "not installed" in flash


def test_it_goes_on_after_a_part_raises_dies_or_hangs(capsys):
    parts = [
        Part("raises", partial(int, "x"), 60),
        Part("dies", partial(os._exit, 3), 60),
        Part("hangs", partial(time.sleep, 600), 0.2),
        Part("passes", partial(Verdict, True, "fine"), 60),
    ]
    assert run_parts(parts, time.monotonic() + 300, "forkserver") == ["raises", "dies", "hangs"]
    lines = capsys.readouterr().out.splitlines()
    assert all(
        text in line for text, line in zip(["ValueError", "status 3", "did not end", "fine"], lines, strict=True)
    )


def test_only_an_optional_part_may_be_left_out_for_lack_of_time():
    passes = partial(Verdict, True, "fine")
    parts = [Part("needed", passes, 60), Part("optional", passes, 60, is_optional=True)]
    assert run_parts(parts, time.monotonic(), "forkserver") == ["needed"]
