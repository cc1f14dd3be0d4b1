"""A real Ray that counts GPUs which are not there, beside a stand-in for nvidia-smi."""

import json
import os
import pickle
import subprocess
import sys
from collections import Counter

import pytest

from skyrl_core.models.source import find_model
from tests.support.configs import quick_config
from tests.support.fork_server import cold
from tests.support.jobs import ROOT

PROGRAM = """
from skyrl_core.errors import UserError
from skyrl_core.runtime.ray_cluster import ray_cluster

with ray_cluster(uses_gpus=False) as backend:
    print("GPUs:", backend.nodes([])[0].gpus)
    try:
        type(backend)().nodes([])
    except UserError as error:
        print(error)
"""


def test_old_gpus_are_refused_by_name_unless_the_run_stays_on_the_cpu(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 32768, 7.0'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | variables, text=True)
    assert "GPUs: 0" in output
    assert "Tesla V100 is older than Ampere" in output and "device=cpu" in output


@pytest.fixture(scope="module")
def placed(tmp_path_factory, tiny_qwen):
    folder = tmp_path_factory.mktemp("placed")
    model = find_model(quick_config([f"trainer.policy.model.path={tiny_qwen}"]))
    (folder / "model.pickle").write_bytes(pickle.dumps(model))
    found = {}
    for gpus in ("8", "56"):  # Ray keeps its token for good, so each private cluster needs a process
        command = [sys.executable, "-m", "tests.support.logical_gpus", folder, gpus]
        result = subprocess.run(command, cwd=ROOT, env=cold(), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-6000:]
        found |= json.loads(result.stdout.splitlines()[-1])
    return found


def of_role(actors, role):
    return [seen for name, seen in actors.items() if name.startswith(role)]


def test_the_8_gpu_recipe_gives_each_actor_a_gpu_of_its_own(placed):
    ranks, engines = (of_role(placed["8"], role) for role in ("learner", "engine"))
    assert sorted(rank["gpus"] for rank in ranks) == list("0123")
    assert sorted(engine["gpus"] for engine in engines) == list("4567")
    assert {rank["allocator"] for rank in ranks} == {"expandable_segments:True"}
    assert {engine["allocator"] for engine in engines} == {None}


def test_a_colocated_engines_processes_get_their_ranks_gpus_in_order(placed):
    ranks, engines = (of_role(placed["colocated"], role) for role in ("learner", "engine"))
    gpus = [rank["gpus"] for rank in ranks]
    assert len(set(gpus)) == 4
    assert [engine["shares"] for engine in engines] == [gpus[:2], gpus[2:]]


def test_the_56_gpu_recipe_fills_14_nodes_and_keeps_each_shard_group_on_one(placed):
    ranks, engines = (of_role(placed["56"], role) for role in ("learner", "engine"))
    for group in (ranks[:4], ranks[4:]):
        assert len({rank["node"] for rank in group}) == 1
    assert list(Counter(actor["node"] for actor in ranks + engines).values()) == [4] * 14
    started = [(actor["node"], actor["gpus"]) for actor in ranks + engines if "gpus" in actor]
    assert len(set(started)) == len(started) == 10
    assert {gpus for _, gpus in started} <= set("0123")
