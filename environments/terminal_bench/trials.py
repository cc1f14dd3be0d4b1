"""Runs one Harbor trial, and reports how it ended."""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

from harbor.models.task.config import MultiStepRewardStrategy
from harbor.trial.trial import Trial

from environments.agents.program_agent import OUTPUT_FILE
from environments.agents.routes import Route
from environments.terminal_bench.failures import AgentMadeNoRequestError
from environments.terminal_bench.guard import Guard
from environments.terminal_bench.inside_agents import Equipment
from environments.terminal_bench.log_files import read_tail
from environments.terminal_bench.sandbox_names import name_sandbox
from environments.terminal_bench.shaping import RewardKeyError, shaped_reward, verifier_reward
from environments.terminal_bench.start_queue import StartQueue
from environments.terminal_bench.tampering import TamperingError, least_reward
from environments.terminal_bench.trial_config import AGENTS_WITHOUT_MODEL, agent_config, trial_config
from environments.terminal_bench.watch import Watch
from skyrl_core.config.generic import generic_settings
from skyrl_core.config.schema import Config
from skyrl_core.config.terminal_bench import OWN_AGENTS
from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.rollout.phases import requests_so_far
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)

_MAX_TEST_OUTPUT_BYTES = 2**20
_MAX_LISTED_PATHS = 20
_MAX_QUOTED_CHARACTERS = 1500


class TrialRunner:
    """Runs Harbor trials with one config, and turns their results into outcomes."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        settings = generic_settings(config)
        self._config = config
        self._harbor = config.terminal_bench_config.harbor
        self._errors = settings.errors
        self._has_model = self._harbor.name not in AGENTS_WITHOUT_MODEL
        self._run_dir = run_dir
        self._trials_dir = settings.trials_folder(run_dir)
        self._equipment = Equipment(config)
        self._starts = StartQueue()
        # Imports take seconds, or minutes on a shared file system. In a first trial, they would look like a hang.
        if agent := agent_config(config, "", None).import_path:
            for module in (agent.partition(":")[0], "harbor.llms.lite_llm"):
                import_module(module)
        # A filter on our handlers, and not a level on Harbor's logger, which would also empty each trial's own log.
        level = logging.getLevelNamesMapping()[self._harbor.log_level]
        for handler in logging.getLogger().handlers:
            handler.addFilter(lambda record: record.levelno >= level or not record.name.startswith("harbor"))

    async def run(self, task: Task, name: str, api_base: str) -> Outcome:
        """Runs one trial against the gateway at `api_base`. An error before the agent has started is raised."""
        async with self._starts.turn() as end_turn:
            with closing(self._equipment.route(api_base)) as route:
                trial = await Trial.create(trial_config(self._config, task, name, self._trials_dir, route.url))
                return await self._play(trial, task, route, end_turn)

    async def _play(self, trial: Any, task: Task, route: Route, end_turn: Callable[[], None]) -> Outcome:
        requests_before = requests_so_far()
        name_sandbox(trial, self._run_dir)
        guard = Guard(trial, self._harbor)
        watch = Watch(trial, guard, self._errors, evaluation=task.evaluation, has_model=self._has_model)
        watch.on_agent_start = end_turn
        try:
            await self._equipment.equip(trial, route)
            await trial.run()
        except Exception as error:  # Harbor could not tidy up, as after a log file that the model broke
            if not watch.agent_started:
                raise
            watch.note(error)
        finally:
            # Harbor makes loggers for each trial, and Python would keep them for ever.
            loggers = logging.root.manager.loggerDict
            for key in [key for key in loggers if f"{key}.".startswith(f"{trial.logger.name}.")]:
                del loggers[key]

        details = self._details(trial, guard)
        lowest = least_reward(self._harbor)
        made_no_request = requests_before is not None and requests_so_far() == requests_before
        if made_no_request and (failure := self._silent_agent(trial, watch)):
            return Outcome(None, failure, details | {"result": failure.lineage[0]}, least_reward=lowest)
        if guard.tampering:  # not a failure, which the error lists could retry or mask
            logger.warning("%s tampered with its reward: %s", trial.config.trial_name, guard.tampering)
            return Outcome(lowest, details=details)
        try:
            reward = self._reward(trial, shaped=self._harbor.enable_reward_shaping and not task.evaluation)
        except RewardKeyError as error:
            is_task_at_fault = not self._has_model
            failure = Failure.of(error, infrastructure=is_task_at_fault, permanent=True)
            return Outcome(None, failure, details, least_reward=lowest)
        return Outcome(reward, watch.ending(has_reward=reward is not None), details, least_reward=lowest)

    def _silent_agent(self, trial: Any, watch: Watch) -> Failure | None:
        """Returns the failure of a trial in which the model was never asked, unless that has another explanation."""
        name = self._harbor.name
        ending = watch.ending(has_reward=False)
        if not self._has_model or name in OWN_AGENTS or (ending and ending.infrastructure):
            return None
        if ending and ending.time_limit_sec is None:
            cause = ending.message
        else:
            output = _tail(trial.paths.agent_dir / OUTPUT_FILE).strip()[-_MAX_QUOTED_CHARACTERS:]
            cause = f"It {'ran out of time' if ending else 'ended without an error'}. {output}".strip()
        error = AgentMadeNoRequestError(f"The agent {name} made no request that the model could answer. {cause}")
        return Failure.of(error, infrastructure=True)

    def _details(self, trial: Any, guard: Guard) -> dict[str, str]:
        """Returns the columns of Harbor's trace export that only the trial knows."""
        result = trial.result
        paths = trial.paths
        details = {"agent": self._harbor.name, "date": result.started_at.isoformat()}
        with suppress(OSError, ValueError):  # a trace is no reason to lose the episode
            steps = [step.step_name for step in result.step_results or []]
            folders = [paths.step_verifier_dir(step) for step in steps] or [paths.verifier_dir]
            details["verifier_output"] = "".join(_tail(folder / paths.test_stdout_path.name) for folder in folders)
            details["instruction"] = "\n\n".join(map(trial.task.step_instruction, steps)) or trial.task.instruction
        if refused_hosts := getattr(trial.agent_environment, "refused_hosts", []):
            details["refused_hosts"] = ",".join(refused_hosts)
        if guard.undone:
            more = len(guard.undone) - _MAX_LISTED_PATHS
            details["undone"] = ", ".join(guard.undone[:_MAX_LISTED_PATHS]) + (f" and {more} more" if more > 0 else "")
        if guard.tampering:
            details["tampering"] = guard.tampering
            details["result"] = TamperingError.__name__
            # Traces and the report show this key, and not the others.
            details["verifier_output"] = f"{details.get('verifier_output', '')}\n[Tampering: {guard.tampering}]\n"
        elif result.exception_info:
            details["result"] = result.exception_info.exception_type
        elif result.verifier_result and "reward" in (rewards := result.verifier_result.rewards or {}):
            with suppress(OverflowError):  # with reward_weights, no range bounds this key
                details["result"] = str(float(rewards["reward"]))
        return details

    def _reward(self, trial: Any, *, shaped: bool) -> float | None:
        """Returns the trial's reward, in which a step that was never reached counts as 0.

        Harbor's own mean skips steps without a reward, so failing a `min_reward` could beat passing it.
        """
        paths = trial.paths
        steps = trial.result.step_results
        verified = [(step.verifier_result, paths.step_verifier_dir(step.step_name)) for step in steps or []]
        rewards = []
        for result, folder in verified or [(trial.result.verifier_result, paths.verifier_dir)]:
            if result is None:
                return None
            reward = verifier_reward(result.rewards or {}, self._harbor.reward_weights)
            output = _tail(folder / paths.test_stdout_path.name)
            turns = getattr(trial.agent, "turns", [])
            rewards.append(shaped_reward(reward, output, turns, self._harbor) if shaped else reward)
        rewards += [0.0] * (len(trial.task.config.steps or []) - len(rewards))
        final = trial.task.config.multi_step_reward_strategy is MultiStepRewardStrategy.FINAL
        return rewards[-1] if final else fmean(rewards)


def _tail(path: Path) -> str:
    return (read_tail(path, _MAX_TEST_OUTPUT_BYTES) or b"").decode(errors="replace")
