"""Mistakes that must stop a run before any actor starts."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from skyrl_core.config.load import load_config
from skyrl_core.errors import UserError
from skyrl_core.models.source import ModelSource, find_model, find_policy
from skyrl_core.placement.layout import Node, plan_layout
from tests.support.jobs import ROOT, tiny_job
from tests.support.models import save_tiny_model, tiny_tokenizer


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def hub():
    server = HTTPServer(("127.0.0.1", 0), EmptyHub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
    server.shutdown()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("trainer.train_batchsize=2", "Did you mean trainer.train_batch_size?"),
        ("data.train_data=[/no/such/tasks]", "/no/such/tasks does not exist"),
        ("data.val_data=[/no/such/tasks]", "data.val_data"),
        ("trainer.policy.model.path=nobody/nothing", "nobody/nothing is not a folder"),
        ("data.train_data=[nobody/nothing]", "no such dataset"),
        ("trainer.policy.model.path=null", "trainer.policy.model.path is not set"),
        ("trainer.train_batch_size=6", "cannot fill one batch"),
        ("environment_class=nowhere:Nothing", "nowhere"),
        ("environment_class=pathlib:Path", "no load_tasks"),
        ("data.train_data=[~no-such-user]", "~no-such-user does not exist"),
        ("generator.num_inference_engines=10000", "does not fit"),
    ],
)
def test_exit_status_2_with_the_cause(tmp_path, tiny_qwen, hub, override, cause):
    command = [sys.executable, "-m", "entrypoints.main", *tiny_job(tmp_path, tiny_qwen, override)]
    variables = os.environ | hub if "nobody/" in override else None
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert cause in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "run").exists()  # actors start only once it does


def gpu_nodes(*gpus):
    return [Node(64, count, 2**39, (80 * 2**30,)) for count in gpus]


def layout(
    nodes, ranks_per_node=1, learner_nodes=1, engines=1, colocate=False, parameters=10**8, size=1, offload=False
):
    placement = (
        f"{{policy_num_gpus_per_node:{ranks_per_node},policy_num_nodes:{learner_nodes},colocate_all:{colocate}}}"
    )
    config = load_config(
        [
            f"trainer.placement={placement}",
            f"generator.num_inference_engines={engines}",
            f"generator.inference_engine_tensor_parallel_size={size}",
            f"trainer.policy.fsdp_config.cpu_offload={offload}",
        ]
    )
    plan = plan_layout(config, nodes, ModelSource("", parameters, 1024, 10**4, [0], ""))
    return plan.device, plan.engine_dtype, plan.transport, plan.shares_gpus


def test_layouts():
    assert layout([Node(2, 0, 2**34)], 2, engines=2) == ("cpu", "float32", "gloo", False)
    assert layout(gpu_nodes(1)) == ("cuda", "bfloat16", "ipc", True)
    assert layout(gpu_nodes(2)) == ("cuda", "bfloat16", "nccl", False)
    assert layout(gpu_nodes(4), 4, engines=4, colocate=True) == ("cuda", "bfloat16", "ipc", True)
    assert layout(gpu_nodes(*[4] * 14), 4, 2, 48) == ("cuda", "bfloat16", "nccl", False)
    assert layout(gpu_nodes(4), 4, engines=2, size=2, colocate=True) == ("cuda", "bfloat16", "ipc", True)
    assert layout(gpu_nodes(4, 4), 2, engines=3, size=2, parameters=20 * 10**9, offload=True)[2] == "nccl"


@pytest.mark.parametrize(
    ("nodes", "options", "cause"),
    [
        (gpu_nodes(*[4] * 13), {"ranks_per_node": 4, "learner_nodes": 2, "engines": 48}, "need 56 GPUs"),
        (gpu_nodes(4, 4, 4), {"ranks_per_node": 8}, "with 8 GPUs"),
        (gpu_nodes(8), {"learner_nodes": 2}, "policy_num_nodes"),
        (gpu_nodes(1), {"engines": 2}, "share"),
        (gpu_nodes(2), {"parameters": 8 * 10**9}, "119.2 GiB for weights"),
        (gpu_nodes(1), {"parameters": 6 * 10**9}, "2.5 GiB for the sleeping engine"),
        (gpu_nodes(8, 8), {"ranks_per_node": 8, "parameters": 14 * 10**9}, "its share of a GPU has 24.0 GiB"),
        (
            gpu_nodes(8, 8),
            {"ranks_per_node": 8, "parameters": 70 * 10**9, "offload": True},
            "cpu_offload needs 1043.1 GiB",
        ),
        (gpu_nodes(4, 4), {"ranks_per_node": 2, "engines": 2, "size": 3}, "on one node"),
        (gpu_nodes(4, 4), {"ranks_per_node": 3, "learner_nodes": 2, "size": 2, "colocate": True}, "3 to a node"),
        ([Node(2, 0, 2**34)], {"parameters": 8 * 10**9}, "GiB"),
    ],
)
def test_layouts_that_cannot_fit(nodes, options, cause):
    with pytest.raises(UserError, match=cause):
        layout(nodes, **options)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "cannot be loaded"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: os.truncate(folder / "model.safetensors", 9999), "cannot be loaded"),
        (lambda folder: (folder / "chat_template.jinja").unlink(), "no chat template"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% if"), "chat template"),
        (lambda folder: edit_config(folder, model_type="unheard_of"), "unheard_of"),
        (lambda folder: edit_config(folder, attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        (lambda folder: edit_config(folder, max_position_embeddings=512), "max_model_len"),
    ],
)
def test_a_model_that_cannot_be_trained(tmp_path, tiny_qwen, damage, cause):
    damage(shutil.copytree(tiny_qwen, tmp_path / "model"))
    with pytest.raises(UserError, match=cause):
        find_model(load_config([f"trainer.policy.model.path={tmp_path / 'model'}"]))


def test_a_custom_template_saved_on_windows(tmp_path, tiny_qwen):
    (tmp_path / "t.jinja").write_bytes("\ufeff{{ messages[0].content }}\r\né".encode())
    key = "generator.engine_init_kwargs.custom_chat_template_chat_completion_path"
    model = find_model(load_config([f"trainer.policy.model.path={tiny_qwen}", f"{key}={tmp_path / 't.jinja'}"]))
    assert model.tokenizer().apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "hi\né"


def test_our_template_resolves_from_any_directory(tmp_path, tiny_qwen, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key = "generator.engine_init_kwargs.custom_chat_template_chat_completion_path"
    config = load_config([f"trainer.policy.model.path={tiny_qwen}", f"{key}=chat_templates/qwen3_thinking_acc.jinja2"])
    assert find_model(config).chat_template == (ROOT / "chat_templates/qwen3_thinking_acc.jinja2").read_text()


@pytest.mark.parametrize("key", ["trainer", "generator.engine_init_kwargs.hf_overrides"])
def test_rope_scaling_keeps_theta_and_is_not_applied_twice(tmp_path, tiny_qwen, key):
    folder = shutil.copytree(tiny_qwen, tmp_path / "model")
    edit_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    scaling = [f"{key}.rope_scaling={{rope_type:yarn,factor:4.0}}", "generator.engine_init_kwargs.max_model_len=16384"]
    config = load_config([f"trainer.policy.model.path={folder}", *scaling])
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4, "original_max_position_embeddings": 4096}
    expected = {"rope_parameters": rope, "max_position_embeddings": 16384}
    assert find_model(config).config_overrides == expected
    edit_config(folder, **expected)  # as in an export
    assert find_model(config).config_overrides == expected


def test_a_reference_model_needs_the_same_vocabulary(tmp_path, tiny_qwen, tiny_llama):
    def find(reference):
        paths = [f"trainer.policy.model.path={tiny_qwen}", f"trainer.ref.model.path={reference}"]
        return find_model(load_config([*paths, "trainer.algorithm.use_kl_loss=true"]))

    assert find(tiny_llama).reference.folder == str(tiny_llama)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(save_tiny_model(tmp_path / "other", "llama", vocab_size=len(tokenizer)))
    with pytest.raises(UserError, match="another vocabulary"):
        find(tmp_path / "other")


def test_the_policy_alone_needs_neither_the_other_models_nor_a_template(tmp_path, tiny_qwen):
    folder = shutil.copytree(tiny_qwen, tmp_path / "model")
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    others = [f"trainer.ref.model.path={tmp_path / 'gone'}", f"rewards.model.path={tmp_path / 'gone'}"]
    config = load_config([f"trainer.policy.model.path={folder}", "trainer.algorithm.use_kl_loss=true", *others])
    assert find_policy(config, engine_size=1, needs_template=False).folders == [str(folder)]
    with pytest.raises(UserError, match="has no chat template"):
        find_policy(config, engine_size=1)


def test_tensor_parallelism_must_divide_the_heads(tiny_qwen):
    size = "generator.inference_engine_tensor_parallel_size=3"
    with pytest.raises(UserError, match="cannot split the 4 attention heads"):
        find_model(load_config([f"trainer.policy.model.path={tiny_qwen}", size]))


def test_a_ray_that_does_not_start_is_named(tmp_path):
    (tmp_path / "ray.py").write_text("def init(**_): raise Exception('timed out')\ndef shutdown(): pass")
    program = "from skyrl_core.runtime.ray_cluster import ray_cluster; ray_cluster().__enter__()"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.stderr.endswith("UserError: Ray did not start on this machine: timed out\n")
