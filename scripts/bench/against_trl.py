"""Times steps on the quickstart's tasks here and in TRL's GRPOTrainer, with the same model, dtype, batch and sampling.

usage: .venv/bin/python -m scripts.bench.against_trl
TRL's rewards come from the same Harbor trials in the same sandbox. Start-up counts for neither. Both make every
update in full, but at a learning rate that changes nothing, or whichever learnt short replies first would gain by it.
"""

import asyncio
import multiprocessing
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from skyrl_core.config.load import load_config
from skyrl_core.process import stop_phoning_home
from tests.support.jobs import read_lines

STEPS = 10
PROMPTS = 4
MIN_RATIO = 3.3
OUR_RUNS = {
    "ours": [],
    "ours at staleness 0": ["trainer.fully_async.max_staleness_steps=0"],
    "ours without skipping": ["trainer.skip_zero_advantages=false"],
}


class Result(NamedTuple):
    step_sec: float
    reward: float
    reply_tokens: float


def overrides(folder):
    return [
        f"experiments_dir={folder}",
        f"trainer={{seed:1,max_steps:{STEPS},train_batch_size:{PROMPTS}}}",
        "trainer={eval_interval:0,eval_before_train:false,ckpt_interval:0}",
        "trainer.policy.optimizer_config.lr=1e-12",
        "generator.sampling_params={max_generate_length:28,temperature:0.7,top_p:0.95,top_k:20}",
    ]


def ours(folder, name):
    run_name = name.replace(" ", "-")
    options = [f"trainer.run_name={run_name}", *OUR_RUNS[name]]
    command = [sys.executable, "-m", "entrypoints.main", *overrides(folder), *options]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    rows = read_lines(folder / run_name / "metrics.jsonl")
    keys = ("timing/step", "reward/avg_raw_reward", "lengths/trained_mean")
    # A step during which no group has finished reports no lengths.
    return Result(*(fmean(row[key] for row in rows if key in row) for key in keys))


async def verified(environment, tasks, replies):
    """Each trial's agent is answered with the reply that TRL has sampled."""
    from aiohttp import web

    async def answer(request):
        message = {"role": "assistant", "content": replies[int(request.match_info["index"])]}
        return web.json_response({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    app = web.Application()
    app.router.add_post("/{index}/chat/completions", answer)
    await (server := web.AppRunner(app)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{server.addresses[0][1]}"
    trials = [environment.run(task, uuid.uuid4().hex, f"{url}/{index}") for index, task in enumerate(tasks)]
    rewards = [outcome.reward for outcome in await asyncio.gather(*trials)]
    await server.cleanup()
    return rewards


def trl(folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from environments.terminal_bench.environment import TerminalBench
    from skyrl_core.scheduling.ledger import Ledger

    config = load_config(overrides(folder))
    tasks, sampling = TerminalBench.load_tasks(config, "train"), config.generator.sampling_params
    limits = {"max_steps": STEPS, "max_staleness": STEPS, "max_running": len(tasks)}
    ledger = Ledger(tasks=len(tasks), epochs=1, batch_size=PROMPTS, seed=config.trainer.seed, **limits)
    tasks = [tasks[ticket.task] for ticket in iter(ledger.admit, None)]
    environment = TerminalBench(config, folder / "trl")
    loop = asyncio.new_event_loop()
    means = []
    lengths = []

    def reward(completions, completion_ids, number, **_):
        lengths.extend(map(len, completion_ids))
        replies = [completion[0]["content"] for completion in completions]
        rewards = loop.run_until_complete(verified(environment, [tasks[index] for index in number], replies))
        means.append(fmean(rewards))
        return rewards

    arguments = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        max_steps=STEPS,
        shuffle_dataset=False,
        per_device_train_batch_size=PROMPTS * config.generator.n_samples_per_prompt,
        num_generations=config.generator.n_samples_per_prompt,
        max_completion_length=sampling.max_generate_length,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        learning_rate=config.trainer.policy.optimizer_config.lr,
        lr_scheduler_type="constant",
        beta=0,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_dict({"prompt": TerminalBench.first_prompts(config, tasks), "number": range(len(tasks))})
    trainer = GRPOTrainer(config.trainer.policy.model.path, reward, arguments, rows)
    began = time.monotonic()
    trainer.train()
    return Result((time.monotonic() - began) / STEPS, fmean(means), fmean(lengths))


if __name__ == "__main__":
    stop_phoning_home()
    with tempfile.TemporaryDirectory() as scratch:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results = {"TRL": pool.apply(trl, (Path(scratch),))}
        results |= {name: ours(Path(scratch), name) for name in OUR_RUNS}
    ratios = {name: results["TRL"].step_sec / result.step_sec for name, result in results.items()}
    for name, result in results.items():
        work = f"reward {result.reward:.2f}, {result.reply_tokens:.1f} tokens a reply"
        print(f"{name}: {result.step_sec:.1f} s a step, {ratios[name]:.2f}x; {work}")
    sys.exit(0 if ratios["ours"] >= MIN_RATIO else 1)
