"""What `check`, `launch` and the start of a run make of the prediction of memory."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from entrypoints import check, launch
from skyrl_core.checks.memory_report import memory_report, stated_hardware
from skyrl_core.cluster.profile import host_memory_gb, load_profile
from skyrl_core.config import load
from skyrl_core.errors import UserError
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.layout import Node, plan_layout
from skyrl_core.placement.roles import server_roles, training_roles
from skyrl_core.runtime.learner_settings import learner_settings
from skyrl_core.scheduling.batch import longest_micro_batch
from tests.support import configs
from tests.support.configs import quick_config
from tests.support.jobs import ROOT
from tests.support.memory import save_config
from tests.support.recipes import RECIPES, needs_recipes
from tests.support.servers import Hub, Repo

GIB = 2**30
ONE, EIGHT, LARGE = (f"+recipe=terminal_bench_{size}gpu" for size in (1, 8, 56))
COLOCATED = [
    EIGHT,
    "trainer.placement={colocate_all:true,policy_num_gpus_per_node:8}",
    "trainer.policy.fsdp_config.fsdp_size=-1",
    "generator={num_inference_engines:8,gpu_memory_utilization:0.8}",
]


@pytest.fixture(autouse=True)
def quick_commands(monkeypatch):
    monkeypatch.setattr(load, "_compose", configs._compose)


@pytest.fixture
def model(tmp_path):
    """Returns the override that names a folder with only this model's config.json."""
    return lambda name, key="trainer.policy.model.path": f"{key}={save_config(tmp_path / name, name)}"


def report(*arguments):
    config = quick_config(arguments)
    roles = training_roles(config)
    return memory_report(config, roles, stated_hardware(config, shares_gpus=roles.colocated))


def advice_in(text):
    return re.search(r"predicted to fit: (.*)", str(text))[1].split()


def start(arguments, gpus, gib=80, nodes=1, roles_of=training_roles):
    """Returns the config, the model and the layout of a run that starts on such nodes."""
    config = quick_config(arguments)
    window = config.generator.engine_init_kwargs.max_model_len
    source = ModelSource(config.trainer.policy.model.path, 10**8, window, 1, [0], "", model_type="qwen3")
    cluster = [Node(64, gpus, 2**40, (gib * GIB,) if gib else ())] * nodes
    return config, source, plan_layout(config, cluster, source, roles_of(config))


def test_the_8b_recipe_is_refused_on_40_gb_and_accepted_on_80(capsys, model):
    arguments = [EIGHT, model("Qwen3-8B")]
    assert check.main([*arguments, "check.gpu_memory_gb=80"]) == 0
    assert "30.5 GiB for weights and their state" in capsys.readouterr().out
    assert check.main([*arguments, "check.gpu_memory_gb=40"]) == 2
    refusal = capsys.readouterr().err
    assert re.search(r"A learner rank needs 5[56]\.\d GiB, and its GPU has 40\.0 GiB", refusal)
    assert check.main([*arguments, "check.gpu_memory_gb=40", *advice_in(refusal)]) == 0
    assert "Memory may run out" not in capsys.readouterr().out
    assert check.main([*arguments, "check.gpu_memory_gb=40", "check.memory=warn"]) == 0
    assert "Warning: Memory may run out. A learner rank" in capsys.readouterr().out


def test_32b_with_all_ranks_as_shards_is_refused_for_both_its_faults(tmp_path, capsys, model):
    arguments = [LARGE, model("Qwen3-32B"), "trainer.policy.fsdp_config.fsdp_size=-1"]
    arguments += ["--cluster", "gh200_offline", "--dry_run", "--experiments_dir", str(tmp_path / "runs")]
    assert launch.main(arguments) == 2 and not (tmp_path / "runs").exists()
    refusal = capsys.readouterr().err
    assert re.search(r"A learner rank needs 10[67]\.\d GiB, and its GPU has 96", refusal)
    assert re.search(r"An engine needs 8\d\.\d GiB, and its share of a GPU has 72", refusal)
    assert "generator.gpu_memory_utilization=0.9" in advice_in(refusal)  # without it, the cache has just one window
    assert launch.main([*arguments, *advice_in(refusal)]) == 0
    output = capsys.readouterr().out
    assert "Job: 14 node(s)" in output and "A learner rank needs" in output and "Memory may run out" not in output


def test_8b_beside_its_engines_fits_only_if_they_sleep(model):
    arguments = [*COLOCATED, model("Qwen3-8B")]
    assert start(arguments, gpus=8)[2].engines_sleep
    with pytest.raises(UserError, match=r"15\.3 GiB for weights.*64\.0 GiB for the engine") as refusal:
        start(arguments, gpus=8, roles_of=server_roles)  # whose engines never sleep
    assert not start([*arguments, *advice_in(refusal.value)], gpus=8, roles_of=server_roles)[2].memory_warnings
    assert not start([*arguments, "generator.gpu_memory_utilization=0.3"], gpus=8)[2].engines_sleep
    assert start([*arguments, "generator.gpu_memory_utilization=0.3"], gpus=8, gib=None)[2].engines_sleep


def test_an_engine_does_not_sleep_where_that_frees_nothing(model):
    arguments = [ONE, model("Qwen3-1.7B"), "generator.gpu_memory_utilization=0.1", "check.memory=warn"]
    assert not start(arguments, gpus=1, gib=24)[2].engines_sleep
    assert start(arguments, gpus=1, gib=32)[2].engines_sleep


def test_a_rank_is_capped_only_beside_an_awake_engine_that_takes_its_share(model):
    def share(*arguments):
        return start([*arguments, model("Qwen3-8B")], gpus=8)[2].rank_gpu_share

    awake = [*COLOCATED, "generator.gpu_memory_utilization=0.3"]
    assert share(*awake) == 0.7
    assert share(*awake, f"generator.engine_init_kwargs.kv_cache_memory_bytes={6 * GIB}") is None
    assert share(*COLOCATED) is share(EIGHT) is None


@needs_recipes
def test_the_32b_recipe_is_warned_of_its_host_memory(capsys, model):
    arguments = [f"rl_config={RECIPES / '64GPU_base_32b.yaml'}", model("Qwen3-32B"), "check.cluster=gh200_offline"]
    assert check.main(arguments) == 0
    output = capsys.readouterr().out
    (warning,) = [line for line in output.splitlines() if "Memory may run out" in line]
    assert re.search(r"the node has 480\.0 GiB.*\(524 GB\) for cpu_offload, .*\(393 GB\) for a checkpoint", warning)
    assert advice_in(output) == ["trainer.policy.fsdp_config.fsdp_size=-1"]


@pytest.mark.parametrize(
    ("overrides", "learner_node", "other_node"),
    [
        ([EIGHT], 8, None),  # four ranks and four engines
        (COLOCATED, 16, None),
        ([LARGE, "check.cluster=gh200_offline"], 4, 4),
        ([LARGE], 8, 8),  # nodes are taken to have 8 GPUs
    ],
)
def test_host_memory_counts_the_processes_of_every_node(capsys, model, overrides, learner_node, other_node):
    assert check.main([*overrides, model("Qwen3-8B")]) == 0
    output = capsys.readouterr().out
    found = re.findall(r"^ *A (learner node|node without).* (\d+)\.0 GiB \S+ GB\) for processes", output, re.M)
    expected = {"learner node": learner_node, "node without": other_node}
    assert dict(found) == {node: str(3 * count) for node, count in expected.items() if count}


@pytest.mark.parametrize(
    ("name", "overrides", "gb"),
    [
        ("Qwen3-8B", [], 20),  # 7 files of 5 GB on 8 ranks, of which a node has 4
        ("Qwen3-8B", ["trainer.export_dtype=bfloat16"], 16),  # all 4 files
        ("Qwen3-32B", [], 75),  # 27 files: three for each rank, and a fourth for three of them
        ("Qwen3-8B", ["trainer.hf_save_interval=-1"], None),
    ],
)
def test_host_memory_counts_the_first_nodes_files_of_an_export(model, name, overrides, gb):
    text = report(LARGE, model(name), "check.host_memory_gb=1", "check.memory=warn", *overrides)
    found = re.search(r"\((\d+) GB\) for an export's copy", text)
    assert (found and int(found[1])) == gb


@pytest.mark.parametrize(
    ("name", "overrides", "gib", "short"),
    [
        ("Qwen3-30B-A3B", [LARGE], 80, "A learner rank"),
        ("Qwen3.5-9B", [EIGHT, "trainer.gradient_checkpointing=false"], 80, "A learner rank"),
        ("Qwen3-8B", [EIGHT, "trainer.algorithm.advantage_estimator=gae"], 64, "A learner rank"),
        ("Qwen3-8B", [EIGHT, "trainer={micro_train_batch_size_per_gpu:4,max_micro_batch_tokens:131072}"], 80, "rank"),
        ("Qwen3-8B", [EIGHT, "generator.engine_init_kwargs.kv_cache_memory_bytes=1000000"], 80, "One window"),
        ("Qwen3-8B", [EIGHT, "teacher={model_path:TEACHER,num_inference_engines:0}"], 48, "A learner rank"),
        ("Qwen3-8B", [EIGHT, "teacher={model_path:TEACHER,num_inference_engines:1}"], 64, "An engine of the teacher"),
        ("Qwen3-32B", [EIGHT, "trainer.policy.model.lora.rank=16"], 48, "An engine"),
    ],
)
def test_following_the_advice_is_accepted(tmp_path, model, name, overrides, gib, short):
    teacher = save_config(tmp_path / "teacher", "Qwen3-32B")
    arguments = [*(each.replace("TEACHER", teacher) for each in overrides), model(name), f"check.gpu_memory_gb={gib}"]
    with pytest.raises(UserError, match=f"{short}.* needs") as refusal:
        report(*arguments)
    assert "Warning" not in report(*arguments, *advice_in(refusal.value))


def test_models_with_gpus_of_their_own_are_counted(model):
    apart = ["trainer.algorithm={use_kl_loss:true,kl_loss_coef:0.1}", "trainer.placement.colocate_policy_ref=false"]
    others = [model("DeepSeek-V3", "trainer.ref.model.path"), model("Mixtral-8x7B", "rewards.model.path")]
    with pytest.raises(UserError, match=r"(?s)A rank of the reference needs.*The reward model needs.*No overrides"):
        report(EIGHT, model("Qwen3-8B"), *apart, *others, "rewards.model.use_gpu=true", "check.gpu_memory_gb=80")


def test_a_prediction_that_exceeds_the_gpu_by_less_than_its_error_only_warns(model):
    assert "Warning: Memory may run out. A learner rank" in report(EIGHT, model("Qwen3-8B"), "check.gpu_memory_gb=54")


def test_a_window_that_nobody_has_asked_for_only_warns(model):
    arguments = ["+recipe=sft", model("Qwen3-1.7B"), "check.gpu_memory_gb=32"]
    assert re.search(r"(?s)Memory may run out.*the model's whole window", report(*arguments))
    with pytest.raises(UserError, match="A learner rank needs"):
        report(*arguments, "generator.engine_init_kwargs.max_model_len=40960")


def test_an_adapter_on_unknown_layers_is_not_taken_for_training_all_weights(model):
    lora = "trainer.policy.model.lora={rank:8,target_modules:[other_proj]}"
    assert "Warning" not in report(EIGHT, model("Qwen3-8B"), lora, "check.gpu_memory_gb=40")


def test_only_a_sync_over_nccl_needs_its_buffers(model):
    arguments = [EIGHT, model("Qwen3-1.7B"), "generator.gpu_memory_utilization=0.99", "check.gpu_memory_gb=80"]
    arguments.append("generator={max_num_seqs:16,max_num_batched_tokens:2048}")
    with pytest.raises(UserError, match="An engine during a sync"):
        report(*arguments)
    assert "Warning" not in report(*arguments, "generator.weight_sync_backend=gloo")


def test_the_hub_is_asked_for_a_models_config_only_to_compare_it_with_a_size(tmp_path):
    command = [sys.executable, "-m", "entrypoints.check", EIGHT, "trainer.policy.model.path=org/name"]
    with Hub() as hub:
        hub.repos["models/org/name"] = Repo(private=True)
        content = (Path(save_config(tmp_path / "model", "Qwen3-8B")) / "config.json").read_bytes()
        hub.repos["models/org/name"].files["config.json"] = content
        variables = os.environ | hub.variables | {"HF_HUB_CACHE": str(tmp_path / "cache")}
        run = partial(subprocess.run, cwd=ROOT, env=variables, capture_output=True, text=True)
        assert "It was not checked" in run(command).stdout and not hub.requests
        refused = run([*command, "check.gpu_memory_gb=40"])
    assert refused.returncode == 2 and "its GPU has 40.0 GiB" in refused.stderr
    assert not (tmp_path / "cache").exists()


def test_a_cached_model_is_read_and_any_other_is_said_not_to_be_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    arguments = [EIGHT, "trainer.policy.model.path=org/name", "check.gpu_memory_gb=80"]
    assert "It was not checked: the config.json of org/name is not on this machine" in report(*arguments)
    repository = tmp_path / "models--org--name"
    save_config(repository / "snapshots" / "abc", "Qwen3-8B")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert "A learner rank needs" in report(*arguments)
    (repository / "snapshots" / "abc" / "config.json").write_text("{")
    assert "It was not checked: the config.json of org/name is not JSON" in report(*arguments)
    assert report(*arguments, "device=cpu") == ""


@pytest.mark.parametrize(
    ("name", "overrides", "gib"),
    [
        ("slurm", [], None),
        ("slurm", ["memory=204800"], 200),
        ("gh200_offline", ["memory=0"], 480),
        ("gh200_offline", ["memory=1T"], 480),
        ("kubernetes", [], 256),
        ("kubernetes", ["memory=256G"], 256e9 / GIB),
    ],
)
def test_a_profiles_host_memory(name, overrides, gib):
    assert host_memory_gb(load_profile(name, overrides)) == gib


def test_passes_fill_the_gpu_and_the_full_check_tries_them(model):
    config, source, layout = start([ONE, model("Qwen3-1.7B")], gpus=1)
    settings = learner_settings(config, source, "cuda", layout.room)
    assert settings.selective_checkpointing and not layout.engines_sleep
    assert 2 * source.context_window < settings.max_tokens == layout.room.tokens
    assert sum(longest_micro_batch(config.trainer, source.context_window, layout.room)) == settings.max_tokens
    predicted = float(re.search(r"A learner rank needs (\S+) GiB", layout.memory_lines[0])[1])
    assert 64 < predicted < 72


def test_the_smallest_gpu_decides_how_far_passes_are_filled(model):
    config, source, layout = start([LARGE, model("Qwen3-8B")], gpus=4, nodes=14, gib=64)
    assert not layout.room.is_selective and layout.room.tokens < source.context_window
    nodes = [Node(64, 4, 2**40, (140 * GIB,))] * 14
    assert plan_layout(config, nodes, source).room.tokens > 2 * source.context_window
    nodes[5] = replace(nodes[5], gpu_sizes=(64 * GIB,))
    assert plan_layout(config, nodes, source).room == layout.room


def test_a_small_gpu_for_the_display_does_not_get_a_job_refused(model):
    config, source, _ = start([ONE, model("Qwen3-1.7B")], gpus=1)
    assert not plan_layout(config, [Node(64, 1, 2**40, (6 * GIB, 80 * GIB))], source).memory_warnings
    with pytest.raises(UserError, match="does not fit in memory"):
        plan_layout(config, [Node(64, 1, 2**40, (6 * GIB,))], source)


@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [
        (["trainer.micro_train_batch_size_per_gpu=1"], 16384),
        (["trainer.max_micro_batch_tokens=20000"], 20000),
        (["trainer={micro_train_batch_size_per_gpu:5,max_micro_batch_tokens:70000}", "check.memory=warn"], 70000),
    ],
)
def test_the_users_limits_hold(model, overrides, tokens):
    config, source, layout = start([ONE, model("Qwen3-1.7B"), *overrides], gpus=1)
    assert learner_settings(config, source, "cuda", layout.room).max_tokens == tokens


def test_nothing_is_filled_where_memory_is_not_known(tmp_path, model):
    arguments = [ONE, model("Qwen3-1.7B")]
    assert start([*arguments, "trainer.use_sample_packing=false"], gpus=1)[2].room is None
    assert start([*arguments, "trainer.policy.model.lora.rank=8"], gpus=1, roles_of=server_roles)[2].room is None
    assert start([*arguments, "teacher={model_path:big,url:'http://localhost:8000/v1'}"], gpus=1)[2].room is None
    unlisted = f"trainer.policy.model.path={save_config(tmp_path / 'other', 'Qwen3-1.7B', model_type='olmo')}"
    assert start([ONE, model("Qwen3-1.7B")], gpus=0)[2].room is None
    assert start([ONE, model("Qwen3-1.7B")], gpus=1, gib=None)[2].room is None
    layout = start([ONE, unlisted], gpus=1)[2]
    assert layout.room is None and "Activations are not counted" in layout.memory_lines[-1]
