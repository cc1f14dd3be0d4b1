"""The fleet as a server uses it: ranks that take one request at a time, and engines that take any number."""

import asyncio
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Concatenate

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from skyrl_core.algorithms.losses import LossSettings
from skyrl_core.config.schema import Config
from skyrl_core.errors import RunError
from skyrl_core.inference.engine import Adapter
from skyrl_core.learner.learner import LearnerSettings
from skyrl_core.learner.lora import LoraSettings
from skyrl_core.learner.optimizers import OptimizerSettings
from skyrl_core.models.source import ModelSource, packs
from skyrl_core.runtime.clients import remote
from skyrl_core.runtime.deadlines import DeadlineError
from skyrl_core.runtime.engine_actor import EngineClient
from skyrl_core.runtime.fleet import Fleet
from skyrl_core.runtime.learner_actor import RankActor, collective
from skyrl_core.scheduling.batch import PlannedEpisode, plan_update
from skyrl_core.tinker.errors import RequestError
from skyrl_core.tinker.learner.losses import Datum, LossChoice
from skyrl_core.tinker.learner.tenants import SharedLearner, UnchangedError
from skyrl_core.trajectory import Reply, Sampling

_ABORT_SEC = 300
_SCORER = "scorer"
"""The learner's tenant that holds a sampler's weights, for prompt logprobs."""


@dataclass(frozen=True)
class _Refusal:
    """A rank's answer to a request that failed and changed nothing."""

    reason: str


class SharedRank(RankActor):
    """A rank whose learner takes turns with the adapters of several clients."""

    def _learner_settings(self) -> LearnerSettings:
        """Leaves out what only a training run uses, so that it cannot change what a client asks for."""
        settings = super()._learner_settings()
        return replace(
            settings,
            head=replace(settings.head, temperature=1.0),
            loss=LossSettings(),
            optimizer=OptimizerSettings(),
            reference=None,
            returns=None,
            critic=None,
            policy_replays=False,
        )

    def _new_learner(self) -> SharedLearner:
        return SharedLearner(self._settings)

    @collective
    def ask(self, method: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Calls a method of `SharedLearner`. What this raises has left the ranks out of step."""
        try:
            return getattr(self._learner, method)(*arguments, **keywords)
        except UnchangedError as error:
            return _Refusal(str(error))


_ask_rank = remote(SharedRank.ask)


class Snapshot:
    """An adapter in a folder of its own. That lasts as long as this object, since an engine may read it again."""

    lora: LoraSettings

    def __init__(self, folder: Path, number: int) -> None:
        folder.mkdir()
        self.folder = folder
        self.number = number
        self.checked_by: set[EngineClient] = set()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)


class Backend:
    """Carries out the requests of the server's clients, on a fleet whose ranks are `SharedRank`s."""

    def __init__(self, config: Config, model: ModelSource, fleet: Fleet, spool: Path) -> None:
        self._trainer = config.trainer
        self._window = model.context_window
        self._padded = not packs(config, model)
        self._fleet = fleet
        self._spool = spool
        self._learner_lock = asyncio.Lock()
        self._snapshot_numbers = count()
        self._load: Counter[EngineClient] = Counter()
        self._scorer_holds: int | None = -1  # a snapshot's number, or None for the base model
        self._aborted: list[Snapshot | None] = []
        self.fault: RunError | None = None
        """Why the learner is lost, which ends the server."""

    def new_snapshot(self) -> Snapshot:
        """Returns an empty folder for an adapter."""
        number = next(self._snapshot_numbers)
        return Snapshot(self._spool / f"adapter-{number}", number)

    async def call_learner[**P, R](
        self, method: Callable[Concatenate[SharedLearner, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        """Calls a method of `SharedLearner` on every rank, when it is this caller's turn. Returns rank 0's answer."""
        async with self._learner_lock:
            return await self._ask_alike(method, *arguments, **keywords)

    async def run(self, key: str, datums: list[Datum], loss: LossChoice, backward: bool) -> tuple[list[NDArray], float]:
        """Returns the datums' logprobs and their loss under a tenant's adapter, and may add to its gradient."""
        async with self._learner_lock:
            return await self._run(key, datums, loss, backward)

    async def prompt_logprobs(self, snapshot: Snapshot | None, tokens: list[int]) -> list[float]:
        """Returns the logprobs of all tokens but the first.

        They come from the learner, since vLLM gives none where the head may have an adapter.
        """
        if len(tokens) < 2:
            return []
        async with self._learner_lock:
            number = snapshot.number if snapshot else None
            if number != self._scorer_holds:
                if snapshot:
                    await self._ask_alike(SharedLearner.restore, _SCORER, snapshot.lora, snapshot.folder, False)
                else:
                    await self._ask_alike(SharedLearner.create, _SCORER, LoraSettings(rank=1, alpha=1, targets=()))
                self._scorer_holds = number
            datum = Datum(tokens[:-1], np.array(tokens[1:]), {})
            (logprobs,), _ = await self._run(_SCORER, [datum], loss=None, backward=False)
        return logprobs.tolist()

    async def sample(
        self,
        snapshot: Snapshot | None,
        prompt: list[int],
        sampling: Sampling,
        max_tokens: int,
        seeds: list[int],
        stop: list[int | str],
    ) -> list[Reply]:
        """Samples a reply for each seed on the idlest engine, and once more on another if that one is lost."""

        async def sample_on(engine: EngineClient) -> list[Reply]:
            adapter = await _checked_adapter(engine, snapshot) if snapshot else None
            try:
                return await engine.sample(prompt, sampling, max_tokens, seeds, stop, adapter)
            except asyncio.CancelledError:
                self._keep_until_aborted(snapshot)
                raise

        engines = self._fleet.engines
        may_repeat = True
        while True:
            await engines.until(lambda: engines.ready)
            engine = min(engines.ready, key=self._load.__getitem__)
            self._load[engine] += len(seeds)
            try:
                return await self._fleet.deadlines.rollout.wait("Sampling", sample_on(engine))
            except DeadlineError:  # which says that the engine is busy, and not that it is broken
                raise
            except RunError:
                if not may_repeat or await engines.ask(engine, EngineClient.ping) is not None:
                    raise
                may_repeat = False
            finally:
                self._load[engine] -= len(seeds)

    def _keep_until_aborted(self, snapshot: Snapshot | None) -> None:
        """Keeps a cancelled request's snapshot for a while, since the engine may read it until it hears."""
        self._aborted.append(snapshot)
        asyncio.get_running_loop().call_later(_ABORT_SEC, self._aborted.remove, snapshot)

    async def _run(
        self, key: str, datums: list[Datum], loss: LossChoice | None, backward: bool
    ) -> tuple[list[NDArray], float]:
        episodes = [
            PlannedEpisode("", index, len(datum.tokens), advantage=0, token_weight=0, kl_weight=0, entropy_weight=0)
            for index, datum in enumerate(datums)
        ]
        layout = self._fleet.layout
        plans = plan_update(
            episodes, self._trainer, layout.roles.ranks, self._window, padded=self._padded, room=layout.room
        )
        shares = [[[datums[episode.index] for episode in batch] for batch in plan] for plan in plans]
        answers = await self._ask(SharedLearner.run, [(key, share, loss, backward) for share in shares], {})
        by_index: dict[int, NDArray] = {}
        for plan, (logprobs, _) in zip(plans, answers, strict=True):
            indices = [episode.index for batch in plan for episode in batch]
            by_index |= dict(zip(indices, logprobs, strict=True))
        _, total_loss = answers[0]
        return [by_index[index].copy() for index in range(len(datums))], total_loss  # a view would pin Ray's store

    async def _ask_alike[**P, R](
        self, method: Callable[Concatenate[SharedLearner, P], R], *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        answers = await self._ask(method, [arguments] * self._fleet.layout.roles.ranks, keywords)
        return answers[0]

    async def _ask[R](
        self, method: Callable[..., R], arguments_by_rank: Sequence[Sequence[Any]], keywords: dict[str, Any]
    ) -> list[R]:
        """Returns every rank's answer. The caller holds the learner's lock."""
        if self.fault:
            raise RunError("The learner is lost, and the server is stopping")
        pairs = zip(self._fleet.learner.ranks, arguments_by_rank, strict=True)
        calls = asyncio.gather(*(_ask_rank(rank, method.__name__, arguments, keywords) for rank, arguments in pairs))
        try:
            answers = await self._fleet.deadlines.learner.wait(f"The learner's {method.__name__}", calls)
        except RunError as error:
            self.fault = error
            raise
        if isinstance(answers[0], _Refusal):
            raise RequestError(answers[0].reason)
        return answers


async def _checked_adapter(engine: EngineClient, snapshot: Snapshot) -> Adapter:
    """Has the engine load the adapter in a call of its own, so that a bad one fails the request and not the engine."""
    if engine not in snapshot.checked_by:
        loaded = await engine.load_adapter(snapshot.folder, snapshot.number)
        with safe_open(snapshot.folder / "adapter_model.safetensors", "numpy") as file:
            if any(len(digests) != len(file.keys()) for digests in loaded):
                raise RequestError(
                    "vLLM cannot apply all of this adapter to this model. Train fewer layers, such as with "
                    "train_unembed=False."
                )
        snapshot.checked_by.add(engine)
    return Adapter(snapshot.folder, snapshot.number)
