"""The job that `scale` measures: the real driver, workers and gateways, with a scripted engine and no learner."""

import asyncio
import json
import os
import random
from pathlib import Path

from entrypoints._command import as_program
from entrypoints.main import main
from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.runtime import fleet
from skyrl_core.runtime.engine_actor import EngineActor
from skyrl_core.runtime.learner_actor import RankActor, StartReport
from skyrl_core.training import rollout_source
from skyrl_core.trajectory import Reply, Task
from tests.support.stand_ins import VersionsOnly, use_stand_ins


class Sleeper:
    """Two turns through litellm, with a sleep between them. One episode in ten then overflows."""

    def __init__(self, config, run_dir):
        import litellm

        self._litellm = litellm

    @staticmethod
    def load_tasks(config, split):
        return [Task(str(number), "") for number in range(20_000 * (split == "train"))]

    async def run(self, task, name, api_base):
        rng, messages = random.Random(name), []
        for words in [200, 200, *[40_000] * (rng.random() < 0.1)]:
            messages.append({"role": "user", "content": " word" * words})
            try:
                answer = await self._litellm.acompletion(
                    "hosted_vllm/policy", messages, api_base=api_base, timeout=3600
                )
            except self._litellm.ContextWindowExceededError:
                return Outcome(None, Failure(("ContextLengthExceededError",), "", out_of_budget=True))
            messages.append({"role": "assistant", "content": answer.choices[0].message.content})
            await asyncio.sleep(rng.uniform(0, 4))
        return Outcome(rng.random())


class ScriptedEngine:
    """Answers nothing until `size` requests are in flight at once, which a hidden cap would prevent."""

    def __init__(self, process, script):
        self._script, self._report = script, process.log_file.with_name("in_flight.json")
        self._version = self._now = self._peak = self._longest = 0
        self._full = asyncio.Event()

    async def generate(self, prompt_ids, sampling, max_tokens, seed):
        self._now += 1
        self._peak, self._longest = max(self._peak, self._now), max(self._longest, len(prompt_ids))
        if self._now >= self._script["size"]:
            self._full.set()
        wait = random.uniform(0.5 * self._full.is_set(), 1.5) * self._script["latency"]
        await self._full.wait()
        await asyncio.sleep(wait)
        self._now -= 1
        ids = self._script["reply"]
        return Reply(ids, [-1.0] * len(ids), [self._version] * len(ids), None, "stop"), self._now

    async def finish_update(self, version):
        self._version = version

    async def ping(self):
        partial = self._report.with_suffix(".partial")
        partial.write_text(json.dumps({"now": self._now, "peak": self._peak, "longest": self._longest}))
        partial.replace(self._report)

    statistics = start = close = ping


class IdleRank:
    def __init__(self, *_):
        pass

    def open_rendezvous(self, *_):
        return "", 0

    def start(self, *_):
        return StartReport(fast_paths="", notices=[])

    def train(self, *_):
        return {"policy/updated": 1, "policy/entropy": 1.0, "policy/grad_norm": 1.0, "policy/trained_tokens": 1}

    ping = export = open_rendezvous


if __name__ == "__main__":
    script = json.loads(Path(os.environ["SCRIPT"]).read_text())
    use_stand_ins({EngineActor: ScriptedEngine, RankActor: IdleRank})
    rollout_source.weight_sync = VersionsOnly
    fleet.engine_settings = lambda *_: script
    as_program(main)
