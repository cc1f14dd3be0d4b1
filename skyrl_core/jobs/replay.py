"""A replay: it runs a kept batch through the learner, with no engine, and says where the gradient comes from."""

import asyncio
import logging
import math
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

import msgspec

from skyrl_core.checks.extensions import check_loss
from skyrl_core.checks.learner_fit import fit_to_learner
from skyrl_core.config.distillation import teachers_of
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.jobs.shell import Ending, Job, JobNeeds, closing_fleet, folder_of_its_own, run_in_shell
from skyrl_core.models.source import ModelSource, find_model, find_policy
from skyrl_core.models.teachers import with_teachers
from skyrl_core.placement.layout import plan_layout
from skyrl_core.placement.roles import Roles, training_roles
from skyrl_core.process import stop_phoning_home
from skyrl_core.redaction import Redactor
from skyrl_core.replay import rank
from skyrl_core.replay.findings import Findings, find_shares, tables
from skyrl_core.replay.request import KeptBatch, ReplayRequest
from skyrl_core.revisions import pinned
from skyrl_core.runtime.fleet import Fleet
from skyrl_core.scheduling.batch import LearningRates
from skyrl_core.storage.run_folder import Status
from skyrl_core.tracking.progress import Progress
from skyrl_core.training.batch_plans import plan_batch
from skyrl_core.training.context import RunContext
from skyrl_core.training.saving import learner_files

logger = logging.getLogger(__name__)

RESULT_FILE = "replay.json"
# Another layout, or a GPU's order of sums, may move a norm by this share of itself.
_ROUNDING = 0.01


class ReplayJob(Job):
    """Rebuilds a step's weights under the run's own loss, and then takes the step under the loss that is asked for."""

    def __init__(self, request: ReplayRequest, top: int) -> None:
        # Where the run's own loss has nothing to do, its models are not loaded.
        super().__init__(request.original if request.weights.earlier else request.config)
        self._request = request
        self._top = top
        self._why_not_own = request.weights.why_not_own

    def prepare(self, progress: Progress) -> JobNeeds:
        """Finds the models, and names a folder in the run's `replays/`."""
        request = self._request
        stop_phoning_home()
        self._model = self._find_model(request.config)
        first_model = self._model if self.config == request.config else self._find_model(self.config)
        config = request.config.model_copy(update={"experiments_dir": str(request.run_dir / "replays")})
        name = f"{request.batch.record.name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        return JobNeeds(_learner_only(self.config), first_model, folder_of_its_own(config, name))

    @property
    def runs_engines(self) -> bool:
        """A replay has only the learner."""
        return False

    def _find_model(self, config: Config) -> ModelSource:
        contents = self._request.batch.contents
        config = config.model_copy(deep=True)
        config.rewards.model.path = None
        check_loss(config)
        with pinned(contents.revisions):
            model = find_policy(config, engine_size=1) if config.sft.enabled else find_model(config)
            if any(teacher.place == "learner" for teacher in teachers_of(config).values()):
                model = with_teachers(config, model, resumes=True)  # the logprobs of any other are in the batch
        if model.fingerprint() != contents.model:
            raise UserError(
                f"{config.trainer.policy.model.path} is not the model that the run began with. If that has moved, "
                "give its place in trainer.policy.model.path."
            )
        return fit_to_learner(config, model, with_critic=config.uses_critic and not config.sft.enabled)

    def set_up(self, context: RunContext) -> None:
        """Says what is replayed, and refuses a loss whose models do not fit."""
        request = self._request
        plan_layout(request.config, context.backend.nodes([]), self._model, _learner_only(request.config))
        logger.info("Replaying %s on %s", request.batch.record.name, request.weights.describe())
        for key, change in request.changes.items():
            logger.info("Changed: %s: %s", key, change)

    async def run(self, context: RunContext) -> str:
        """Takes the earlier steps and then the step itself, and reports on that."""
        request = self._request
        checkpoint = request.weights.checkpoint
        async with closing_fleet(context.new_fleet(rank.ReplayRank), context.progress) as fleet:
            context.progress.phase = "starting the learner"
            await fleet.start(checkpoint.folder / "learner" if checkpoint else None)
            for batch in request.weights.earlier:
                await self._train_again(context, fleet, batch)
            if self.config != request.config:
                await fleet.deadlines.learner.wait("Changing the loss", self._change_loss(context, fleet))
            metrics, findings = await self._explain(context, fleet)
        self._report(context, metrics, findings)
        return f"replayed step {request.batch.record.step}"

    def conclude(self, context: RunContext, ending: Ending, stop_signals: Sequence[int]) -> None:
        """Says why there is no result, if there is none."""
        if ending.status != "completed":
            verb = "failed" if ending.status == "failed" else "was interrupted"
            logger.error("The replay %s: %s", verb, ending.reason)

    async def _train_again(self, context: RunContext, fleet: Fleet, batch: KeptBatch) -> None:
        """Takes an earlier step. If it does not give the run's norm, the weights are not the run's from there on."""
        step = batch.record.step
        context.progress.phase = f"taking step {step} again"
        plans = plan_batch(batch.contents.groups, self.config, context.model, context.layout)
        training = fleet.learner.train(plans, _rates(batch), context.folder.spool / "stop")
        metrics = await fleet.deadlines.learner.wait(f"Step {step}", training)
        assert metrics is not None, "nothing asks a replay's ranks to abandon a step"
        norm = _finite(metrics["policy/grad_norm"])
        if not self._why_not_own and not _agree(norm, batch.record.grad_norm):
            found = f"{_show(norm)}, and had {_show(batch.record.grad_norm)} in the run"
            self._why_not_own = f"on the way to them, step {step} had the gradient norm {found}"

    async def _change_loss(self, context: RunContext, fleet: Fleet) -> None:
        """Builds the learner of the other loss. Its state waits on disk, so that no rank holds two models."""
        context.progress.phase = "changing the loss"
        learner = fleet.learner
        state = context.folder.spool / "learner"
        try:
            await learner.save(state)
            await learner_files(learner, state)
            await asyncio.gather(*(rank.rebuild(each, self._request.config, self._model) for each in learner.ranks))
            await learner.load(state)
        finally:
            shutil.rmtree(state, ignore_errors=True)

    async def _explain(self, context: RunContext, fleet: Fleet) -> tuple[dict[str, float], Findings]:
        request = self._request
        ranks = fleet.learner.ranks
        context.progress.phase = "measuring each episode's gradient"
        plans = plan_batch(request.batch.contents.groups, request.config, self._model, context.layout)
        calls = [
            rank.explain(each, plan, _rates(request.batch), context.folder.spool / "stop", self._top)
            for each, plan in zip(ranks, plans, strict=True)
        ]
        # Episodes run one at a time, and a few of them again for each token that is measured.
        deadline = replace(fleet.deadlines.learner, seconds=fleet.deadlines.learner.seconds * 4 * (len(ranks) + 1))
        (metrics, parts), *_ = await deadline.wait("The replay", asyncio.gather(*calls))
        tokenizer = self._model.tokenizer()
        redact = Redactor(request.batch.contents.config).without_any
        return metrics, find_shares(parts, plans, request.batch.contents, lambda ids: redact(tokenizer.decode(ids)))

    def _report(self, context: RunContext, metrics: dict[str, float], findings: Findings) -> None:
        request = self._request
        record = request.batch.record
        norm = _finite(metrics["policy/grad_norm"])
        result = {
            "batch": record.name,
            "weights": request.weights.describe(),
            "why_not_own_weights": self._why_not_own,
            "changes": request.changes,
            "original_grad_norm": record.grad_norm,
            "metrics": {name: value for name, value in metrics.items() if not name.startswith("learner/")},
            **asdict(findings),
        }
        # msgspec writes a number that is not finite as null.
        context.folder.write_json(RESULT_FILE, msgspec.json.decode(msgspec.json.encode(result)))
        usual = f"; the steps before had about {record.usual_norm:.3g}" if record.usual_norm else ""
        lines = [f"Gradient norm: {_show(norm)} now, and {_show(record.grad_norm)} in the run{usual}"]
        if self._why_not_own:
            lines.append(f"Do NOT take these for the weights that step {record.step} had: {self._why_not_own}")
        elif request.changes or _agree(norm, record.grad_norm):
            lines.append(f"These are the weights that step {record.step} had")
        else:
            lines.append("The norms differ under the same settings, so the code, the device or its rounding is another")
        lines += tables(findings, self._top, supervised=request.config.sft.enabled)
        print("\n".join([*lines, f"\nAll figures: {context.folder.path / RESULT_FILE}"]), flush=True)


def _learner_only(config: Config) -> Roles:
    learner = training_roles(config).learner
    assert learner
    return Roles(learner=replace(learner, gradient_copies=2))


def _rates(batch: KeptBatch) -> LearningRates:
    return LearningRates(policy=batch.record.lr, critic=batch.record.critic_lr)


def _finite(norm: float) -> float | None:
    return norm if math.isfinite(norm) else None


def _agree(norm: float | None, recorded: float | None) -> bool:
    if norm is None or recorded is None:
        return norm == recorded
    return math.isclose(norm, recorded, rel_tol=_ROUNDING)


def _show(norm: float | None) -> str:
    return "not finite" if norm is None else f"{norm:.6g}"


def run_replay(request: ReplayRequest, top: int) -> Status:
    """Replays the batch, and shows the `top` episodes and tokens. It raises `UserError` if it cannot start."""
    return run_in_shell(ReplayJob(request, top))
