"""Trains a tiny random model with each estimator, each loss and LoRA, as whole jobs, and prints the curves.

A prompt asks for digits or for capitals, and the reward is the share of the reply's characters that are such.
"""

import argparse
import json
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from environments.prompts.environment import Prompts

STEPS, LEAST_GAIN = 40, 0.3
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


def curve(folder, name):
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
    subprocess.run([sys.executable, "-m", "entrypoints.main", *options], check=True, stdout=subprocess.DEVNULL)
    return [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]


def main():
    from tests.support.models import save_tiny_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", choices=list(RUNS))
    names, folder, missed = parser.parse_args().runs or RUNS, Path(tempfile.mkdtemp(prefix="algorithms-")), []
    print(f"Run folders: {folder}\nMean reward over each 5 steps, and the share of tokens that were clipped:")
    save_tiny_model(folder / "model", "qwen3", tie_word_embeddings=False)
    rows = [{"prompt": kind * 6, "answer": characters} for kind, characters in KINDS.items()] * 2 * STEPS
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name in names:
        steps = curve(folder, name)
        rewards = [fmean(row["reward/avg_raw_reward"] for row in steps[at : at + 5]) for at in range(0, STEPS, 5)]
        clipped = fmean(row["policy/clip_fraction"] for row in steps)
        print(f"| `{name}` | {' '.join(f'{reward:.2f}' for reward in rewards)} | {clipped:.1%} |", flush=True)
        if rewards[-1] - rewards[0] < LEAST_GAIN or (clipped > 0) == (name == "importance_sampling"):
            missed.append(name)
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
