"""Which settings of the usual config a server reads. Nothing heavy is imported here."""

from skyrl_core.checks.notices import idle_keys
from skyrl_core.config.base import is_under, leaves
from skyrl_core.config.schema import Config
from skyrl_core.config.validation import ENGINE, under
from skyrl_core.errors import UserError

DEFAULT_RUN_NAME = "tinker"
_TEMPLATE = f"{ENGINE}.custom_chat_template_chat_completion_path"
_REPLAY = "trainer.policy.fsdp_config.moe_router_replay"
_ACTING = [
    "experiments_dir",
    "server",
    "extra_env",
    "container",
    *under("trainer", "rope_scaling run_name ckpt_path log_level max_restarts gradient_checkpointing"),
    *under("trainer.placement", "colocate_all policy_num_nodes policy_num_gpus_per_node"),
    *under("trainer", "micro_train_batch_size_per_gpu max_micro_batch_tokens share_prefixes use_sample_packing"),
    *under("trainer", "chunked_logits logits_chunk_bytes strategy"),
    *under("trainer", "selective_checkpointing compile_layers attention_kernel"),
    *under("trainer.policy", "model.path fsdp_config megatron_config sequence_parallel_size tensor_parallel_size"),
    *under("trainer.policy.model.lora", "rank alpha target_modules"),
    *under("trainer.timeouts", "startup_sec learner_sec rollout_sec ping_sec"),
    *under("generator", "model_dtype num_inference_engines inference_engine_tensor_parallel_size engine_init_kwargs"),
    *under("generator", "gpu_memory_utilization max_num_seqs max_num_batched_tokens enable_prefix_caching"),
    *under("generator", "enable_chunked_prefill enforce_eager enable_ray_prometheus_stats"),
    *(f"generator.inference_engine_{kind}_parallel_size" for kind in ("data", "pipeline", "expert", "decode_context")),
]


def _acts(key: str) -> bool:
    return key not in (_TEMPLATE, _REPLAY) and any(is_under(key, prefix) for prefix in _ACTING)


def check_server_settings(config: Config) -> None:
    """Raises `UserError` if no server can start with this config."""
    if not config.uses_lora:
        raise UserError("A server needs trainer.policy.model.lora.rank: the largest rank that a client may ask for")


def server_run_name(config: Config) -> str:
    """Returns the name of the server's folder. The default has no date in it, so that a restart finds its files."""
    return config.trainer.run_name or DEFAULT_RUN_NAME


def server_notices(config: Config, *, on_cpu: bool = False) -> list[str]:
    """Lists the settings that the user has chosen and that a server does not read."""
    defaults = leaves(Config())
    written = config._written_keys
    changed = [key for key, value in leaves(config).items() if value != defaults.get(key) or key in written]
    idle = {"clients bring their own data, losses and sampling": [key for key in changed if not _acts(key)]}
    for reason, keys in idle_keys(config, on_cpu=on_cpu).items():
        idle[reason] = [key for key in keys if _acts(key) and not is_under(key, "server")]
    return [f"No effect ({reason}): {', '.join(keys)}" for reason, keys in idle.items() if keys]
