"""The whole round on a CPU: demonstrations, a warm start, RL with terminus-2, evaluation and traces.

usage: .venv/bin/python -m scripts.bench.warm_start FOLDER
Run it again with the same folder to go on where it stopped.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from skyrl_core.process import stop_phoning_home
from skyrl_core.transcripts import Transcripts
from tests.support.jobs import read_lines

DEMONSTRATIONS, SFT_STEPS, PARSE_TASKS = 64, range(12, 49, 4), 24
LEAST_PARSED, LEAST_GAIN = 0.95, 0.15
RECIPE = "+recipe=terminus_cpu"


def run(program, *arguments):
    command = [sys.executable, "-m", f"entrypoints.{program}", *arguments, f"experiments_dir={root}"]
    print("$ python", *command[1:], flush=True)
    subprocess.run(command, check=True)


def evaluated(name, model, *overrides):
    if not (root / name / "evaluation.json").exists():
        shutil.rmtree(root / name, ignore_errors=True)  # an evaluation does not resume
        options = [f"trainer.policy.model.path={model}", "terminal_bench_config.trace_upload.enabled=false"]
        run("evaluate", RECIPE, f"trainer.run_name={name}", *options, *overrides)
    return root / name


def parsed_share(folder):
    from environments.terminal_bench.terminus import StrictParser

    turns = [turn for group in Transcripts(folder).read() for episode in group.episodes for turn in episode.turns]
    return fmean(not turn.cut and not StrictParser().parse_response(turn.reply).error for turn in turns)


def warm_start(data):
    for steps in SFT_STEPS:
        if not (model := root / f"sft/exports/global_step_{steps}/policy").exists():
            constant = "trainer.policy.optimizer_config.scheduler=constant"
            size = f"trainer={{run_name:sft,max_steps:{steps},epochs:9,train_batch_size:4,max_ckpts_to_keep:1}}"
            run("sft", f"data.train_data=[{data}]", size, constant, "trainer.gradient_checkpointing=false")
        share = parsed_share(evaluated(f"parse-{steps}", model, f"data.generated_tasks.val={PARSE_TASKS}"))
        print(f"After {steps} steps of fine-tuning, {share:.0%} of the replies parse", flush=True)
        if share >= LEAST_PARSED:
            return model
    sys.exit("Missed: the warm start never taught the format")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    stop_phoning_home()
    (root := Path(sys.argv[1]).resolve()).mkdir(parents=True, exist_ok=True)
    if not (demonstrations := root / "demonstrations.jsonl").exists():
        run("demonstrate", str(demonstrations), RECIPE, f"data.generated_tasks.train={DEMONSTRATIONS}")
    start = warm_start(demonstrations)
    folders = [evaluated("before", start)]
    run("main", RECIPE, f"trainer.policy.model.path={start}", "trainer.run_name=rl")
    steps = read_lines(root / "rl/metrics.jsonl")
    folders.append(evaluated("after", root / f"rl/exports/global_step_{steps[-1]['step']}/policy"))
    before, after = (json.loads((f / "evaluation.json").read_text())["scores"]["mean_reward"] for f in folders)
    print("Training reward:", *(f"{row['reward/avg_raw_reward']:.2f}" for row in steps))
    for name, score in (("before", before), ("after", after)):
        print(
            f"Held-out {name}: {score['value']:.2f} ({score['low']:.2f} to {score['high']:.2f}), {score['tasks']} tasks"
        )
    print(f"Traces: {root / 'rl/traces'}")
    sys.exit(0 if after["value"] - before["value"] >= LEAST_GAIN and after["low"] > before["high"] else 1)
