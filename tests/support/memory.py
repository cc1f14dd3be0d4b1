"""The sizes of published models, and a learner rank whose memory is both predicted and traced."""

import json
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from skyrl_core.memory.rank import rank_memory
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.roles import training_roles
from skyrl_core.placement.setups import rank_setup
from skyrl_core.placement.shapes import loaded_shapes
from tests.support.configs import quick_config


def _sizes(model_type, hidden, width, layers, heads, key_heads, vocabulary, **more):
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 40960,
        **more,
    }


_DELTA_NET = {
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


def _experts(count, top_k, width, key="num_experts"):
    return {key: count, "num_experts_per_tok": top_k, "moe_intermediate_size": width}


def _routed(count, top_k, width):
    return _experts(count, top_k, width, "n_routed_experts") | {"n_shared_experts": 1, "first_k_dense_replace": 1}


MODELS = {
    "Qwen3-0.6B": _sizes("qwen3", 1024, 3072, 28, 16, 8, 151936, tie_word_embeddings=True),
    "Qwen3-1.7B": _sizes("qwen3", 2048, 6144, 28, 16, 8, 151936, tie_word_embeddings=True),
    "Qwen3-8B": _sizes("qwen3", 4096, 12288, 36, 32, 8, 151936),
    "Qwen3-32B": _sizes("qwen3", 5120, 25600, 64, 64, 8, 151936),
    "Qwen3-30B-A3B": _sizes("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, **_experts(128, 8, 768)),
    "Qwen2.5-7B": _sizes("qwen2", 3584, 18944, 28, 28, 4, 152064),
    "Qwen3.5-9B": {
        "model_type": "qwen3_5",
        "text_config": _sizes("qwen3_5_text", 4096, 12288, 32, 16, 4, 248320, **_DELTA_NET),
    },
    "Qwen3-Next-80B": _sizes("qwen3_next", 2048, 5120, 48, 16, 2, 151936, **_DELTA_NET, **_experts(512, 10, 512))
    | {"shared_expert_intermediate_size": 512},
    "Llama-3.1-8B": _sizes("llama", 4096, 14336, 32, 32, 8, 128256),
    "Mixtral-8x7B": _sizes("mixtral", 4096, 14336, 32, 32, 8, 32000, num_local_experts=8, num_experts_per_tok=2),
    # As it is published: the rest is left to transformers' defaults.
    "Gemma-3-4B": {
        "model_type": "gemma3",
        "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
        | {"num_hidden_layers": 34, "sliding_window": 1024},
    },
    "GLM-4.5-Air": _sizes("glm4_moe", 4096, 10944, 46, 96, 8, 151552, head_dim=128, **_routed(128, 8, 1408)),
    "DeepSeek-V3": _sizes("deepseek_v3", 7168, 18432, 61, 128, 128, 129280, **_LATENT, **_routed(256, 8, 2048))
    | {"first_k_dense_replace": 3},
    "gpt-oss-20b": _sizes("gpt_oss", 2880, 2880, 24, 64, 8, 201088, head_dim=64, sliding_window=128)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
}


def save_config(folder, model, **changes):
    """Writes only the config.json of one of `MODELS`, or of such a dict. `changes` go to its language model."""
    config = json.loads(json.dumps(MODELS[model] if isinstance(model, str) else model))
    config.get("text_config", config).update(changes)
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return str(folder)


def predicted_case(folder, overrides, tokens, ranks, teacher=None, siblings=1, prompt=1):
    """Returns the `Case` of a rank of the 8-GPU recipe with these overrides, and that rank's predicted memory."""
    from skyrl_core.models.layers import find_lora_targets
    from skyrl_core.runtime.learner_settings import learner_settings
    from tests.support.fake_cuda.learner import Case, episodes

    config = quick_config(
        [
            "+recipe=terminal_bench_8gpu",
            f"trainer.policy.model.path={folder}",
            f"trainer.placement.policy_num_gpus_per_node={ranks}",
            "trainer={policy:{fsdp_config:{fsdp_size:-1}},ref:{fsdp_config:{fsdp_size:-1}}}",
            "trainer={compile_layers:false,attention_kernel:flash2}",
            *([f"teacher.model_path={teacher}"] if teacher else []),
            *overrides,
        ]
    )
    model = ModelSource(folder, 0, tokens, 0, [], "", model_type="qwen3")  # any listed family has all fast paths
    if teacher:
        model = replace(model, teachers={"default": replace(model, folder=teacher)})
    if config.uses_lora:
        targets, parameters = find_lora_targets(folder, config.trainer.policy.model.lora)
        model = replace(model, lora_targets=targets, adapter_parameters=parameters)
    setup = replace(rank_setup(config, training_roles(config), loaded_shapes(model)), sends_weights=False)
    samples = episodes(tokens, siblings, prompt, kept=setup.kept_tokens or 0)
    if teacher:
        from skyrl_core.config.distillation import teacher_terms

        samples = [replace(sample, teacher=teacher_terms(config)["default"]) for sample in samples]
    settings = learner_settings(config, model, "cuda")
    keys = (prompt * siblings + tokens) / tokens
    case = Case(settings, [samples] * 2, ranks, phases=["step"], around=_trusting_fast_paths)
    return case, rank_memory(replace(setup, key_copies=keys), tokens)


@contextmanager
def _trusting_fast_paths():
    """Comparisons with the plain path mean nothing on tensors without data."""
    with (
        patch("skyrl_core.learner.fast_paths._Trial.problem", return_value=None),
        patch("skyrl_core.learner.flash_check._problem", return_value=None),
    ):
        yield
