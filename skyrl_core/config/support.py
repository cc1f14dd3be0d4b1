"""Every setting acts or is reported: the values that are refused, and the keys that do nothing."""

from typing import Any

from skyrl_core.config.schema import Config, leaves

_HARBOR = "terminal_bench_config.harbor"

# Ignoring any other value of these would train on something that the user did not ask for.
SUPPORTED_VALUES: dict[str, list[Any]] = {
    "trainer.strategy": ["fsdp2"],
    "trainer.algorithm.advantage_estimator": ["rloo_n"],
    "trainer.algorithm.use_kl_loss": [False],
    "trainer.update_epochs_per_batch": [1],
    "trainer.policy.fsdp_config.cpu_offload": [False],
    "trainer.resume_mode": ["latest", "none", None],
    "generator.backend": ["vllm"],
    "generator.inference_engine_tensor_parallel_size": [1],
    "generator.run_engines_locally": [True],
    f"{_HARBOR}.name": ["terminus-2", "bash-block"],
    f"{_HARBOR}.enable_reward_shaping": [False],
}


def _under(prefix: str, names: str) -> list[str]:
    return [f"{prefix}.{name}" for name in names.split()]


# A reason, and the keys or sections that it applies to.
NEVER_ACT = {
    "there is no reference model or KL term": _under(
        "trainer", "ref algorithm.kl_loss_coef placement.ref_num_nodes placement.ref_num_gpus_per_node"
    ),
    "there is no separate forward pass": ["trainer.micro_forward_batch_size_per_gpu"],
    "the gateway limits prompts by max_model_len and max_input_tokens": ["trainer.max_prompt_length"],
    "runs are not checkpointed or resumed": _under("trainer", "ckpt_interval ckpt_path max_ckpts_to_keep resume_mode"),
    "nothing is uploaded, registered or archived": [
        *_under("trainer", "hf_hub_repo_id hf_hub_private hf_hub_revision enable_db_registration"),
        *_under("terminal_bench_config", "archiving trace_upload"),
    ],
    "metrics go to the console and metrics.jsonl": _under("trainer", "project_name logger tracker_commit_each_step"),
    "engines are always asynchronous, behind the gateway": _under(
        "generator", "async_engine batched enable_http_endpoint"
    ),
    "engine statistics go to the engines' logs": _under("generator", "enable_ray_prometheus_stats vllm_stats_interval"),
    "the agent runs its own turns": _under(
        "generator", "timeout_multiplier max_turns append_eos_token_after_stop_str_in_multi_turn"
    ),
    "trials are not retried": _under(
        _HARBOR, "max_retries min_wait_sec max_wait_sec wait_multiplier exclude_exceptions"
    ),
    "Harbor has no such switch": _under(_HARBOR, "strict_json_parser enable_episode_logging enable_pane_logging"),
}


def _inactive(config: Config, on_cpu: bool, validates: bool) -> dict[str, list[str]]:
    harbor, algorithm = config.terminal_bench_config.harbor, config.trainer.algorithm
    conditions = [
        (
            algorithm.clip_reference == "learner",
            "with one update per batch, the ratio to the learner is 1 and the clip is idle",
            _under("trainer.algorithm", "eps_clip_low eps_clip_high"),
        ),
        (
            algorithm.clip_reference == "sampler",
            "the ratio to the sampler already corrects stale data",
            _under("trainer.algorithm", "use_tis tis_imp_ratio_cap"),
        ),
        (not algorithm.use_tis, "use_tis is off", ["trainer.algorithm.tis_imp_ratio_cap"]),
        (
            config.trainer.placement.colocate_all,
            "colocate_all trains synchronously",
            ["trainer.fully_async.max_staleness_steps"],
        ),
        (
            harbor.name != "terminus-2",
            "only terminus-2 reads them",
            _under(
                _HARBOR,
                "enable_summarize store_all_messages trajectory_config record_terminal_session interleaved_thinking",
            ),
        ),
        (harbor.environment_type != "daytona", "only Daytona has snapshots", [f"{_HARBOR}.auto_snapshot"]),
        (harbor.environment_type == "bubblewrap", "bubblewrap does not limit CPUs", [f"{_HARBOR}.override_cpus"]),
        (
            not harbor.enable_error_classification,
            "enable_error_classification is off, so an error masks its whole group",
            _under(_HARBOR, "passthrough_exceptions mask_exceptions zero_exceptions default_error_treatment"),
        ),
        (bool(config.data.train_data), "data.train_data is given", ["data.generated_tasks"]),
        (on_cpu, "there is no GPU", _under("generator", "gpu_memory_utilization enforce_eager weight_sync_backend")),
        (
            not on_cpu and bool(config.generator.engine_init_kwargs.kv_cache_memory_bytes),
            "kv_cache_memory_bytes sizes the cache",
            ["generator.gpu_memory_utilization"],
        ),
        (
            not validates,
            "there are no validation tasks",
            [
                *_under("trainer", "eval_interval eval_before_train eval_batch_size"),
                "generator.eval_n_samples_per_prompt",
            ],
        ),
    ]
    return NEVER_ACT | {reason: keys for applies, reason, keys in conditions if applies}


def problems(config: Config) -> list[str]:
    """Every reason why this config cannot run."""
    values, trainer = leaves(config), config.trainer
    found = [
        f"{key}={values[key]} is not supported; use {' or '.join(map(str, allowed))}"
        for key, allowed in SUPPORTED_VALUES.items()
        if values[key] not in allowed
    ]
    if not trainer.policy.model.path:
        found.append("trainer.policy.model.path is not set")
    if trainer.policy_mini_batch_size not in (None, trainer.train_batch_size):
        found.append(f"trainer.policy_mini_batch_size must equal trainer.train_batch_size ({trainer.train_batch_size})")
    shards = trainer.policy.fsdp_config.fsdp_size
    if shards != -1 and (shards < 1 or config.learner_ranks % shards):
        found.append(
            f"trainer.policy.fsdp_config.fsdp_size={shards} must be -1 or divide the {config.learner_ranks} ranks"
        )
    if config.generator.n_samples_per_prompt < trainer.algorithm.rloo_n_min_group_size:
        found.append(
            f"generator.n_samples_per_prompt={config.generator.n_samples_per_prompt} is below trainer.algorithm."
            f"rloo_n_min_group_size={trainer.algorithm.rloo_n_min_group_size}, so every advantage would be zero"
        )
    if config.generator.sampling_params.top_k == 1:
        found.append("generator.sampling_params.top_k=1 leaves the policy no choice, so every gradient would be zero")
    return found


def notices(config: Config, *, on_cpu: bool = False, validates: bool = True) -> list[str]:
    """What a user should hear at start-up. A key is mentioned only if its value is not the default."""
    defaults = leaves(Config())
    changed = [key for key, value in leaves(config).items() if value != defaults[key]]
    found = []
    for reason, prefixes in _inactive(config, on_cpu, validates).items():
        if keys := [key for key in changed if any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)]:
            found.append(f"No effect ({reason}): {', '.join(keys)}")
    sampling = config.generator.sampling_params.sampling
    if sampling.top_p < 1 and not sampling.records_kept_sets:
        found.append("Without top_k the engine cannot record what top_p kept; the learner uses the whole vocabulary")
    harbor = config.terminal_bench_config.harbor
    if unread := sorted(harbor.extra_body.keys() - {"chat_template_kwargs", "max_tokens", "max_completion_tokens"}):
        found.append(f"No effect (the gateway does not read them): {', '.join(unread)} in {_HARBOR}.extra_body")
    lists = [set(harbor.passthrough_exceptions), set(harbor.mask_exceptions), set(harbor.zero_exceptions)]
    if repeated := sorted(name for name in set.union(*lists) if sum(name in names for names in lists) > 1):
        found.append(f"In two error lists, where passthrough wins over mask and mask over zero: {', '.join(repeated)}")
    return found
