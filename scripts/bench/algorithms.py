"""Trains a tiny random model with each estimator, each loss and LoRA through the real loop, and prints the curves.

A prompt asks for digits or for capitals, and the reward is the share of the reply's characters that are such.
Starting the actors takes longer than a run, so the runs share them, and each builds its own learner.
"""

import argparse
import asyncio
import json
import string
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from environments.prompts.environment import Prompts
from skyrl_core.config.load import load_config
from skyrl_core.process import collect_less_often, stop_phoning_home

STEPS, MIN_GAIN = 30, 0.3
ALGORITHM = "trainer.algorithm"
KINDS = {"digits": string.digits, "CAPITALS": string.ascii_uppercase}
ESTIMATORS = ["rloo_n", "grpo", "dr_grpo", "rloo", "reinforce", "reinforce_baseline", "gae"]
RUNS = {
    **{name: [f"{ALGORITHM}.advantage_estimator={name}"] for name in ESTIMATORS},
    **{
        name: [f"{ALGORITHM}.policy_loss_type={name}"] for name in ("dual_clip", "gspo", "cispo", "importance_sampling")
    },
    "lora": ["trainer.policy.model.lora.rank=8", "trainer.policy.optimizer_config.lr=3e-3"],
}
RUNS["cispo"].append(f"{ALGORITHM}={{cispo_min_ratio:0.5,cispo_max_ratio:1.5}}")


class Characters(Prompts):
    def grade(self, reply, problem):
        return sum(character in problem.answer for character in reply) / max(len(reply), 1)


def config_of(folder, name):
    options = [
        f"experiments_dir={folder}",
        "environment_class=scripts.bench.algorithms:Characters",
        f"data.train_data=[{folder / 'prompts.jsonl'}]",
        f"trainer.policy.model.path={folder / 'model'}",
        f"trainer={{run_name:{name},max_steps:{STEPS},train_batch_size:4,policy_mini_batch_size:2}}",
        "trainer={micro_forward_batch_size_per_gpu:16,ckpt_interval:0,seed:1}",
        "trainer.policy.optimizer_config.lr=2e-3",
        "trainer.critic.optimizer_config.lr=1e-3",
        "generator={num_rollout_workers:1,n_samples_per_prompt:8}",
        "generator.sampling_params={max_generate_length:2,temperature:1.0,top_p:1.0,top_k:-1}",
        *RUNS[name],
    ]
    return load_config(options)


def rebuild(rank, config):
    from skyrl_core.learner.learner import Learner
    from skyrl_core.runtime.learner_settings import learner_settings

    rank._learner = Learner(learner_settings(config, rank._model, rank._layout.device))
    rank._sender._transfer.shutdown()
    rank._prepare_to_send()


async def curves(backend, folder, names):
    from skyrl_core.jobs.run import load_inputs
    from skyrl_core.placement.layout import plan_layout
    from skyrl_core.publishing.publisher import Publisher
    from skyrl_core.runtime.fleet import Fleet
    from skyrl_core.storage.run_folder import RunFolder
    from skyrl_core.tracking.progress import Progress
    from skyrl_core.training.context import RunContext
    from skyrl_core.training.loop import TrainingLoop
    from skyrl_core.training.policy import Policy
    from skyrl_core.training.resume import ResumePoint
    from skyrl_core.training.rollout_source import RolloutSource

    class SharedFleet(Fleet):
        async def start(self, learner_state=None):
            if not self.learner.ranks:
                await super().start()
                return
            for rank in self.learner.ranks:
                await rank.handle.call("__ray_call__", (rebuild, config), {})

        async def close(self):
            if name == names[-1]:
                await super().close()

    fleet = None
    for name in names:
        config = config_of(folder, name)
        inputs, run, start = load_inputs(config), RunFolder(config), ResumePoint("", "")
        run.create()
        layout = fleet.layout if fleet else plan_layout(config, backend.nodes([]), inputs.model)
        fleet = fleet or SharedFleet(backend, config, inputs.model, layout, run.path)
        context = RunContext(config, inputs.model, layout, backend, run, Progress("ERROR"))
        publisher = Publisher(config, run.path)
        policy = Policy(context, fleet, resumed=None)
        source = RolloutSource(context, policy, publisher, start, inputs.train, inputs.val)
        await TrainingLoop(context, policy, publisher, source, start).run()
        yield name, list(run.rows.values())


async def misses(backend, folder, names):
    missed = []
    for sharing in ([name for name in names if name != "lora"], ["lora"] * ("lora" in names)):
        async for name, steps in curves(backend, folder, sharing):
            rewards = [fmean(row["reward/avg_raw_reward"] for row in steps[at : at + 5]) for at in range(0, STEPS, 5)]
            clipped = fmean(row["policy/clip_fraction"] for row in steps)
            print(f"| `{name}` | {' '.join(f'{reward:.2f}' for reward in rewards)} | {clipped:.1%} |", flush=True)
            if rewards[-1] - rewards[0] < MIN_GAIN or (clipped > 0) == (name == "importance_sampling"):
                missed.append(name)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", choices=list(RUNS))
    names, folder = parser.parse_args().runs or list(RUNS), Path(tempfile.mkdtemp(prefix="algorithms-"))
    stop_phoning_home()
    collect_less_often()
    from skyrl_core.runtime.ray_cluster import ray_cluster
    from tests.support.models import save_tiny_model

    print(f"Run folders: {folder}\nMean reward over each 5 steps, and the share of tokens that were clipped:")
    save_tiny_model(folder / "model", "qwen3", tie_word_embeddings=False)
    rows = [{"prompt": kind * 2, "answer": characters} for kind, characters in KINDS.items()] * 2 * STEPS
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with ray_cluster() as backend:
        missed = asyncio.run(misses(backend, folder, names))
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
