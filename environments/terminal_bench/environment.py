"""The `Environment` whose episodes are Harbor trials."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from environments.terminal_bench.file_tasks import generate_tasks
from environments.terminal_bench.preflight import check_agent, check_sandbox
from environments.terminal_bench.tasks import find_tasks
from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.errors import Finding, UserError
from skyrl_core.rollout.environment import Outcome, Split
from skyrl_core.trajectory import Task


class TerminalBench:
    def __init__(self, config: Config, run_dir: Path) -> None:
        from environments.terminal_bench.sandbox_names import discard_sandbox
        from environments.terminal_bench.trials import TrialRunner

        self._runner = TrialRunner(config, run_dir)
        if config.terminal_bench_config.harbor.sandbox != "bubblewrap":  # which ends with the worker's process
            self.discard = partial(discard_sandbox, config, run_dir)

    @staticmethod
    def load_tasks(config: Config, split: Split) -> list[Task]:
        data, generated = config.data, config.data.generated_tasks
        paths = data.train_data if split == "train" else data.val_data
        if split == "train" and not paths and not generated.train:
            raise UserError("data.train_data is empty. Give it folders of Harbor tasks, as in data.train_data=[tasks].")
        if not paths and not data.train_data and getattr(generated, split):
            root = user_path(config.experiments_dir) / "generated_tasks"
            paths = [str(generate_tasks(root, config.trainer.seed, split, getattr(generated, split), generated.kind))]
        tasks = find_tasks(paths, f"data.{split}_data", user_path(config.experiments_dir) / "task_cache")
        if tasks:
            check_agent(config)
            check_sandbox(config, tasks)
        return tasks

    @staticmethod
    def first_prompts(config: Config, tasks: Sequence[Task]) -> list[list[dict[str, str]]]:
        from environments.terminal_bench.task_checks import first_prompts

        return first_prompts(config, tasks)

    @staticmethod
    def check_verifiers(config: Config, tasks: Sequence[Task]) -> list[Finding]:
        from environments.terminal_bench.task_checks import check_verifiers

        return check_verifiers(config, tasks)

    async def run(self, task: Task, name: str, api_base: str) -> Outcome:
        return await self._runner.run(task, name, api_base)
