"""The whole config. Each setting has its type, its default and its meaning in this package.

The names are those of SkyRL-style recipes. `support.py` has the refused values, and `notices.py` the idle settings.
"""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt, PrivateAttr

from skyrl_core.config.base import Section
from skyrl_core.config.generator import Generator
from skyrl_core.config.plan import Plan
from skyrl_core.config.terminal_bench import TerminalBench
from skyrl_core.config.trainer import Trainer


class GeneratedTasks(Section):
    train: NonNegativeInt = 0
    """Where `train_data` is empty, generate this many file-handling tasks."""
    val: NonNegativeInt = 0
    """Held-out tasks to generate with them, where `val_data` is empty too."""


class Data(Section):
    train_data: list[str] = []
    """Harbor tasks: folders of them, single ones, parquet files or their folders, and Hub datasets as `org/name`."""
    val_data: list[str] = []
    """The same, for evaluation."""
    generated_tasks: GeneratedTasks = GeneratedTasks()


class Fanout(Section):
    enabled: bool = True
    num_coordinators: PositiveInt = 4
    cpus_per_coordinator: PositiveInt = 8


class Rollout(Section):
    fanout: Fanout = Fanout()


class Check(Section):
    level: Literal["config", "tasks", "full"] = "config"
    """How far `entrypoints.check` looks."""
    sample: NonNegativeInt = 8
    """Tasks whose verifiers it tries, with their solution and with doing nothing."""


class Config(Section):
    experiments_dir: str = "experiments"
    """The folder that holds runs. Every node must see it."""
    environment_class: str = "environments.terminal_bench.environment:TerminalBench"
    """The `Environment` that loads tasks and runs episodes, as `module:Class`."""
    trainer: Trainer = Trainer()
    generator: Generator = Generator()
    data: Data = Data()
    terminal_bench_config: TerminalBench = TerminalBench()
    check: Check = Check()
    plan: Plan = Plan()
    rollout: Rollout = Rollout()
    teacher: dict[str, Any] = {}

    _written_keys: frozenset[str] = PrivateAttr(frozenset())  # in a recipe file or on the command line

    @property
    def max_staleness(self) -> int:
        return 0 if self.trainer.placement.colocate_all else self.trainer.fully_async.max_staleness_steps

    @property
    def learner_ranks(self) -> int:
        return self.trainer.placement.policy_num_nodes * self.trainer.placement.policy_num_gpus_per_node

    @property
    def rollout_workers(self) -> int:
        """A worker without a trial slot could never finish a group."""
        return min(self.generator.num_rollout_workers, self.terminal_bench_config.harbor.n_concurrent_trials)

    @property
    def episodes_at_deadline(self) -> int:
        algorithm, wanted = self.trainer.algorithm, self.trainer.fully_async.group_deadline_min_episodes
        needed = algorithm.rloo_n_min_group_size if algorithm.advantage_estimator == "rloo_n" else 2
        return max(wanted or -(-self.generator.n_samples_per_prompt // 2), needed)

    @property
    def uses_reference(self) -> bool:
        return self.trainer.algorithm.use_kl_loss and self.trainer.algorithm.kl_loss_coef > 0

    @property
    def updates_per_step(self) -> int:
        trainer = self.trainer
        mini_batches = trainer.train_batch_size // (trainer.policy_mini_batch_size or trainer.train_batch_size)
        return mini_batches * trainer.update_epochs_per_batch
