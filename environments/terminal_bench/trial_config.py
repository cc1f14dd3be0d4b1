"""Routes the flat `harbor.*` settings to the places where Harbor reads them."""

import math
from pathlib import Path
from typing import Any

from harbor.models.model_api_format import ModelApiFormat
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig, VerifierConfig

from skyrl_core.config.schema import Config
from skyrl_core.config.support import SANDBOX_ALIASES
from skyrl_core.trajectory import Task

# Harbor wants exactly one slash, which rules out a Hub id. The gateway does not read the name.
_MODEL_NAME = "hosted_vllm/policy"
_TERMINUS_KEYS = {
    "enable_summarize",
    "proactive_summarization_threshold",
    "store_all_messages",
    "trajectory_config",
    "record_terminal_session",
    "interleaved_thinking",
    "strict_json_parser",
    "enable_pane_logging",
    "enable_episode_logging",
}
_KEY_VARIABLE = "SKYRL_CORE_GATEWAY_KEY"


def trial_config(config: Config, task: Task, name: str, trials_dir: Path, api_base: str) -> TrialConfig:
    harbor = config.terminal_bench_config.harbor
    time_limit = harbor.eval_timeout_override_sec if task.evaluation else harbor.override_timeout_sec
    return TrialConfig(
        task=TaskConfig(path=Path(task.source)),
        trial_name=name,
        trials_dir=trials_dir,
        timeout_multiplier=harbor.timeout_multiplier,
        agent=agent_config(config, api_base, time_limit),
        environment=_sandbox(config),
        verifier=VerifierConfig(override_timeout_sec=harbor.verifier_override_timeout_sec),
    )


def agent_config(config: Config, api_base: str, time_limit: float | None) -> AgentConfig:
    bench, harbor = config.terminal_bench_config, config.terminal_bench_config.harbor
    if harbor.name in ("oracle", "nop"):  # which ask no model
        return AgentConfig(name=harbor.name, override_timeout_sec=time_limit)
    # litellm's own limit of 600 s would resend a request that is only queued or held.
    call = {"timeout": config.trainer.timeouts.rollout_sec}
    options: dict[str, Any] = {"api_base": api_base, "max_turns": harbor.max_episodes}
    agent: dict[str, Any] = {"model_name": _MODEL_NAME}
    if harbor.name == "bash-block":
        agent["import_path"] = "environments.terminal_bench.bash_agent:BashBlockAgent"
        options["call_options"] = call
    elif harbor.name == "terminus-2":
        agent["import_path"] = "environments.terminal_bench.terminus:Terminus"
        info = bench.model_info.model_dump(include=set(type(bench.model_info).model_fields))
        # It summarises by these limits, so they must be the ones that the gateway enforces.
        window = config.generator.engine_init_kwargs.max_model_len or info["max_input_tokens"]
        info["max_input_tokens"] = min(info["max_input_tokens"], window)
        info["max_output_tokens"] = min(info["max_output_tokens"], config.generator.sampling_params.max_generate_length)
        options |= harbor.model_dump(include=_TERMINUS_KEYS)
        options |= {"suppress_max_turns_warning": True, "llm_call_kwargs": call, "model_info": info}
    else:
        # The URL is the credential, but clients refuse to start without a key.
        key: dict[str, Any] = {"model_api_key_name": _KEY_VARIABLE, "env": {_KEY_VARIABLE: "not-read-by-the-gateway"}}
        key["model_api_format"] = ModelApiFormat.OPENAI_CHAT_COMPLETIONS
        agent, options = {"name": harbor.name, "model_name": "openai/policy", "base_url": api_base, **key}, {}
    return AgentConfig(**agent, override_timeout_sec=time_limit, kwargs=options | harbor.agent_kwargs)


def _sandbox(config: Config) -> EnvironmentConfig:
    harbor = config.terminal_bench_config.harbor
    options = harbor.model_dump(include={"override_cpus", "override_memory_mb", "override_storage_mb"})
    kind = harbor.sandbox
    # By Harbor's default, a sandbox that nobody removes runs, and is billed, for ever.
    idle_minutes = math.ceil(config.trainer.timeouts.rollout_sec / 60)
    daytona = {"auto_snapshot": harbor.auto_snapshot, "auto_stop_interval_mins": idle_minutes}
    options["kwargs"] = (daytona if kind == "daytona" else {}) | harbor.environment_kwargs
    if kind == "bubblewrap":
        return EnvironmentConfig(import_path="environments.sandbox.environment:BubblewrapEnvironment", **options)
    if harbor.import_path:
        return EnvironmentConfig(import_path=harbor.import_path, **options)
    return EnvironmentConfig(**options, type=SANDBOX_ALIASES.get(kind, kind))
