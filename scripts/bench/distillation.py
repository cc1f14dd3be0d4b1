"""Distils a quickstart export into the untrained model, with no task reward, and fails if that gains less than the bar.

usage: .venv/bin/python scripts/bench/distillation.py [TEACHER_FOLDER]

Without a folder, it first runs the quickstart to make the teacher. Both runs have one seed, and so the same held-out
tasks, on which neither has trained.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEED = 1
MIN_GAIN = 0.3


def train(role: str, *overrides: str) -> Path:
    name = f"distillation-{role}-{time.strftime('%Y%m%d-%H%M%S')}"
    command = [sys.executable, "-m", "entrypoints.main", f"trainer.seed={SEED}", f"trainer.run_name={name}"]
    subprocess.run([*command, *overrides], cwd=ROOT, check=True)
    return ROOT / "experiments" / name


def main() -> int:
    teacher = Path(sys.argv[1]).resolve() if sys.argv[1:] else next(train("teacher").glob("exports/*/policy"))
    student = train(
        "student",
        f"teacher.model_path={teacher}",
        "trainer.algorithm.distillation.reward_mode=replace",
        "trainer.micro_forward_batch_size_per_gpu=32",
        "trainer.max_steps=10",
        "trainer.ckpt_interval=0",
    )
    first, *steps = map(json.loads, (student / "metrics.jsonl").read_text().splitlines())
    before = first["eval/avg_reward"]
    after = steps[-1]["eval/avg_reward"]
    print(f"Held-out success: {before:.2f} -> {after:.2f}")
    print("teacher/kl:", *(f"{step['teacher/kl']:.2f}" for step in steps))
    print("Training reward, which is not trained on:", *(f"{step['reward/avg_raw_reward']:.2f}" for step in steps))
    return 0 if after - before >= MIN_GAIN else 1


if __name__ == "__main__":
    sys.exit(main())
