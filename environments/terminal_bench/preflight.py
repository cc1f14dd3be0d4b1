"""Refuses a sandbox or an agent that could not run these tasks. Otherwise every trial would fail, or score 0."""

import asyncio
import pkgutil
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from environments.sandbox.dockerfile import unsupported_reason
from environments.sandbox.layout import BASE_ENV
from environments.sandbox.probe import sandbox_problem
from environments.terminal_bench.tasks import refuse
from skyrl_core.config.schema import Config
from skyrl_core.config.support import HARBOR, OWN_AGENTS, SANDBOX_ALIASES
from skyrl_core.config.terminal_bench import Harbor
from skyrl_core.errors import UserError
from skyrl_core.trajectory import Task

_NO_GATEWAY = "http://127.0.0.1/v1"


def check_sandbox(config: Config, tasks: Sequence[Task]) -> None:
    harbor = config.terminal_bench_config.harbor
    if harbor.sandbox == "bubblewrap":
        if problem := sandbox_problem():
            raise UserError(problem)
        if harbor.name == "terminus-2":
            _check_terminus_programs(harbor)
        reasons = [(task.id, unsupported_reason(Path(task.source, "environment"))) for task in tasks]
        return refuse(reasons, "The bubblewrap sandbox cannot run these tasks")
    from harbor.environments.factory import EnvironmentFactory
    from harbor.models.environment_type import EnvironmentType
    from harbor.trial.trial import Trial

    from environments.terminal_bench.trial_config import trial_config

    try:
        if harbor.import_path:
            pkgutil.resolve_name(harbor.import_path).preflight()
        else:
            EnvironmentFactory.run_preflight(EnvironmentType(SANDBOX_ALIASES.get(harbor.sandbox, harbor.sandbox)))
        # Building a trial starts nothing, and finds a missing library or a task that this sandbox cannot take.
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(Trial.create(trial_config(config, tasks[0], "check", Path(folder), _NO_GATEWAY)))
    except (Exception, SystemExit) as error:  # Harbor's checks exit
        key = "import_path" if harbor.import_path else "environment_type"
        raise UserError(f"{HARBOR}.{key}={harbor.sandbox} cannot be used: {error}") from None


def _check_terminus_programs(harbor: Harbor) -> None:
    """terminus-2 would try to install them, which cannot work without a network."""
    if not shutil.which("tmux", path=BASE_ENV["PATH"]):
        raise UserError("terminus-2 needs tmux in /usr/bin, where the bubblewrap sandbox can see it")
    if harbor.record_terminal_session and not shutil.which("asciinema", path=BASE_ENV["PATH"]):
        raise UserError(
            f"To record, terminus-2 needs asciinema in /usr/bin. Install it, or set "
            f"{HARBOR}.record_terminal_session=false"
        )


def check_agent(config: Config) -> None:
    harbor = config.terminal_bench_config.harbor
    if harbor.name in OWN_AGENTS and not harbor.agent_kwargs:
        return  # building one imports litellm, which takes seconds
    from harbor.agents.factory import AgentFactory
    from harbor.agents.installed.base import BaseInstalledAgent

    from environments.terminal_bench.trial_config import agent_config

    try:
        with tempfile.TemporaryDirectory() as folder:
            agent = AgentFactory.create_agent_from_config(agent_config(config, _NO_GATEWAY, None), Path(folder))
            agent.model_connection  # noqa: B018  (resolving it checks that the agent speaks our protocol)
    except Exception as error:  # an agent is a program, and may raise anything
        raise UserError(f"{HARBOR}.name={harbor.name} cannot be used: {' '.join(str(error).split())}") from None
    shares_network = harbor.import_path or SANDBOX_ALIASES.get(harbor.sandbox, harbor.sandbox) == "singularity"
    if isinstance(agent, BaseInstalledAgent) and not shares_network:
        raise UserError(
            f"{HARBOR}.name={harbor.name} runs inside its sandbox, and {harbor.sandbox} cannot reach the gateway on "
            "the host's loopback. Use environment_type=apptainer, or an agent that runs on the host."
        )
