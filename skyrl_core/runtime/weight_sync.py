"""Weight syncs, and the checks that the engines really serve the learner's weights."""

import asyncio
import logging
import random
import shutil
import uuid
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from skyrl_core.config.schema import Config
from skyrl_core.errors import ActorLostError, RunError
from skyrl_core.runtime.engine_actor import EngineClient
from skyrl_core.runtime.fleet import Fleet
from skyrl_core.trajectory import Sampling, Turn
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.placement import Placement, SentTensor

logger = logging.getLogger(__name__)

_POLL_SEC = 0.2
_TENSORS_CHECKED = 8
_EXPERT_TENSORS_CHECKED = 2
_PROBE_PROMPT_TOKENS = 16
_PROBE_REPLY_TOKENS = 16
# The long probe is judged by itself, and in bfloat16 a mean of few tokens would be too noisy for that.
_LONG_REPLY_TOKENS = {"cpu": _PROBE_REPLY_TOKENS, "cuda": 64}
_MAX_LONG_PROBE_TOKENS = {"cpu": 1024, "cuda": 32768}
_CPU_PROBE_WORK = 2 * 10**10
"""The most that the long probe's tokens times the model's parameters may be on a CPU."""
# The largest mean absolute logprob gap allowed, by the coarser of the learner's and the engine's dtypes.
# docs/architecture.md has the measured gaps.
PROBE_THRESHOLDS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
# Rounding alone gives a larger gap after a long, random prompt, since the model is unsure of every token there.
_LONG_PROBE_SLACK = 2
_PROBE_TEXTS = (
    "The lighthouse keeper opened the door and",
    "def merge(left, right):\n    ",
    "Three things to pack for a long walk:",
    "$ ls -la /var/log\n",
)


class _WrongWeightsError(RunError):
    """A transfer has completed and delivered wrong weights. It is not repeated, since another would too."""


class _Probe(NamedTuple):
    """Some prompts for one engine to continue, whose logprob gaps are judged together."""

    engine: EngineClient
    prompts: list[list[int]]
    reply_tokens: int = _PROBE_REPLY_TOKENS
    where: str = ""
    """Words for a message, if the positions are special."""
    slack: float = 1
    """The factor by which its gap may exceed the dtype's threshold."""


class WeightSync:
    """Sends the learner's weights to the engines, and checks what has arrived."""

    def __init__(self, fleet: Fleet, spool: Path, max_retries: int) -> None:
        self._fleet = fleet
        self._transport = fleet.layout.transport
        self._version = 0
        self._spool = spool
        self._max_retries = max_retries
        self._transfer_group: list[EngineClient] = []
        self._has_synced = False
        self._comparable: dict[str, list[Placement]] = {}  # by the engine's name for a tensor, in each process
        self._engine_tensors = 0

    async def sync(self, version: int) -> None:
        """Sends the weights to every engine that has started, and waits for one if there is none.

        Requests are held meanwhile, and an engine resumes only after a whole, checked transfer. A broken one is
        repeated, without the engines that do not come out of it. If the ranks do not, this raises `ActorLostError`.
        """
        fleet = self._fleet
        # If the very first one fails, the set-up is at fault.
        retries_left = self._max_retries if self._has_synced else 0
        self._version = version
        fleet.hold()
        while True:
            await fleet.engines.until(lambda: fleet.engines.ready)
            async with fleet.turns.for_learner():
                if not fleet.engines.ready:
                    continue
                error = await self._try_sync(fleet.engines.ready, version)
                if error is None:
                    return
                cause = f"Weight sync {version} broke: {error}"
                if self._transport == "ipc" and not self._has_synced:
                    await self._give_up_ipc(cause)
                    continue
                if isinstance(error, _WrongWeightsError):
                    raise error
                if not retries_left:
                    raise ActorLostError(cause)
                retries_left -= 1
                logger.warning("%s. Trying again", cause)
                await self._leave_broken_transfer(cause)

    async def _try_sync(self, engines: list[EngineClient], version: int) -> RunError | None:
        """Makes one transfer, after which the engines serve. If it breaks, this aborts it and returns why."""
        deadline = self._fleet.deadlines.sync
        abort_signal = AbortSignal(str(self._spool / f"abort-{uuid.uuid4().hex}"), deadline.seconds)
        try:
            transfer = self._watched_transfer(engines, version, abort_signal)
            await deadline.wait("It", transfer)  # its message goes on from "Weight sync N broke: "
        except BaseException as error:
            abort_signal.trigger(str(error))
            if isinstance(error, RunError):
                return error
            raise
        self._has_synced = True
        self._fleet.serve(engines)
        return None

    async def _give_up_ipc(self, cause: str) -> None:
        """Changes to gloo, because CUDA IPC has not passed its trial at start-up."""
        logger.warning("CUDA IPC does not work here, so weights will go over gloo, which is slower. %s", cause)
        self._transport = "gloo"
        await self._leave_broken_transfer(cause)
        engines = self._fleet.engines
        if not self._max_retries and engines.ready != engines.by_slot:  # nothing will replace the lost one
            raise ActorLostError(f"{cause}. Set generator.weight_sync_backend=gloo")

    async def _leave_broken_transfer(self, cause: str) -> None:
        """Gets the engines and the ranks out of a transfer that broke, and forgets its group."""
        fleet = self._fleet
        self._transfer_group = []
        await fleet.engines.ask_all(EngineClient.leave_update)  # first, since rank 0 may be waiting for one that hangs
        await fleet.deadlines.ping.wait(f"{cause}. Aborting it", fleet.learner.ping())
        await fleet.engines.ask_all(EngineClient.leave_update)  # rank 0 may have begun the update since

    async def _watched_transfer(self, engines: list[EngineClient], version: int, abort_signal: AbortSignal) -> None:
        """Watches the engines during a transfer, since ranks that are blocked in a collective cannot report a loss."""
        transfer = asyncio.create_task(self._transfer(engines, version, abort_signal))
        try:
            while True:
                await asyncio.wait([transfer], timeout=_POLL_SEC)
                if transfer.done():
                    return transfer.result()
                abort_signal.check()
                if lost := set(engines) - set(self._fleet.engines.ready):
                    raise ActorLostError(f"{lost.pop().name} was lost")
        finally:
            transfer.cancel()

    async def _transfer(self, engines: list[EngineClient], version: int, abort_signal: AbortSignal) -> None:
        """Pauses the engines, sends the weights, checks them, and resumes the engines."""
        fleet = self._fleet
        await asyncio.gather(*(engine.pause() for engine in engines))
        await fleet.turns.begin_sync(engines)
        if engines != self._transfer_group:
            await self._connect(engines, abort_signal)
        await fleet.learner.send_weights(version, abort_signal)
        await self.check_tensors(version)
        await fleet.turns.make_room()
        await asyncio.gather(*(engine.resume() for engine in engines))

    async def _connect(self, engines: list[EngineClient], abort_signal: AbortSignal) -> None:
        """Makes these engines the transfer group."""
        fleet = self._fleet
        if self._transport != fleet.layout.transport:  # which every engine starts with
            await asyncio.gather(*(engine.change_transport(self._transport) for engine in engines))
        handles = [engine.handle if engine in engines else None for engine in fleet.engines.by_slot]
        sent = await fleet.learner.connect(handles, self._transport, abort_signal)
        self._transfer_group = engines
        if not self._comparable:
            await self._find_comparable(sent)

    async def _find_comparable(self, sent: list[SentTensor]) -> None:
        """Finds the engines' tensors that hold plain copies of what is sent. vLLM computes or converts a few others."""
        processes = await self._transfer_group[0].tensor_layout(sent)
        for name in processes[0]:
            placements = [placement for layout in processes if (placement := layout.get(name))]
            if len(placements) == len(processes):
                self._comparable[name] = placements
        self._engine_tensors = len(processes[0])
        if not self._comparable:
            raise _WrongWeightsError("Engine and learner have no tensor name in common, so a sync cannot be checked")

    def coverage(self) -> str:
        """Says what share of the engines' weights the bitwise check can compare. It needs an earlier sync."""
        compared = len(self._comparable)
        share = 100 * compared // self._engine_tensors
        return f"{compared} of {self._engine_tensors} tensors ({share}%) can be compared bit for bit"

    async def check_tensors(self, version: int) -> None:
        """Compares a few tensors, others each time and experts among them, with the learner's rounded weights."""
        generator = random.Random(version)
        names = []
        for is_ordered, count in ((True, _TENSORS_CHECKED), (False, _EXPERT_TENSORS_CHECKED)):
            of_kind = [name for name, each in self._comparable.items() if each[0]["is_ordered"] == is_ordered]
            names += generator.sample(of_kind, min(count, len(of_kind)))
        by_process = [list(each) for each in zip(*(self._comparable[name] for name in names), strict=True)]
        expected, found = await asyncio.gather(
            self._fleet.learner.digests(by_process),
            asyncio.gather(*(engine.digests(by_process) for engine in self._transfer_group)),
        )
        for engine, digests in zip(self._transfer_group, found, strict=True):
            if wrong := _differing_tensors(names, expected, digests):
                raise _WrongWeightsError(
                    f"After sync {version}, {engine.name} differs from the learner in {', '.join(sorted(wrong))}"
                )

    async def compare(self, tokenizer: Any, sampling: Sampling) -> float:
        """Probes the engines with a few short texts and a long one, and returns the worst mean logprob gap."""
        try:
            return await self._compare(tokenizer, sampling)
        except _WrongWeightsError as error:
            if self._transport != "ipc":
                raise
            await self._give_up_ipc(str(error))
        await self.sync(self._version)
        return await self._compare(tokenizer, sampling)

    async def _compare(self, tokenizer: Any, sampling: Sampling) -> float:
        fleet = self._fleet
        layout = fleet.layout
        texts = [tokenizer.encode(text) for text in _PROBE_TEXTS]
        dtype = "bfloat16" if layout.device == "cuda" else layout.engine_dtype
        probing = self.probe([ids[:_PROBE_PROMPT_TOKENS] for ids in texts], sampling, dtype, self._long_prompt(texts))
        gap = await fleet.deadlines.sync.wait("Comparing the engines with the learner", probing)
        if layout.engines_sleep:  # they have made way for the learner's half of the probe
            await self.sync(self._version)
        else:
            await fleet.turns.make_room()
        return gap

    def _long_prompt(self, texts: list[list[int]]) -> list[int]:
        """Draws a prompt that nearly fills the window, as far as that is cheap. It is empty if none is."""
        model = self._fleet.model
        device = self._fleet.layout.device
        length = min(model.context_window, _MAX_LONG_PROBE_TOKENS[device])
        if device == "cpu":
            length = min(length, _CPU_PROBE_WORK // model.parameters)
        length -= _LONG_REPLY_TOKENS[device]
        if length <= _PROBE_PROMPT_TOKENS:
            return []
        # In a random order: a model continues a repeated text with certainty, whatever is wrong with it.
        plain_tokens = [token for ids in texts for token in ids[1:]]
        return texts[0][:1] + random.Random(0).choices(plain_tokens, k=length - 1)

    async def probe(
        self, prompts: list[list[int]], sampling: Sampling, dtype: str, long_prompt: list[int] | None = None
    ) -> float:
        """Stops the run if an engine disagrees with the learner. Returns the worst mean gap."""
        layout = self._fleet.layout
        probes = [_Probe(engine, prompts) for engine in self._transfer_group]
        if long_prompt:
            # The job's own engines have the same settings, so one stands for all.
            engines = self._transfer_group[:1] if layout.roles.local_engines else self._transfer_group
            where = f" after {len(long_prompt)} tokens"
            reply_tokens = _LONG_REPLY_TOKENS[layout.device]
            probes += [_Probe(engine, [long_prompt], reply_tokens, where, _LONG_PROBE_SLACK) for engine in engines]
        means = [fmean(gaps) for gaps in await self._gaps(probes, sampling)]
        for probe, mean in zip(probes, means, strict=True):
            limit = PROBE_THRESHOLDS[dtype] * probe.slack
            if not mean <= limit:  # so NaN fails too
                raise _WrongWeightsError(
                    f"{probe.engine.name} and the learner disagree on the same weights: their logprobs{probe.where} "
                    f"differ by {mean:.3g} on average, and {dtype} allows {limit:g}"
                )
        return max(means)

    async def logprob_gaps(self, prompts: list[list[int]], sampling: Sampling) -> list[list[float]]:
        """Has every engine continue the prompts, and returns, for each, its tokens' distances from the learner."""
        return await self._gaps([_Probe(engine, prompts) for engine in self._transfer_group], sampling)

    async def _gaps(self, probes: list[_Probe], sampling: Sampling) -> list[list[float]]:
        async def continuation(probe: _Probe, seed: int, prompt: list[int]) -> Turn:
            ignore_stop = True
            reply, _ = await probe.engine.generate(prompt, sampling, probe.reply_tokens, seed, ignore_stop)
            return Turn(prompt, reply)

        async def continuations(probe: _Probe) -> list[Turn]:
            return await asyncio.gather(*(continuation(probe, *each) for each in enumerate(probe.prompts)))

        sampled = await asyncio.gather(*map(continuations, probes))
        gaps = []
        async with self._fleet.turns.for_learner():
            for turns in sampled:
                learner_logprobs = await self._fleet.learner.logprobs([[turn] for turn in turns])
                engine_logprobs = [logprob for turn in turns for logprob in turn.reply.logprobs]
                gaps.append([abs(a - b) for a, b in zip(learner_logprobs, engine_logprobs, strict=True)])
        return gaps


class AdapterSync(WeightSync):
    """Hands a LoRA adapter over as a folder. Nothing pauses: a running request keeps the version that it began with."""

    def __init__(self, fleet: Fleet, spool: Path, max_retries: int) -> None:
        super().__init__(fleet, spool, max_retries)
        self._transport = "files"
        self._written_version: int | None = None
        self._written_digests: list[str] = []

    def coverage(self) -> str:
        """Says that the whole adapter is compared."""
        return f"all {len(self._written_digests)} tensors of the adapter are compared bit for bit"

    async def _transfer(self, engines: list[EngineClient], version: int, abort_signal: AbortSignal) -> None:
        """Has the learner write the adapter and the engines load it, and removes the versions that none uses."""
        folder = self._spool / f"adapter-{version}"
        if version != self._written_version:  # a repeated sync must not rewrite a folder that an engine may be reading
            self._written_digests = await self._fleet.learner.write_adapter(folder)
            self._written_version = version
        await self._fleet.turns.begin_sync(engines)
        loaded = await asyncio.gather(*(engine.load_adapter(folder, version) for engine in engines))
        for engine, processes in zip(engines, loaded, strict=True):
            if any(digests != self._written_digests for digests in processes):
                raise _WrongWeightsError(f"After sync {version}, {engine.name} does not hold the learner's adapter")
        self._transfer_group = engines
        in_use = await asyncio.gather(*(engine.use_adapter(folder, version) for engine in engines))
        if self._fleet.layout.engines_sleep:
            await self._fleet.turns.make_room()
            await asyncio.gather(*(engine.resume() for engine in engines))
        for unused in set(self._spool.glob("adapter-*")).difference(*in_use):
            shutil.rmtree(unused)


def weight_sync(config: Config, fleet: Fleet, spool: Path, *, max_retries: int) -> WeightSync:
    """Returns the sync for what the run trains: an adapter, or all the weights."""
    kind = AdapterSync if config.uses_lora else WeightSync
    return kind(fleet, spool, max_retries)


def _differing_tensors(names: list[str], expected: list[list[str]], found: list[list[str]]) -> set[str]:
    """Returns the names whose digests differ in any process of an engine. Both lists are `[process][tensor]`."""
    differing = set()
    for expected_digests, found_digests in zip(expected, found, strict=True):
        for name, expected_digest, found_digest in zip(names, expected_digests, found_digests, strict=True):
            if expected_digest != found_digest:
                differing.add(name)
    return differing
