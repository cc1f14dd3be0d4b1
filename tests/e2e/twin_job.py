"""A job whose engine sleeps and takes weights by IPC, over twins. At its end, it tries faults and NCCL on its actors.

usage: TWINS_FOLDER=FOLDER python -m tests.e2e.twin_job OVERRIDE...
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from entrypoints.main import main
from skyrl_core.jobs import shell
from skyrl_core.runtime.engine_actor import EngineActor
from skyrl_core.runtime.learner_actor import RankActor
from skyrl_core.runtime.weight_sync import WeightSync
from skyrl_core.training.loop import TrainingLoop
from skyrl_core.trajectory import Sampling
from tests.support.stand_ins import use_stand_ins
from tests.support.twin_actors import TwinEngine, TwinRank

FOLDER = Path(os.environ["TWINS_FOLDER"])
plan_layout = shell.plan_layout
finish = TrainingLoop._finish
seen = {}


def take_events():
    events = (FOLDER / "events").read_text().splitlines()
    (FOLDER / "events").unlink()
    return events


async def measure(name, weights, fault=None):
    """Syncs an engine that has lost all its weights in its sleep."""
    if fault:
        (FOLDER / fault).touch()
    await weights.sync(9)
    if fault:
        (FOLDER / fault).unlink(missing_ok=True)
    (gaps,) = await weights.logprob_gaps([[5, 6, 7]], Sampling(temperature=0.7, top_k=20))
    seen[name] = {"gaps": gaps, "transport": weights._transport, "events": take_events()}


async def finish_and_try_more(loop):
    await finish(loop)
    seen["training"] = {"events": take_events(), "transport": loop._source._weight_sync._transport}
    fleet = loop.policy.fleet
    for fault in ("refuse ipc", "stale ipc"):
        await fleet.engines.ready[0].change_transport("ipc")
        await measure(fault, WeightSync(fleet, FOLDER, max_retries=0), fault)
    weights = WeightSync(fleet, FOLDER, max_retries=1)
    weights._transport = "nccl"
    await measure("nccl", weights)
    await measure("nccl again", weights)
    await measure("nccl aborted", weights, "break nccl")


if __name__ == "__main__":
    sharing = {"shares_gpus": True, "engines_sleep": True, "transport": "ipc"}
    shell.plan_layout = lambda *arguments: replace(plan_layout(*arguments), **sharing)
    TrainingLoop._finish = finish_and_try_more
    use_stand_ins({RankActor: TwinRank, EngineActor: TwinEngine})
    status = main(sys.argv[1:])
    (FOLDER / "seen.json").write_text(json.dumps(seen))
    sys.exit(status)
