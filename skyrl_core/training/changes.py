"""Which settings differ from those of an earlier start, and what each difference affects.

The lists name what is harmless. So a setting that nobody has thought about makes a resume play its groups again.
The keys of an environment's section join the lists through the markers on their fields.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from skyrl_core.config.base import flatten, is_under
from skyrl_core.config.declarations import keys_marked
from skyrl_core.config.markers import ACTS_ON_ERRORS, LEAVES_TRAINING_ALONE
from skyrl_core.config.schema import Config
from skyrl_core.config.validation import under

# These say where and how fast the work is done, and what is recorded. Data, models and the chat template are known by
# their content, so their paths are here too.
_LEAVE_TRAINING_ALONE = [
    *["experiments_dir", "data", "check", "plan", "server", "rollout", "extra_env", "container"],
    *under("trainer", "placement timeouts watchdog max_restarts fully_async.num_parallel_generation_workers"),
    *under("trainer", "micro_train_batch_size_per_gpu micro_forward_batch_size_per_gpu max_micro_batch_tokens"),
    *under("trainer", "skip_zero_advantages share_prefixes chunked_logits logits_chunk_bytes use_sample_packing"),
    *under("trainer", "gradient_checkpointing gradient_checkpointing_use_reentrant flash_attn ref.fsdp_config"),
    *under("trainer", "selective_checkpointing compile_layers attention_kernel"),
    *under("trainer.policy", "model.path model.lora.export fsdp_config sequence_parallel_size"),
    *under("trainer", "strategy attn_backend policy.tensor_parallel_size policy.megatron_config ref.megatron_config"),
    *under("trainer", "eval_before_train eval_interval eval_holds_training eval_batch_size"),
    *under("trainer", "run_name export_path hf_save_interval ckpt_interval ckpt_path max_ckpts_to_keep"),
    *under("trainer", "keep_best_export kept_batches sweep"),
    *under("trainer", "resume_mode resume_path hf_hub_repo_id hf_hub_private hf_hub_revision enable_db_registration"),
    *under("trainer", "hf_hub_history_gb log_level log_path project_name logger tracker_commit_each_step"),
    *under("generator", "num_inference_engines inference_engine_tensor_parallel_size num_rollout_workers"),
    *under("generator", "weight_sync_backend gpu_memory_utilization max_num_seqs max_num_batched_tokens"),
    *under("generator", "enable_prefix_caching enable_chunked_prefill enforce_eager vllm_stats_interval"),
    *under("generator", "run_engines_locally remote_inference_engine_urls enable_http_endpoint http_endpoint_port"),
    *under("generator", "eval_n_samples_per_prompt engine_init_kwargs.kv_cache_memory_bytes"),
    *under("generator", "engine_init_kwargs.custom_chat_template_chat_completion_path"),
    *under("rewards", "model.use_gpu judge.max_concurrent"),
    *keys_marked(LEAVES_TRAINING_ALONE),
]
# These act on a group only once it is in a batch.
_ACT_ON_BATCHES = [
    "teacher",
    *under("trainer", "algorithm policy.optimizer_config ref critic epochs max_steps update_epochs_per_batch"),
    *under("trainer", "train_batch_size policy_mini_batch_size"),
    *under("trainer.fully_async", "max_staleness_steps max_refills_per_step"),
]
_FILTER = "trainer.algorithm.dynamic_filtering"
_ACT_ON_ERRORS = keys_marked(ACTS_ON_ERRORS)


def find_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """Describes each changed key. One that an earlier release lacked counts only if it is not at its default."""
    before = flatten(Config().model_dump()) | flatten(old)
    after = flatten(new)
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return {key: f"{before.get(key)!r} -> {after.get(key)!r}" for key in keys}


def affecting_training(keys: Iterable[str]) -> list[str]:
    """Returns the keys that can change what the model learns."""
    return [key for key in keys if not _is_among(key, _LEAVE_TRAINING_ALONE)]


def affecting_every_group(keys: Iterable[str]) -> list[str]:
    """Returns the keys after whose change no finished group can be kept."""
    later = [*_ACT_ON_BATCHES, *_ACT_ON_ERRORS]
    return [key for key in affecting_training(keys) if is_under(key, _FILTER) or not _is_among(key, later)]


def affecting_errors(keys: Iterable[str]) -> list[str]:
    """Returns the keys after whose change a group that met an error cannot be kept."""
    return [key for key in keys if _is_among(key, _ACT_ON_ERRORS)]


def _is_among(key: str, prefixes: Sequence[str]) -> bool:
    return any(is_under(key, prefix) for prefix in prefixes)
