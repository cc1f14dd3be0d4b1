"""Notes each error of one trial as it happens. Harbor keeps only a name, and names collide and hide base classes."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from harbor.verifier.verifier import AddTestsDirError, DownloadVerifierDirError

from environments.terminal_bench.failures import (
    FATAL_ERRORS,
    describe,
    destroyed_its_sandbox,
    filled_its_disk,
    provider_is_at_fault,
)
from environments.terminal_bench.guard import ANSWER_SEC, Guard
from skyrl_core.config.generic import ErrorPolicy
from skyrl_core.rollout.environment import Failure
from skyrl_core.rollout.phases import enter_phase
from skyrl_core.rollout.treatment import treatment_for

Phase = Callable[..., Awaitable[Any]]


class Watch:
    """Wraps a trial's phases to note their errors, and has the guard seal the sandbox after each turn of the agent."""

    def __init__(self, trial: Any, guard: Guard, errors: ErrorPolicy, *, evaluation: bool, has_model: bool) -> None:
        """`has_model` is false for an agent such as the oracle, whose errors cannot be a model's doing."""
        self._trial = trial
        self._guard = guard
        self._errors = errors
        self._has_model = has_model
        self._evaluation = evaluation
        self._failures: list[Failure] = []
        self._seen: list[BaseException] = []
        self._sandbox_destroyed = False
        self.agent_started = False
        self.on_agent_start: Callable[[], None] = lambda: None
        self._record = trial._record_exception
        trial._record_exception = self._note_and_record
        trial._run_agent_phase = self._sealed(self._acting(trial._run_agent_phase))
        trial._run_shared_verifier = self._verifying(trial._run_shared_verifier)
        trial._run_separate_verifier = self._verifying(trial._run_separate_verifier)
        trial._verify_with_timeout = self._transferring(trial._verify_with_timeout)
        if trial.task.has_steps:
            trial._reset_shared_step_verifier_dirs = self._setting_up(trial._reset_shared_step_verifier_dirs)
            trial._prepare_step = self._preparing(self._setting_up(trial._prepare_step))

    def ending(self, *, has_reward: bool) -> Failure | None:
        """Returns the failure that the trial ended in, if any.

        That is its first error, unless a later fault of infrastructure cost the trial its reward or spoilt a step.
        """
        faults = [failure for failure in self._failures if failure.infrastructure]
        if not faults or (has_reward and not self._trial.task.has_steps):
            return next(iter(self._failures), None)
        return replace(faults[0], out_of_budget=any(failure.out_of_budget for failure in self._failures))

    def note(self, error: BaseException, time_limit_sec: float | None = None) -> Failure:
        """Records an error of the trial, and returns it as a failure."""
        failure = describe(error, agent_started=self.agent_started, time_limit_sec=time_limit_sec)
        self._add(failure, error)
        return failure

    def _add(self, failure: Failure, error: BaseException | None = None) -> None:
        """Records each error once, and none after the sandbox's destruction, since those are only its consequences."""
        if error in self._seen or self._sandbox_destroyed:
            return
        self._failures.append(failure)
        if error:
            self._seen.append(error)
            self._sandbox_destroyed = self.agent_started and destroyed_its_sandbox(error)

    def _note_and_record(self, error: BaseException) -> None:
        self.note(error)
        self._record(error)

    def _acting(self, phase: Phase) -> Phase:
        async def run(**arguments: Any) -> None:
            self.agent_started = True
            self.on_agent_start()
            enter_phase("acting")
            try:
                await phase(**arguments)
            except Exception as error:
                if filled_its_disk(error):
                    failure = await self._note_in_used_sandbox(error, self._trial.agent_environment)
                else:
                    failure = self.note(error, arguments["timeout_sec"])
                # After most errors, Harbor would skip the verifier of a single step, and leave nothing to pass on.
                passes = treatment_for(failure, self._errors, evaluation=self._evaluation) == "passthrough"
                if not passes or self._trial.task.has_steps:
                    raise
                self._record(error)

        return run

    def _sealed(self, phase: Phase) -> Phase:
        async def seal() -> None:
            enter_phase("verifying")
            # A sandbox that failed under the agent by no fault of the model cannot be sealed either.
            blameless = any(failure.infrastructure for failure in self._failures)
            await self._noted(self._guard.after_agent(blameless=blameless))

        async def run(**arguments: Any) -> None:
            await self._noted(self._guard.before_agent(arguments["instruction"], arguments.get("step_cfg")))
            try:
                await phase(**arguments)
            except Exception:  # after a timeout, the verifier still runs
                await seal()
                raise
            await seal()

        return run

    def _verifying(self, phase: Phase) -> Phase:
        async def run(**arguments: Any) -> Any:
            enter_phase("verifying")
            return await self._noted(phase(**arguments))

        return run

    async def _noted[T](self, work: Awaitable[T]) -> T:
        try:
            return await work
        except Exception as error:
            if filled_its_disk(error):
                await self._note_in_used_sandbox(error, self._trial.agent_environment)
            else:
                self.note(error)
            raise

    def _transferring(self, verify: Phase) -> Phase:
        async def run(verifier: Any, timeout_sec: float | None) -> Any:
            try:
                return await verify(verifier, timeout_sec)
            except (AddTestsDirError, DownloadVerifierDirError) as error:
                await self._note_in_used_sandbox(error, verifier.environment)
                raise

        return run

    def _setting_up(self, work: Phase) -> Phase:
        async def run(*values: Any, **named: Any) -> None:
            try:
                await work(*values, **named)
            except Exception as error:
                await self._note_in_used_sandbox(error, self._trial.agent_environment)
                raise

        return run

    def _preparing(self, prepare: Phase) -> Phase:
        """Harbor swallows what a step's set-up script or health check raised, and leaves its name and message."""

        async def run(step: Any, result: Any, **named: Any) -> None:
            await prepare(step, result, **named)
            if info := result.exception_info:
                name = info.exception_type
                message = info.exception_message
                has_run = name in {"HealthcheckError", *FATAL_ERRORS} or "setup.sh exited with code" in message
                by_the_model = has_run and await self._may_be_the_models(self._trial.agent_environment)
                self._add(Failure((name,), message, infrastructure=not by_the_model))

        return run

    async def _note_in_used_sandbox(self, error: Exception, sandbox: Any) -> Failure:
        """Records an error of a sandbox in which the agent may have worked.

        What the agent left, such as a full disk, can break a transfer or a set-up just as an outage can.
        """
        failure = describe(error, agent_started=self.agent_started)
        if failure.infrastructure and not provider_is_at_fault(error) and await self._may_be_the_models(sandbox):
            failure = replace(failure, infrastructure=False, out_of_budget=True)
        self._add(failure, error)
        return failure

    async def _may_be_the_models(self, sandbox: Any) -> bool:
        """Whether a model has acted, and the provider still runs commands."""
        if not self.agent_started or not self._has_model:
            return False
        try:
            await sandbox.exec("true", cwd="/", timeout_sec=ANSWER_SEC)
        except Exception as error:
            return destroyed_its_sandbox(error) or filled_its_disk(error)
        return True
