"""Works out what a run's agents need in their sandboxes, and installs that before the first trial."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from environments.agents.bundles import Bundle, install_bundle
from environments.agents.programs import PROGRAMS, ProgramOptions, bundle_of
from environments.images.store import Store
from environments.sandbox.errors import SandboxError
from environments.terminal_bench.several_agents import configs_by_agent
from skyrl_core.config.schema import Config
from skyrl_core.config.validation import HARBOR, OWN_AGENTS, SANDBOX_ALIASES
from skyrl_core.errors import UserError

RouteKind = Literal["loopback", "shared", "address", "exec"]


def store_of(config: Config) -> Store:
    """Returns the image store, which also holds the agents' bundles."""
    folder = config.terminal_bench_config.images_in(config.experiments_dir).store_dir
    assert folder is not None
    return Store(Path(folder))


def program_bundle(config: Config) -> Bundle | None:
    """Returns the bundle of the config's one agent, or None if that is no program of the table."""
    harbor = config.terminal_bench_config.harbor
    if harbor.name not in PROGRAMS:
        return None
    try:
        return bundle_of(harbor.name, ProgramOptions.model_validate(harbor.agent_kwargs))
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        known = ", ".join(ProgramOptions.model_fields)
        raise UserError(f"{HARBOR}.agent_kwargs of {harbor.name}: {key}: {fault['msg']}. It takes {known}.") from None


def route_kind(config: Config) -> RouteKind | None:
    """Returns how the config's one agent reaches the gateway, or None if it runs on the host."""
    harbor = config.terminal_bench_config.harbor
    if not _runs_inside(harbor.name):
        return None
    sandbox = SANDBOX_ALIASES.get(harbor.sandbox, harbor.sandbox)
    if sandbox == "bubblewrap":
        return "loopback"
    if sandbox == "singularity":
        return "shared"
    return "address" if harbor.gateway_address else "exec"


def _runs_inside(name: str) -> bool:
    if name in (*PROGRAMS, *OWN_AGENTS):
        return name in PROGRAMS
    from harbor.agents.factory import AgentFactory
    from harbor.agents.installed.base import BaseInstalledAgent
    from harbor.models.trial.config import AgentConfig

    return issubclass(AgentFactory.get_agent_class_from_config(AgentConfig(name=name)), BaseInstalledAgent)


def install_agents(config: Config) -> None:
    """Installs the bundles that the store lacks, or raises `UserError`. Only this needs a network."""
    for of_agent in configs_by_agent(config).values():
        bundles = [program_bundle(of_agent)]
        if route_kind(of_agent) == "exec":
            from environments.agents.relay import RELAY_BUNDLE

            bundles.append(RELAY_BUNDLE)
        for bundle in filter(None, bundles):
            try:
                install_bundle(bundle, store_of(config))
            except (SandboxError, OSError) as error:
                raise UserError(
                    f"Cannot install {bundle.title}: {error}\n"
                    "Run `skyrl-core prepare` with the same settings on a machine that reaches your package indexes."
                ) from None
