"""The real loop on GPUs that hold the learner or the engines, but not both."""

import asyncio
import random
from dataclasses import replace

import pytest

from skyrl_core.errors import RunError
from skyrl_core.rollout.environment import Failure, Outcome
from skyrl_core.runtime import weight_sync as sync
from skyrl_core.runtime.engine_actor import EngineActor
from skyrl_core.runtime.learner_actor import RankActor
from skyrl_core.training.batch_keeper import BatchKeeper
from tests.support import in_process
from tests.support.clock import skip_idle_time
from tests.support.in_process import Run
from tests.support.questions import CURRENT, Questions

pytestmark = pytest.mark.timeout(120)
NOTHING, WEIGHTS, ALL = 0, 1, 2
SHORT = "trainer.max_steps=4"


def check_room():
    """Notes a fault where one side has everything and the other anything."""
    run = CURRENT.run
    engines = [each.target for name in ("engine-0", "engine-1") for each in run.actors[name] if not each.is_dead]
    held = (run.actors["learner-0"][-1].target.holds, max((engine.holds for engine in engines), default=NOTHING))
    if run.sleeps and sum(held) > ALL:
        run.faults.append(f"out of memory: {held}")


def expect(condition, fault):
    if not condition:
        CURRENT.run.faults.append(fault)


class Engine(in_process.Engine):
    holds = NOTHING
    transport = "ipc"

    async def start(self, gpus):
        self._hold(ALL)
        expect(not CURRENT.run.is_training, "an engine measures the memory during a step")
        await super().start()
        expect(not CURRENT.run.is_training, "a step began while an engine measured the memory")

    async def sleep(self):
        await self.pause()
        await CURRENT.run.reached("sleep", self)
        self.version = None
        self._hold(NOTHING)

    async def wake_weights(self):
        self._hold(WEIGHTS)

    async def resume(self):
        expect(self.holds >= WEIGHTS, "resumed without weights")
        self._hold(ALL)
        await super().resume()

    async def change_transport(self, transport):
        self.transport = transport

    async def load_adapter(self, folder, version):
        expect(self.holds >= WEIGHTS, "an adapter was loaded into a sleeping engine")
        return [["digest"]]

    async def use_adapter(self, folder, version):
        self.version = version
        return [folder]

    def _hold(self, amount):
        self.holds = amount
        check_room()


class Rank(in_process.Rank):
    holds = NOTHING

    def __init__(self, *arguments):
        super().__init__()
        self._rank = arguments[-1]

    async def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / f"rank_{self._rank}.json").write_text("{}")

    async def start(self, *_):
        await self.unpark()

    async def visible_gpu(self):
        return "0"

    async def unpark(self):
        self.holds = ALL
        check_room()

    async def make_room(self, keep_weights):
        if CURRENT.run.sleeps:
            self.holds = min(self.holds, WEIGHTS if keep_weights else NOTHING)

    async def connect(self, engines, transport, abort_signal):
        self._transport = transport
        expect(all(each.target.transport == transport for each in engines if each), "the transports differ")
        return await super().connect(engines, transport, abort_signal)

    async def send_weights(self, version, abort_signal):
        receivers = [engine.target for engine in self._engines]
        expect(min(each.holds for each in [self, *receivers]) >= WEIGHTS, "a side has no weights in a sync")
        CURRENT.run.transports += [self._transport] * (self._rank == 0)
        await super().send_weights(version, abort_signal)

    async def write_adapter(self, folder):
        folder.mkdir(exist_ok=True)
        CURRENT.run.sent = int(folder.name.split("-")[1])
        return ["digest"]

    async def logprobs(self, branches):
        expect(self.holds == ALL, "a parked learner scores")
        gap = await CURRENT.run.reached("logprobs", branches) or 0
        return [logprob + gap for logprob in await super().logprobs(branches)]

    async def train(self, *arguments):
        expect(self.holds == ALL, "a parked learner trains")
        CURRENT.run.is_training = True
        try:
            return await super().train(*arguments)
        finally:
            CURRENT.run.is_training = False


@pytest.fixture
def run(tmp_path, tiny_qwen, monkeypatch):
    monkeypatch.setattr(sync, "_POLL_SEC", 0.01)
    skip_idle_time(monkeypatch)
    run = Run(tmp_path, tiny_qwen, monkeypatch)
    run.backend.stand_ins |= {EngineActor: Engine, RankActor: Rank}
    run.sleeps = True
    run.is_training = False
    run.faults = []
    run.transports = []
    plan_layout = in_process.plan_layout

    def shared_layout(*arguments):
        return replace(plan_layout(*arguments), shares_gpus=True, engines_sleep=run.sleeps, transport="ipc")

    monkeypatch.setattr(in_process, "plan_layout", shared_layout)

    async def run_on_two_gpus(*overrides):
        await run("trainer.placement.policy_num_gpus_per_node=2", *overrides)
        assert run.faults == []

    run.on_two_gpus = run_on_two_gpus
    return run


@pytest.mark.parametrize("lora_rank", [0, 4])
async def test_the_sides_take_turns_through_evaluations_checkpoints_and_exports(run, lora_rank):
    run.hooks["start"] = lambda name: asyncio.sleep(0.2 * name.startswith("eval"))
    options = ["trainer={eval_interval:1,ckpt_interval:1,hf_save_interval:2}"]
    options.append(f"trainer.policy.model.lora.rank={lora_rank}")
    await run.on_two_gpus(*options, SHORT)
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    assert all(row["step"] == row["eval/version_min"] == row["eval/version_max"] for row in run.metrics)
    assert {group["fate"] for group in run.groups if group["reason"] != "run_ended"} == {"trained"}


@pytest.mark.parametrize("sleeps", [True, False])
@pytest.mark.parametrize("seed", range(3))
async def test_engines_that_die_at_any_point_are_replaced_between_the_learners_turns(run, seed, sleeps):
    run.sleeps = sleeps
    generator = random.Random(seed)
    deaths = []

    async def perhaps_kill(_):
        if run.sent and len(deaths) < 3 and generator.random() < 0.3:
            deaths.append(run.actors[f"engine-{generator.randrange(2)}"][-1])
            deaths[-1].kill()
        await asyncio.sleep(0.1)

    run.hooks |= dict.fromkeys(("train", "send", "sleep", "load"), perhaps_kill)
    await run.on_two_gpus("trainer={max_steps:8,epochs:2,max_restarts:6}")
    assert run.metrics[-1]["step"] == 8
    assert run.metrics[-1]["healing/engines_replaced"] > 0


async def test_waiting_for_a_step_does_not_count_against_a_replacements_deadline(run):
    async def slow_step(_):
        if not run.trained:
            run.actors["engine-0"][0].kill()
            await asyncio.sleep(8)

    run.hooks["train"] = slow_step
    await run.on_two_gpus(SHORT, "trainer.timeouts.startup_sec=5")
    assert len(run.actors["engine-0"]) == 2


async def test_a_stop_while_a_step_waits_for_a_new_engine_leaves_the_learner_on_the_host(run, monkeypatch):
    async def lose_an_engine(keeper, plan):
        if run.trained:
            run.hooks["load"] = stop_the_job
            run.actors["engine-0"][0].kill()
            await is_loading.wait()

    async def stop_the_job(_):
        is_loading.set()
        await asyncio.sleep(0.5)
        job.cancel()
        await asyncio.Event().wait()

    is_loading = asyncio.Event()
    monkeypatch.setattr(BatchKeeper, "before_step", lose_an_engine)
    job = asyncio.create_task(run.on_two_gpus(SHORT, "trainer.ckpt_interval=9"))
    with pytest.raises(asyncio.CancelledError):
        await job
    assert run.faults == []
    assert len(run.metrics) == 1
    assert (run.path / "checkpoints/global_step_1/state.json").exists()


@pytest.mark.parametrize(("sleeps", "treatment"), [(True, "mask"), (False, "passthrough")])
async def test_a_timeout_is_masked_if_the_episode_waited_for_sleeping_engines(run, monkeypatch, sleeps, treatment):
    async def play_until_the_first_step(self, task, name, api_base):
        seen_tasks.setdefault(task.id)
        outcome = await play(self, task, name, api_base)
        if list(seen_tasks).index(task.id) != 2:
            return outcome
        while not run.trained:
            await asyncio.sleep(0.5)
            await play(self, task, name, api_base)
        return Outcome(0, Failure(("AgentTimeoutError",), "", time_limit_sec=20))

    seen_tasks = {}
    play = Questions.run
    monkeypatch.setattr(Questions, "run", play_until_the_first_step)
    run.sleeps = sleeps
    run.hooks["train"] = lambda _: asyncio.sleep(5)
    await run.on_two_gpus("trainer={max_steps:3,epochs:1}")
    (slow,) = (group for group in run.groups if group["task"] == list(seen_tasks)[2])
    assert set(slow["treatments"]) == {treatment}


async def test_a_logprob_gap_after_ipc_gives_way_to_gloo_which_a_new_engine_gets_too(run, caplog):
    async def gap(_):
        return run.transports[-1] == "ipc"

    async def kill_an_engine(_):
        run.actors["engine-1"][0].kill()

    run.hooks |= {"logprobs": gap, "train": kill_an_engine}
    await run.on_two_gpus(SHORT)
    assert run.transports[0] == "ipc" and set(run.transports[1:]) == {"gloo"}
    assert run.actors["engine-1"][1].target.transport == "gloo"
    assert "weights will go over gloo" in caplog.text


async def test_a_gap_that_only_long_positions_have_stops_the_run(run):
    async def gap(branches):
        return len(branches[0][0].context_ids) > 500

    run.hooks["logprobs"] = gap
    with pytest.raises(RunError, match="their logprobs after 1008 tokens differ by 1 on average"):
        await run.on_two_gpus("generator.engine_init_kwargs.max_model_len=2048")
