"""Memory, descriptors and CPU time with thousands of episodes in flight. It downloads SmolLM2's tokeniser."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil
from transformers import AutoTokenizer

from skyrl_core.process import stop_phoning_home
from tests.support.jobs import Family, read_lines, wait_until
from tests.support.models import save_tiny_model
from tests.support.tasks import KEEP_UNSOUND, write_task

HARBOR = "terminal_bench_config.harbor"
REQUESTS_PER_SEC = 45
TURNS = 30


@contextmanager
def scripted_job(folder, model, script, *overrides):
    (folder / "script.json").write_text(json.dumps(script))
    options = [
        "+recipe=terminal_bench_56gpu",
        f"experiments_dir={folder}",
        f"trainer.policy.model.path={model}",
        "trainer={run_name:run,ckpt_interval:0,eval_interval:0,eval_before_train:false,hf_save_interval:0}",
        "trainer={logger:console,hf_hub_repo_id:null,enable_db_registration:false}",
        "trainer.placement={policy_num_nodes:1,policy_num_gpus_per_node:1}",
        "generator={num_inference_engines:1,enable_http_endpoint:false}",
        "terminal_bench_config.trace_upload.enabled=false",
        f"{HARBOR}={{environment_type:bubblewrap,n_concurrent_trials:{script['size']}}}",
    ]
    command = [sys.executable, "-m", "scripts.bench.scale_job", *options, *overrides]
    job = subprocess.Popen(command, env=os.environ | {"SCRIPT": str(folder / "script.json")}, stdout=subprocess.DEVNULL)
    family = Family(job.pid)

    def engine():
        assert job.poll() in (None, 0), f"see {folder}/run/logs"
        with suppress(FileNotFoundError):
            return json.loads((folder / "run/logs/in_flight.json").read_text())
        return {"peak": 0}

    try:
        yield job, lambda: [p for p, name in family.look().items() if name.startswith("ray::WorkerActo")], engine
    finally:
        family.kill()


def usage(processes):
    return sum(p.memory_info().rss for p in processes) / 1e6, sum(p.num_fds() for p in processes)


def hold(folder, model, tokenizer, size, minutes):
    """Returns the bars that it missed."""
    reply = [*tokenizer.encode(" reply" * 100), tokenizer.eos_token_id]
    script = {"size": size, "latency": size / REQUESTS_PER_SEC, "reply": reply}
    options = [
        "environment_class=scripts.bench.scale_job:Sleeper",
        f"trainer.fully_async={{num_parallel_generation_workers:{size // 4},max_staleness_steps:{size // 32}}}",
        "trainer.max_steps=null",
        f"generator.num_rollout_workers={1 if size < 1000 else 4}",
    ]
    with scripted_job(folder, model, script, *options) as (job, workers, engine):
        wait_until(lambda: engine()["peak"] >= size, 1200)
        # The first episodes all begin together, and grow together until they end.
        wait_until(lambda: (time.sleep(1), len(read_lines(folder / "run/metrics.jsonl")))[1] >= 3, 1200)
        samples, end = [], time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            samples.append((*usage([psutil.Process(job.pid)]), *usage(workers()), engine()["now"]))
            time.sleep(2)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(300) == 130
    metrics = read_lines(folder / "run/metrics.jsonl")
    errors = [error for group in read_lines(folder / "run/groups.jsonl") for error in group["errors"]]
    overflows = errors.count("ContextLengthExceededError")
    print(f"{size} episodes, {minutes:g} min: {len(metrics)} steps, {len(errors)} episodes, {overflows} overflowed")
    missed = [] if overflows + errors.count(None) == len(errors) else ["errors"]
    missed += ["replaced workers"] * bool(metrics[-1]["healing/workers_replaced"])
    names = ["driver MB", "driver descriptors", "workers' MB", "workers' descriptors", "requests in the engine"]
    for name, values, limit in zip(names, zip(*samples, strict=True), [1000, 300, None, None, None], strict=True):
        count = len(values) // 5
        fifths = [median(values[index * count : (index + 1) * count]) for index in range(5)]
        print(f"  {name:23} peak {max(values):6.0f}, by fifth of the time: {', '.join(f'{v:.0f}' for v in fifths)}")
        if (limit and max(values) >= limit) or fifths[-1] > 1.1 * fifths[2]:
            missed.append(f"{name} at {size}")
    return missed


def terminus(folder, model, tokenizer, size):
    """Each turn adds about 1,000 tokens, half of them sampled."""
    action = {"analysis": "a", "plan": "p", "commands": [{"keystrokes": "seq -s ' ' 100 205\n", "duration": 0.3}]}
    text = f"<think>\n{' thought' * 450}\n</think>\n\n{json.dumps(action)}"
    script = {"size": size, "latency": 2, "reply": [*tokenizer.encode(text), tokenizer.eos_token_id]}
    for number in range(size // 8):
        write_task(folder / f"tasks/{number}", "echo 1 > /logs/verifier/reward.txt")
    options = [
        f"data.train_data=[{folder / 'tasks'}]",
        KEEP_UNSOUND,
        f"trainer={{epochs:1,train_batch_size:{size // 8},policy_mini_batch_size:null}}",
        "trainer.watchdog.max_steps_without_signal=null",  # every trial gets the same reward
        "generator.num_rollout_workers=2",
        f"{HARBOR}={{max_episodes:{TURNS},override_timeout_sec:3600}}",
    ]
    with scripted_job(folder, model, script, *options) as (job, workers, engine):
        log = folder / "run/logs/train.log"
        wait_until(lambda: engine() and log.exists() and "agree" in log.read_text(), 600)
        processes, peak = workers(), (0, 0)
        before = after = sum(sum(process.cpu_times()[:2]) for process in processes)
        while job.poll() is None:
            with suppress(psutil.Error):
                after = sum(sum(process.cpu_times()[:2]) for process in processes)
                peak = max(peak, usage([psutil.Process(job.pid)]))
            time.sleep(0.2)
        found = engine()
    rewards = [reward for group in read_lines(folder / "run/groups.jsonl") for reward in group["rewards"]]
    cost = (after - before) / size
    print(f"terminus-2: {found['peak']} trials at once, {rewards.count(1)} verified, {found['longest']} tokens long")
    print(f"  {cost:.2f} CPU s of harness and gateway a trial; driver {peak[0]:.0f} MB and {peak[1]} descriptors")
    return ["a trial's CPU time"] * (cost > 1) + ["sandboxed trials"] * (rewards.count(1) != size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="*", default=[675, 6750])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--trials", type=int, default=128)
    arguments = parser.parse_args()
    stop_phoning_home()
    root = Path(tempfile.mkdtemp(prefix="scale-"))
    print(f"Run folders: {root}")
    words = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"vocab_size": len(words), "max_position_embeddings": 32768, "eos_token_id": words.eos_token_id}
    words.save_pretrained(tiny := save_tiny_model(root / "model", "qwen3", **shape))
    misses = []
    for episodes in arguments.sizes:
        (root / str(episodes)).mkdir()
        misses += hold(root / str(episodes), tiny, words, episodes, arguments.minutes)
    if arguments.trials:
        (root / "terminus").mkdir()
        misses += terminus(root / "terminus", tiny, words, arguments.trials)
    sys.exit(f"Missed: {', '.join(misses)}" if misses else 0)
