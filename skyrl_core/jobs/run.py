"""A training run, by reinforcement learning or by supervised fine-tuning."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from skyrl_core.checks.learner_fit import fit_to_learner
from skyrl_core.checks.notices import notices
from skyrl_core.checks.preflight import check_tools
from skyrl_core.checks.replay_fit import check_replay
from skyrl_core.checks.task_lists import load_split
from skyrl_core.checks.teacher_servers import check_teacher_servers
from skyrl_core.config.schema import Config
from skyrl_core.config.sources import has_named_sources
from skyrl_core.data.content import check_splits_apart
from skyrl_core.data.examples import Examples
from skyrl_core.data.selection import LeftOut, Selection, select_tasks
from skyrl_core.errors import UserError
from skyrl_core.jobs import common
from skyrl_core.jobs.restarts import RestartingLoop
from skyrl_core.jobs.shell import Ending, Job, JobNeeds, run_in_shell
from skyrl_core.models.source import ModelSource, find_model, find_policy, has_plain_head, packs
from skyrl_core.models.teachers import with_teachers
from skyrl_core.placement.roles import sft_roles, training_roles
from skyrl_core.publishing.parts import wanted_parts
from skyrl_core.publishing.publisher import Publisher
from skyrl_core.publishing.run import publish_command
from skyrl_core.revisions import pinned
from skyrl_core.storage.run_folder import RunFolder, Status, resumes_own_checkpoint
from skyrl_core.tracking.progress import Progress
from skyrl_core.training.checkpoint_needs import checkpoint_needs
from skyrl_core.training.context import RunContext
from skyrl_core.training.loop import TrainingLoop
from skyrl_core.training.policy import Policy
from skyrl_core.training.resume import (
    ResumePoint,
    find_start,
    is_finished,
    pinned_revisions,
    pinned_selection,
    refuse_other_run,
)
from skyrl_core.training.rollout_source import RolloutSource
from skyrl_core.training.sft_inputs import load_examples
from skyrl_core.training.sft_source import SftSource
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingInputs:
    """The model that a run trains, and what it trains and validates on."""

    model: ModelSource
    train: list[Task]
    val: list[Task]
    examples: Examples | None = None
    """The rows of fine-tuning. With these, `train` and `val` hold only the rows' digests, for a resume to compare."""
    left_out: LeftOut = field(default_factory=dict)
    """The training tasks that pass rates have ruled out."""

    @property
    def played_tasks(self) -> list[Task]:
        """The tasks that an environment will be given."""
        return [] if self.examples else [*self.train, *self.val]

    @property
    def unit(self) -> str:
        """The word for what the splits consist of."""
        return "rows" if self.examples else "tasks"

    def describe(self) -> str:
        """Gives the size of each split."""
        return f"{self.unit.capitalize()}: {len(self.train)} for training, {len(self.val)} for validation"


class TrainingJob(Job):
    """Trains from step 0 or from a checkpoint, and restarts from its last checkpoint if the learner is lost."""

    def prepare(self, progress: Progress) -> JobNeeds | None:
        """Loads the model and the data, and finds where to resume. A run that is complete returns None."""
        config = self.config
        roles = training_roles(config)
        common.check_servers_are_reachable(roles)
        folder = RunFolder(config, resumes=config.trainer.resume_mode in ("latest", "from_path"))
        with pinned(pinned_revisions(folder)) as revisions:
            inputs = load_inputs(config, pinned_selection(folder))
        if is_finished(folder):
            refuse_other_run(config, folder, inputs.model, inputs.train, inputs.val)
            logger.warning("The run in %s is complete, so there is nothing to do", folder.path)
            if wanted_parts(config):
                logger.info("If its publishing was cut short, run: %s", publish_command(folder.path))
            return None
        check_tools(config, inputs.model, inputs.played_tasks)
        check_teacher_servers(config, inputs.model)
        self._inputs = inputs
        self._start = find_start(config, folder, inputs.model, inputs.train, inputs.val, revisions, inputs.left_out)
        return JobNeeds(roles, inputs.model, folder, checkpoint=self._start.checkpoint, trackers=config.trainer.loggers)

    def set_up(self, context: RunContext) -> None:
        """Announces the run, and builds its loop."""
        checkpoint = self._start.checkpoint
        _announce(context, self._inputs, step=checkpoint.state.step if checkpoint else 0)
        self._publisher = Publisher(self.config, context.folder.path)
        make_loop = partial(new_loop, context, self._inputs, self._publisher)
        self._loop = RestartingLoop(self.config, make_loop, context.folder, self._start)

    async def run(self, context: RunContext) -> str:
        """Trains to the end, and returns why it ended."""
        return await self._loop.run()

    def conclude(self, context: RunContext, ending: Ending, stop_signals: Sequence[int]) -> None:
        """Shows the result, writes the report and publishes."""
        common.report_and_publish(context, self._publisher, ending, stop_signals)

    @property
    def trained_steps(self) -> int:
        """The steps so far, those before a resume included."""
        return self._loop.step

    def skip_final_checkpoint(self) -> None:
        """Gives up the checkpoint that an interruption is waiting for."""
        self._loop.skip_final_checkpoint()


def run_job(config: Config) -> Status:
    """Runs the training that the config describes. It raises `UserError` if that cannot start."""
    return run_in_shell(TrainingJob(config))


def new_loop(context: RunContext, inputs: TrainingInputs, publisher: Publisher, start: ResumePoint) -> TrainingLoop:
    """Puts together a loop that goes on from `start`, on a new fleet."""
    policy = Policy(context, context.new_fleet(), start.checkpoint)
    if inputs.examples:
        examples = SftSource(context, policy, start, inputs.examples)
        return TrainingLoop(context, policy, publisher, examples, start)
    rollouts = RolloutSource(context, policy, publisher, start, inputs.train, inputs.val)
    return TrainingLoop(context, policy, publisher, rollouts, start)


def load_inputs(config: Config, left_out: LeftOut | None = None) -> TrainingInputs:
    """Fetches and checks the model and the data of a training run. A resume gives the run's `left_out`."""
    if not config.sft.enabled:
        selection, val = _load_selection(config, left_out or {})
        model = with_teachers(config, find_model(config), resumes=resumes_own_checkpoint(config))
        model = fit_to_learner(config, model, with_critic=config.uses_critic)
        check_replay(config, model)
        return TrainingInputs(model, selection.tasks, val, left_out=selection.left_out)
    common.check_before_loading(config)
    model = find_policy(config, engine_size=sft_roles(config).engine_size)  # rows are judged with its tokeniser
    model = fit_to_learner(config, model)
    examples = load_examples(config, model)
    val = [Task(example.digest, "", digest=example.digest) for example in examples.val]
    return TrainingInputs(model, examples.tasks, val, examples)


def load_tasks(config: Config) -> tuple[list[Task], list[Task]]:
    """Loads and checks the tasks for training and those for validation."""
    selection, val = _load_selection(config, left_out={})
    return selection.tasks, val


def _load_selection(config: Config, left_out: LeftOut) -> tuple[Selection, list[Task]]:
    common.check_before_loading(config)
    selection = select_tasks(config.data.select, load_split(config, "train"), left_out)
    train = selection.tasks
    val = load_split(config, "val")
    try:
        check_splits_apart(config, train, val)
    except OSError as error:
        raise UserError(str(error)) from None
    trainer = config.trainer
    if len(train) * trainer.epochs < trainer.train_batch_size:
        raise UserError(
            f"{len(train)} task(s) over trainer.epochs={trainer.epochs} cannot fill one batch of "
            f"trainer.train_batch_size={trainer.train_batch_size}"
        )
    return selection, val


def _announce(context: RunContext, inputs: TrainingInputs, step: int) -> None:
    """Logs what is about to run, and warns of idle settings and of what will cost memory or disk."""
    config = context.config
    layout = context.layout
    parts = [f"{layout.roles.ranks} learner rank(s)"]
    if layout.roles.engines:
        parts += [common.describe_engines(context), f"sync over {layout.transport}"]
    parts.append(f"{len(inputs.train)} training and {len(inputs.val)} validation {inputs.unit}")
    logger.info("%s: %s", common.describe_policy(context), ", ".join(parts))
    if has_named_sources(config):
        sizes = Counter(task.data_source for task in inputs.train)
        logger.info("Training tasks by source: %s", ", ".join(f"{name} {size}" for name, size in sizes.items()))
    for notice in notices(config, on_cpu=layout.device == "cpu", validates=bool(inputs.val)):
        logger.warning(notice)
    if not has_plain_head(config, inputs.model):
        logger.warning("The learner will hold a micro-batch's whole logits, which takes much more memory")
    if config.trainer.use_sample_packing and not packs(config, inputs.model):
        logger.warning("Packing would change this architecture's results, so sequences are padded, and share nothing")
    if shortage := checkpoint_needs(config, inputs.model, len(inputs.train), step).shortage:
        logger.warning(shortage)
    common.warn_of_unread_template_variables(context)
