"""The real entry point, with measurements around each sync and a copy of each trained group.

usage: python -m tests.e2e.observed_job OUTPUT_FILE OVERRIDE...
"""

import asyncio
import pickle
import sys
from pathlib import Path

import psutil

from entrypoints.main import main
from skyrl_core.errors import RunError
from skyrl_core.runtime.weight_sync import WeightSync
from skyrl_core.storage.spool import read_group
from skyrl_core.training.rollouts import Rollouts
from skyrl_core.trajectory import Sampling, Turn

SAMPLING = Sampling(temperature=0.7, top_p=0.95, top_k=20)
# Several cache blocks long and the same each time, so that a cache which outlived its weights would show.
PROMPTS = [[(start + 7 * i) % 250 for i in range(100)] for start in (0, 1)]
LONG_REPLY = 1500
seen = {"syncs": [], "groups": []}


async def refusal(check):
    try:
        await check
    except RunError as error:
        return str(error)


async def replies_of_all(engines, prompt, tokens):
    answers = await asyncio.gather(*(engine.generate(prompt, SAMPLING, tokens, 0, True) for engine in engines))
    return [reply for reply, _ in answers]


def observe():
    real_sync, real_next_batch = WeightSync.sync, Rollouts.next_batch

    async def sync(self, version):
        fleet, facts = self._fleet, {"version": version}
        if not version:
            family = psutil.Process().children(recursive=True)
            seen["processes"] = [(each.name(), each.cmdline(), each.parent().cmdline()) for each in family]
        if version:  # the learner has stepped and the engines have not heard: what skipping the sync would leave
            facts["gaps_before"] = await self.logprob_gaps(PROMPTS, SAMPLING)
            facts["probe_before"] = await refusal(self.probe(PROMPTS, SAMPLING, "float32"))
            facts["tensors_before"] = await refusal(self.check_tensors(version))
        if version == 2:
            spanning = asyncio.create_task(replies_of_all(fleet.engines.ready, PROMPTS[0], LONG_REPLY))
            # Engines serve in order, so once a later, short request has ended, the long one has begun.
            await asyncio.sleep(0.05)
            await replies_of_all(fleet.engines.ready, PROMPTS[1], 4)
        await real_sync(self, version)
        facts["gaps_after"] = await self.logprob_gaps(PROMPTS, SAMPLING)
        if version == 2:
            replies = await spanning
            scores = [await fleet.learner.logprobs([[Turn(PROMPTS[0], reply)]]) for reply in replies]
            seen["spanning"] = list(zip(replies, scores, strict=True))
        seen["last_probe"], _ = await fleet.engines.ready[0].generate(PROMPTS[1], SAMPLING, 8, 0, True)
        seen["syncs"].append(facts)

    async def next_batch(self):
        # Lets the workers run as far ahead as they may, so that stale data is certain.
        while self.ledger.running or not (self.ledger.buffered or self.ledger.exhausted):
            await asyncio.sleep(0.05)
        batch = await real_next_batch(self)
        seen["groups"].append([read_group(Path(group.path)) for group in batch.groups] if batch else [])
        return batch

    WeightSync.sync, Rollouts.next_batch = sync, next_batch


if __name__ == "__main__":
    observe()
    status = main(sys.argv[2:])
    Path(sys.argv[1]).write_bytes(pickle.dumps(seen))
    sys.exit(status)
