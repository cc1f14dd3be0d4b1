"""Fits the planner to one real run, and compares its predictions with three that have other bottlenecks.

Run: .venv/bin/python -m scripts.bench.planner
"""

import asyncio
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import httpx

from skyrl_core.rollout.environment import Outcome
from skyrl_core.rollout.phases import enter_phase
from skyrl_core.trajectory import Task

# Trial slots, the staleness bound, and steps.
RUNS = {"fitted": (16, 2, 20), "few slots": (4, 2, 10), "synchronous": (16, 0, 14), "many slots": (96, 6, 30)}


class Napper:
    """One request with a long prompt, and a verifier that takes a long-tailed time."""

    def __init__(self, config, run_dir):
        self._client = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))

    @staticmethod
    def load_tasks(config, split):
        return [Task(str(number), "") for number in range(400 * (split == "train"))]

    async def run(self, task, name, api_base):
        chat = {"messages": [{"role": "user", "content": "".join(random.choices("abcdfg ", k=1000))}]}
        (await self._client.post(f"{api_base}/chat/completions", json=chat)).raise_for_status()
        enter_phase("verifying")
        await asyncio.sleep(random.lognormvariate(0.7, 0.5))
        return Outcome(random.random())


def main():
    from skyrl_core.config.load import load_config
    from skyrl_core.planning.advice import make_plan
    from tests.support.jobs import read_lines
    from tests.support.models import save_tiny_model

    folder, worst = Path(tempfile.mkdtemp(prefix="planner-")), 0
    model = save_tiny_model(folder / "model", "qwen3")
    for name, (slots, staleness, steps) in RUNS.items():
        overrides = [
            f"experiments_dir={folder}",
            "environment_class=scripts.bench.planner:Napper",
            f"trainer.run_name={name}",
            f"trainer.policy.model.path={model}",
            f"trainer={{train_batch_size:4,max_steps:{steps},ckpt_interval:0}}",
            f"trainer.fully_async.max_staleness_steps={staleness}",
            "generator={n_samples_per_prompt:4,num_rollout_workers:1,sampling_params:{max_generate_length:4}}",
            f"terminal_bench_config.harbor.n_concurrent_trials={slots}",
        ]
        subprocess.run([sys.executable, "-m", "entrypoints.main", *overrides], check=True, stdout=subprocess.DEVNULL)
        measured = 3600 / fmean(row["timing/step"] for row in read_lines(folder / name / "metrics.jsonl")[1:])
        plan = make_plan(load_config([*overrides, f"plan.from_run={folder / 'fitted'}"]))
        predicted = plan.prediction.steps_per_hour
        worst = max(worst, abs(predicted / measured - 1))
        print(
            f"{name}: {predicted:.0f} steps an hour predicted, {measured:.0f} measured; {plan.bottleneck}", flush=True
        )
    sys.exit(f"Off by {worst:.0%}; the runs are in {folder}" if worst > 0.2 else 0)


if __name__ == "__main__":
    main()
