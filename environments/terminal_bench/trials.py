"""Runs one Harbor trial, and reports how it ended."""

import logging
import traceback
from pathlib import Path
from typing import Any

from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig, VerifierConfig
from harbor.trial.errors import AgentTimeoutError
from harbor.trial.trial import Trial
from harbor.verifier.verifier import AddTestsDirError, DownloadVerifierDirError

from environments.sandbox.errors import SandboxError, SandboxKilledError
from environments.terminal_bench.bash_agent import BashBlockAgent
from environments.terminal_bench.tasks import HARBOR_TYPE_ALIASES
from skyrl_core.config.schema import Config
from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.trajectory import Task

# Harbor wants exactly one slash, which rules out a Hub id. The gateway does not read the name.
_MODEL_NAME = "hosted_vllm/policy"
_TERMINUS_KEYS = {
    "enable_summarize",
    "store_all_messages",
    "trajectory_config",
    "record_terminal_session",
    "interleaved_thinking",
}
# An error that one of these libraries defines comes from our endpoint or a sandbox provider.
_INFRASTRUCTURE_PACKAGES = ("litellm", "openai", "httpx", "aiohttp", "daytona", "e2b", "modal", "kubernetes")


class TrialRunner:
    def __init__(self, config: Config, run_dir: Path) -> None:
        self._bench, self._harbor = config.terminal_bench_config, config.terminal_bench_config.harbor
        # A shared folder gets a level for each run, because trial names repeat from run to run.
        shared = self._bench.trials_dir
        self._trials_dir = Path(shared) / run_dir.name if shared else run_dir / "trace_jobs"
        self._request_timeout = config.trainer.timeouts.rollout_sec
        # A filter on our handlers, and not a level on Harbor's logger, which would also empty each trial's own log.
        level = logging.getLevelNamesMapping()[self._harbor.log_level]
        for handler in logging.getLogger().handlers:
            handler.addFilter(lambda record: record.levelno >= level or not record.name.startswith("harbor"))

    async def run(self, task: Task, name: str, api_base: str) -> Outcome:
        trial = await Trial.create(self._trial_config(task, name, api_base))
        # Harbor keeps only an exception's name. Names collide between libraries, and hide base classes.
        errors: list[BaseException] = []
        record = trial._record_exception

        def keep(exc: BaseException) -> None:
            errors.append(exc)
            record(exc)

        trial._record_exception = keep
        try:
            result = await trial.run()
        finally:
            # Harbor makes loggers for each trial, and Python would keep them for ever.
            loggers = logging.root.manager.loggerDict
            for key in [key for key in loggers if f"{key}.".startswith(f"{trial.logger.name}.")]:
                del loggers[key]

        rewards = (result.verifier_result.rewards if result.verifier_result else None) or {}
        reward = rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)
        if not errors:
            return Outcome(reward)
        infrastructure = result.agent_execution is None or _is_infrastructure(errors[0])
        limit = trial._agent_timeout_sec if isinstance(errors[0], AgentTimeoutError) else None
        return Outcome(reward, Failure.of(errors[0], infrastructure=infrastructure, time_limit_sec=limit))

    def _trial_config(self, task: Task, name: str, api_base: str) -> TrialConfig:
        harbor = self._harbor
        return TrialConfig(
            task=TaskConfig(path=Path(task.source)),
            trial_name=name,
            trials_dir=self._trials_dir,
            agent=self._agent(api_base),
            environment=self._sandbox(),
            verifier=VerifierConfig(override_timeout_sec=harbor.verifier_override_timeout_sec),
        )

    def _agent(self, api_base: str) -> AgentConfig:
        harbor = self._harbor
        options: dict[str, Any] = {"api_base": api_base, "max_turns": harbor.max_episodes}
        # litellm's own limit of 600 s would resend a request that is only queued or held.
        call = {"extra_body": harbor.extra_body, "timeout": self._request_timeout}
        agent: dict[str, Any]
        if harbor.name == BashBlockAgent.name():
            agent = {"import_path": f"{BashBlockAgent.__module__}:{BashBlockAgent.__name__}"}
            options["call_options"] = call
        else:
            agent = {"name": harbor.name}
            options |= harbor.model_dump(include=_TERMINUS_KEYS) | {
                "suppress_max_turns_warning": True,
                "llm_call_kwargs": call,
                "model_info": self._bench.model_info.model_dump()
                | {"input_cost_per_token": 0, "output_cost_per_token": 0},
            }
        return AgentConfig(
            **agent, model_name=_MODEL_NAME, override_timeout_sec=harbor.override_timeout_sec, kwargs=options
        )

    def _sandbox(self) -> EnvironmentConfig:
        kind = self._harbor.environment_type
        options = self._harbor.model_dump(include={"override_cpus", "override_memory_mb", "override_storage_mb"})
        if kind == "bubblewrap":
            return EnvironmentConfig(import_path="environments.sandbox.environment:BubblewrapEnvironment", **options)
        if kind == "daytona":
            options["kwargs"] = {"auto_snapshot": self._harbor.auto_snapshot}
        return EnvironmentConfig(**options, type=HARBOR_TYPE_ALIASES.get(kind, kind))


def _is_infrastructure(error: BaseException) -> bool:
    cause = error.__cause__
    if isinstance(error, SandboxKilledError) or isinstance(cause, SandboxKilledError):
        return False
    if isinstance(error, AddTestsDirError | DownloadVerifierDirError):
        return True
    if isinstance(error, OSError) and error.errno is not None:  # the host's disk, descriptors or network
        return True
    # Harbor's providers raise plain RuntimeErrors, and their own timeouts come relabelled as the agent's.
    origin = cause if isinstance(error, AgentTimeoutError) and cause else error
    frames = [frame for frame, _ in traceback.walk_tb(origin.__traceback__)]
    if any(frame.f_globals.get("__name__", "").startswith("harbor.environments.") for frame in frames):
        return True
    return isinstance(error, SandboxError) or any(
        base.__module__.startswith(_INFRASTRUCTURE_PACKAGES) for base in type(error).__mro__
    )
