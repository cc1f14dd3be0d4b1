"""vLLM's own checks of what a GPU engine is started with, for every shipped recipe."""

import json
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from skyrl_core.models.source import find_policy
from skyrl_core.placement.layout import Node, plan_layout
from skyrl_core.placement.roles import rl_roles, server_roles
from skyrl_core.runtime.engine_actor import engine_settings
from tests.support.configs import quick_config
from tests.support.jobs import ROOT
from tests.support.models import save_tiny_model

RECIPES = sorted(path.stem for path in (ROOT / "configs/recipe").glob("*.yaml") if path.stem != "sft")
EIGHT = "+recipe=terminal_bench_8gpu"
COLOCATED = [EIGHT, "trainer.placement.colocate_all=true", "generator.inference_engine_tensor_parallel_size=2"]
COLOCATED.append("generator.num_inference_engines=2")
CASES = {name: [f"+recipe={name}"] for name in RECIPES} | {
    "sleeping": COLOCATED,
    "sleeping with lora": [*COLOCATED, "trainer.policy.model.lora.rank=8"],
    "bad value": [EIGHT, "generator.engine_init_kwargs.kv_cache_dtype=int3"],
    "bad pair": [EIGHT, "generator={enable_chunked_prefill:false,max_num_batched_tokens:64}"],
}
GPUS = {"terminal_bench_56gpu": [4] * 14, "terminal_bench_1gpu": [1], "quickstart": [1]}


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    model_folder = save_tiny_model(folder / "model", "qwen3", max_position_embeddings=40960, head_dim=128)
    settings = {}
    for name, overrides in CASES.items():
        config = quick_config([*overrides, f"trainer.policy.model.path={model_folder}"])
        roles = server_roles(config) if name == "tinker" else rl_roles(config)
        model = find_policy(config, engine_size=roles.engine_size)
        nodes = [Node(64, gpus, 2**40, (80 * 2**30,)) for gpus in GPUS.get(name, [8])]
        layout = plan_layout(config, nodes, model, roles)
        settings[name] = engine_settings(config, model, replace(layout, engines_sleep="sleeping" in name))
    (folder / "settings.pickle").write_bytes(pickle.dumps(settings))
    command = [sys.executable, "-m", "tests.support.cuda_configs", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return json.loads((folder / "configs.json").read_text())


@pytest.mark.parametrize("name", [*RECIPES, "sleeping", "sleeping with lora"])
def test_vllm_accepts_the_engine_and_keeps_its_fast_paths(configs, name):
    shares_gpus = "sleeping" in name or GPUS.get(name) == [1]
    assert configs[name] == {
        "device": "cuda",
        "receiver": "IpcReceiver" if shares_gpus else "NCCLWeightTransferEngine",
        "sleeps": "sleeping" in name,
        "has_graphs": True,
        "schedules_asynchronously": True,
        "group_timeout": 1800,
    }


@pytest.mark.parametrize(("name", "cause"), [("bad value", "int3"), ("bad pair", "max_num_batched_tokens")])
def test_a_planted_bad_argument_is_refused(configs, name, cause):
    assert cause in configs[name]["error"]


def test_a_cuda_toolkit_does_not_make_an_engine_fetch_flashinfers_kernels(configs):
    assert configs["uses_flashinfer"] == [True, False]


def test_no_gpu_gets_an_attention_whose_kernels_are_not_there(configs):
    vllms_own, ours = configs["attention"]
    missing = re.compile("FlashInfer|Trtllm")
    assert {case for case in vllms_own if missing.search(vllms_own[case])} >= {"A100 fp8", "B200 heads", "B200 prefill"}
    for case, backend in ours.items():
        assert not missing.search(backend), case
        assert backend == vllms_own[case] or missing.search(vllms_own[case])


def test_tensor_parallel_layers_do_without_flashinfers_all_reduce(configs):
    assert configs["fuses_all_reduce"] == [True, False]
