"""Kills or freezes engines, their models' processes, workers, ranks and the driver of a real job, at random.

The 30 faults of a round are every victim, killed and frozen, at any time, in mid-sync and in mid-save.
"""

import argparse
import random
import tempfile
import time
from itertools import product
from pathlib import Path

from tests.support.chaos import MOMENTS, VICTIMS, Chaos
from tests.support.models import save_tiny_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--patience", type=int, default=30, help="seconds until a process counts as hung")
options = parser.parse_args()

rng, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="chaos-"))
faults = list(product([*VICTIMS, "driver"], [False, True], MOMENTS)) * options.rounds
rng.shuffle(faults)
chaos = Chaos(folder, save_tiny_model(folder / "model", "qwen3"), rng, options.patience)
print(f"Run folder: {chaos.path}", flush=True)
try:
    chaos.start()
    chaos.wait_until_well()
    for number, (victim, freezes, moment) in enumerate(faults, 1):
        began = time.monotonic()
        chaos.strike(victim, freezes, moment)
        chaos.wait_until_well()
        what = f"{victim} {'frozen' if freezes else 'killed'}, {moment}"
        print(f"{number:3} {what:30} well after {time.monotonic() - began:.0f} s", flush=True)
    steps = chaos.finish()
finally:
    chaos.close()
print(f"{len(faults)} faults, {len(steps)} steps: no group lost, masked or trained twice, and no process left")
