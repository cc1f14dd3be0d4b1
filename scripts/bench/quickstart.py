"""Runs the quickstart for each seed, prints its curve, and fails if a run misses the bar.

usage: python3 scripts/bench/quickstart.py [SEED ...]
"""

import json
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SEEDS = (1, 2, 3, 4, 5, 6, 7, 917)
MAX_BEFORE = 0.35
MIN_AFTER = 0.75
MAX_MINUTES = 5


def meets_the_bar(seed: int) -> bool:
    name = f"quickstart-seed{seed}-{time.strftime('%Y%m%d-%H%M%S')}"
    began = time.monotonic()
    subprocess.run([ROOT / "scripts/run", f"trainer.seed={seed}", f"trainer.run_name={name}"], cwd=ROOT, check=True)
    minutes = (time.monotonic() - began) / 60
    first, *steps = map(json.loads, (ROOT / "experiments" / name / "metrics.jsonl").read_text().splitlines())
    before, after = first["eval/avg_reward"], steps[-1]["eval/avg_reward"]
    overlapping = sum(step["async/groups_finished_while_training"] > 0 for step in steps)
    print(f"seed {seed}: held-out {before:.2f} -> {after:.2f} in {minutes:.1f} min")
    print(f"seed {seed}: groups finished during {overlapping} of {len(steps)} updates")
    print(f"seed {seed}: training reward", *(f"{step['reward/avg_raw_reward']:.2f}" for step in steps), flush=True)
    return before <= MAX_BEFORE and after >= MIN_AFTER and minutes <= MAX_MINUTES and overlapping > 0


if __name__ == "__main__":
    subprocess.run([ROOT / "scripts/setup"], check=True)  # not timed
    results = [meets_the_bar(int(seed)) for seed in sys.argv[1:] or SEEDS]
    sys.exit(0 if all(results) else 1)
