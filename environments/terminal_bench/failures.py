"""Whose fault a trial's exception is, and whether another attempt could help."""

import traceback

from harbor.llms.base import ContextLengthExceededError
from harbor.models.trial.error_policy import FailureCause, policy_for
from harbor.trial.errors import AgentTimeoutError
from harbor.verifier.verifier import AddTestsDirError, DownloadVerifierDirError

from environments.sandbox.errors import SandboxError, SandboxKilledError
from skyrl_core.rollout.environment import Failure

# An error that one of these libraries defines comes from a sandbox provider, or from our endpoint.
_PROVIDER_PACKAGES = ("daytona", "e2b", "modal", "kubernetes")
_CLIENT_PACKAGES = ("litellm", "openai", "httpx", "aiohttp")
_NOT_THE_MODEL = (FailureCause.SANDBOX_FAILED, FailureCause.MODEL_PROVIDER_FAILED, FailureCause.HARBOR_FAILED)


def describe(error: BaseException, *, agent_started: bool, time_limit_sec: float | None = None) -> Failure:
    if isinstance(error, SandboxKilledError) or isinstance(error.__cause__, SandboxKilledError):
        return Failure.of(error, infrastructure=not agent_started, out_of_budget=agent_started)
    if _defined_in(error, _PROVIDER_PACKAGES):  # before Harbor's table, where their names mean litellm's classes
        return Failure.of(error, infrastructure=True)
    policy = policy_for(type(error).__name__)
    out_of_budget = policy.cause == FailureCause.AGENT_EXHAUSTED_BUDGET or isinstance(error, ContextLengthExceededError)
    return Failure.of(
        error,
        infrastructure=not agent_started or policy.cause in _NOT_THE_MODEL or _is_infrastructure(error),
        time_limit_sec=time_limit_sec if isinstance(error, AgentTimeoutError) else None,
        out_of_budget=out_of_budget,
        permanent=not policy.retry,
    )


def _defined_in(error: BaseException, packages: tuple[str, ...]) -> bool:
    return any(base.__module__.startswith(packages) for base in type(error).__mro__)


def _is_infrastructure(error: BaseException) -> bool:
    if isinstance(error, AddTestsDirError | DownloadVerifierDirError | SandboxError):
        return True
    if isinstance(error, OSError) and error.errno is not None:  # the host's disk, descriptors or network
        return True
    # Harbor's providers raise plain RuntimeErrors, and their own timeouts come relabelled as the agent's.
    origin = error.__cause__ if isinstance(error, AgentTimeoutError) and error.__cause__ else error
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(origin.__traceback__)]
    return any(name.startswith("harbor.environments.") for name in modules) or _defined_in(error, _CLIENT_PACKAGES)
