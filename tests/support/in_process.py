"""The real loop, fleet, workers and gateways on one event loop, with actors that a test can kill or freeze."""

import asyncio
import random
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

from skyrl_core.errors import first_cause
from skyrl_core.jobs import shell
from skyrl_core.jobs.restarts import RestartingLoop
from skyrl_core.jobs.run import TrainingInputs, load_inputs, new_loop
from skyrl_core.models.source import find_model
from skyrl_core.models.teachers import with_teachers
from skyrl_core.placement.layout import Node, plan_layout
from skyrl_core.publishing.publisher import Publisher
from skyrl_core.runtime import pool
from skyrl_core.runtime.backend import ActorDiedError, ActorRaisedError
from skyrl_core.runtime.engine_actor import EngineActor
from skyrl_core.runtime.learner_actor import RankActor
from skyrl_core.runtime.reward_actor import RewardModelActor
from skyrl_core.storage.run_folder import RunFolder
from skyrl_core.tracking.progress import Progress
from skyrl_core.training.context import RunContext
from skyrl_core.training.resume import ResumePoint
from skyrl_core.trajectory import Reply, Task
from tests.support.configs import quick_config
from tests.support.jobs import read_lines
from tests.support.questions import CURRENT, Questions


class ThisProcess:
    """The `ActorProcess` of an actor that shares the test's process."""

    log_file = None

    def address(self):
        return "127.0.0.1"

    def node_id(self):
        return "here"


class Handle:
    """The `ActorHandle` of an object on this event loop. While it is `frozen`, no call is answered."""

    def __init__(self, target):
        self.target = target
        self.native = self
        self.frozen = False
        self._death = asyncio.Event()
        self._calls = set()

    @property
    def is_dead(self):
        return self._death.is_set()

    def kill(self):
        self._death.set()

    def send(self, method, arguments, keywords):
        if not self.is_dead:
            self._begin(method, arguments, keywords)

    async def call(self, method, arguments, keywords, *, abortable=False):
        if not self.is_dead:
            work = self._begin(method, arguments, keywords)
            death = asyncio.create_task(self._death.wait())
            try:
                await asyncio.wait([work, death], return_when=asyncio.FIRST_COMPLETED)
                if work.done() and not work.cancelled() and not death.done():
                    if error := work.exception():
                        raise ActorRaisedError(error)
                    return work.result()
            finally:
                if death.done() or abortable:  # as in Ray, any other call goes on when its caller stops waiting
                    work.cancel()
                death.cancel()
        raise ActorDiedError("The test has killed it")

    def _begin(self, method, arguments, keywords):
        async def answer():
            result = None if self.frozen else await getattr(self.target, method)(*arguments, **keywords)
            return await asyncio.Event().wait() if self.frozen else result

        work = asyncio.create_task(answer())
        self._calls.add(work)
        work.add_done_callback(self._calls.discard)
        return work


class InProcessBackend:
    """An `ActorBackend` of one node. It builds `stand_ins[kind]` in place of an actor that has one."""

    logs = None

    def __init__(self, stand_ins, cpus=2):
        self.stand_ins = stand_ins
        self.cpus = cpus
        self.actors = defaultdict(list)
        """The handles that each name has had, the oldest first."""

    def nodes(self, shared_paths):
        return [Node(self.cpus, 0, 2**36)]

    async def reserve(self, gpus, packing):
        return [object() for _ in gpus]

    def release(self):
        pass

    def spawn(self, options, kind, *arguments, **keywords):
        handle = Handle(self.stand_ins.get(kind, kind)(ThisProcess(), *arguments, **keywords))
        self.actors[options.log_file.stem].append(handle)
        return handle


class Engine:
    """Fails a request that it would have to answer without whole, current weights."""

    def __init__(self, *_):
        self.version, self.served, self._running = None, 0, asyncio.Event()

    async def generate(self, prompt_ids, sampling, max_tokens, seed, ignore_stop=False):
        await CURRENT.run.reached("generate", self)
        await self._running.wait()
        assert self.version == CURRENT.run.sent
        self.served += 1
        ids = random.Random(seed).choices(range(64, 90), k=4)
        return Reply(ids, [-1.0] * 4, [self.version] * 4, None, "length"), 0

    async def pause(self):
        self._running.clear()

    async def resume(self):
        self._running.set()

    async def tensor_layout(self, sent):
        return [{"weight": {"is_ordered": True}}]

    async def digests(self, placements):
        return [[self.version]]

    async def statistics(self):
        return {}

    async def ping(self):
        return 0

    async def start(self):
        await CURRENT.run.reached("load", self)

    close = leave_update = ping


class Rank:
    def __init__(self, *_):
        self._busy = asyncio.Lock()

    async def open_rendezvous(self):
        return "", 0

    async def ping(self, *_):
        async with self._busy:
            pass

    start = export = check_export = load = ping

    async def begin_export(self, folder, reports):
        for report in reports:
            report.touch()

    async def connect(self, engines, transport, abort_signal):
        self._engines = [engine for engine in engines if engine]
        CURRENT.run.groups_built += 1
        return [{"name": "weight"}]

    async def send_weights(self, version, abort_signal):
        """As with NCCL, a member that is gone blocks it until the abort signal comes."""
        async with self._busy:
            CURRENT.run.sent = version
            for engine in self._engines:
                engine.target.version = None
            await CURRENT.run.reached("send", version)
            while any(engine.frozen or engine.is_dead for engine in self._engines):
                abort_signal.check()
                await asyncio.sleep(0.01)
            for engine in self._engines:
                engine.target.version = version

    async def digests(self, placements):
        return [[CURRENT.run.sent]]

    async def logprobs(self, branches):
        return [-1.0 for branch in branches for _ in branch[0].reply.token_ids]

    async def train(self, plans, rates, stop_file):
        lengths = [episode.length for plan in plans for batch in plan for episode in batch]
        await CURRENT.run.reached("train", stop_file)
        if stop_file.exists():
            return None
        CURRENT.run.trained.append(lengths)
        metrics = {"policy/lr": rates.policy, "policy/entropy": 0.1, "policy/loss": 1.0, "policy/grad_norm": 1.0}
        return metrics | {"policy/updated": float(bool(lengths)), "policy/trained_tokens": sum(lengths)}

    async def save(self, folder):
        await CURRENT.run.reached("save", folder)
        folder.mkdir()
        (folder / "rank_0.json").write_text("{}")


class Scorer:
    def __init__(self, *_):
        pass

    async def score(self, messages):
        await CURRENT.run.reached("score", messages)
        return 0.0

    async def ping(self, *_):
        pass

    start = ping


class Run:
    """`hooks[point]` is awaited when an actor reaches that point."""

    def __init__(self, folder, model, monkeypatch):
        self.path, self._model, CURRENT.run = folder / "run", model, self
        self.backend = InProcessBackend({EngineActor: Engine, RankActor: Rank, RewardModelActor: Scorer})
        self.actors = self.backend.actors
        self.hooks, self.discarded = {}, []
        self.sent = self.groups_built = 0
        self.trained = []  # the lengths of each update's episodes
        monkeypatch.setattr(shell, "ray_cluster", lambda **options: nullcontext(self.backend))
        monkeypatch.setattr(pool, "_PING_INTERVAL_SEC", 0.02)

    async def reached(self, point, subject):
        return await self.hooks[point](subject) if point in self.hooks else None

    async def __call__(self, *overrides, tasks=8, val_tasks=1):
        config = quick_config(
            [
                f"experiments_dir={self.path.parent}",
                f"environment_class={Questions.__module__}:Questions",
                f"trainer.policy.model.path={self._model}",
                "trainer={run_name:run,train_batch_size:2,ckpt_interval:0,eval_interval:0,eval_before_train:false}",
                "generator={n_samples_per_prompt:6,num_inference_engines:2,model_dtype:float32}",
                "generator={eval_n_samples_per_prompt:2,num_rollout_workers:2}",
                "trainer.max_steps=16",
                *overrides,
            ]
        )
        if config.sft.enabled:
            inputs = load_inputs(config)
        else:
            train, val = ([Task(f"t{number}", "") for number in range(count)] for count in (tasks, val_tasks))
            inputs = TrainingInputs(with_teachers(config, find_model(config)), train, val)
        folder = RunFolder(config)
        folder.create()
        layout = plan_layout(config, self.backend.nodes([]), inputs.model)
        context = RunContext(config, inputs.model, layout, self.backend, folder, Progress("INFO"))
        make_loop = partial(new_loop, context, inputs, Publisher(config, folder.path))
        try:
            self.loop = RestartingLoop(config, make_loop, folder, ResumePoint("", ""))
            await self.loop.run()
        except Exception as error:
            raise first_cause(error) from None
        finally:
            self.metrics, self.groups = (read_lines(self.path / f"{name}.jsonl") for name in ("metrics", "groups"))
