"""Weight syncs, and the checks that the engines really serve the learner's weights."""

import asyncio
import random
from dataclasses import replace
from statistics import fmean

from skyrl_core.errors import RunError
from skyrl_core.training.fleet import Fleet
from skyrl_core.trajectory import Sampling, Turn

_TENSORS_CHECKED = 8
_PROBE_TOKENS = 16
# On the mean absolute gap, by the coarser of the learner's and the engine's dtypes. docs/architecture.md has figures.
PROBE_THRESHOLDS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
PROBE_TEXTS = (
    "The lighthouse keeper opened the door and",
    "def merge(left, right):\n    ",
    "Three things to pack for a long walk:",
    "$ ls -la /var/log\n",
)


def _stacked_shape(shapes: list[tuple[int, ...]], axis: int | None, pieces: int) -> list[float] | None:
    """Of one piece of each tensor, split along `axis`, when they are stacked along the first."""
    split = [[size / pieces if index == axis else size for index, size in enumerate(shape)] for shape in shapes]
    return [sum(shape[0] for shape in split), *split[0][1:]] if len({tuple(s[1:]) for s in split}) == 1 else None


class WeightSync:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._comparable: list[tuple[str, tuple[list[str], int | None]]] = []

    async def connect(self) -> None:
        fleet = self._fleet
        shapes = (await fleet.call_all(fleet.ranks, "connect", fleet.engines))[0]
        for name, (stack, shape) in (await fleet.call(fleet.engines[0], "tensor_layout")).items():
            # vLLM pads, repeats or rearranges a few tensors. Those are left to the probe.
            for axis in (None, *range(len(shape))) if shape and all(part in shapes for part in stack) else ():
                if _stacked_shape([shapes[part] for part in stack], axis, fleet.layout.engine_size) == shape:
                    self._comparable.append((name, (stack, axis)))
                    break
        if not self._comparable:
            raise RunError("The engine and the learner have no tensor name in common, so a sync cannot be checked")

    async def sync(self, version: int) -> None:
        """Requests are held meanwhile, and go on under the new weights. If this fails, the engines stay paused."""
        fleet = self._fleet
        await asyncio.gather(fleet.call_all(fleet.workers, "set_held", True), fleet.call_all(fleet.engines, "pause"))
        await fleet.call_all(fleet.ranks, "send_weights", version)
        await self.check_tensors(version)
        await asyncio.gather(fleet.call_all(fleet.engines, "resume"), fleet.call_all(fleet.workers, "set_held", False))

    async def check_tensors(self, version: int) -> None:
        """Compares a few tensors, others each time, bit for bit with the learner's rounded weights."""
        fleet = self._fleet
        chosen = random.Random(version).sample(self._comparable, min(_TENSORS_CHECKED, len(self._comparable)))
        names = [name for name, _ in chosen]
        learner, engines = await asyncio.gather(
            fleet.call_all(fleet.ranks, "digests", [stack for _, stack in chosen]),
            fleet.call_all(fleet.engines, "digests", names),
        )
        for index, digests in enumerate(engines):
            pairs = (zip(names, ours, theirs, strict=True) for ours, theirs in zip(learner[0], digests, strict=True))
            if wrong := sorted({name for process in pairs for name, ours, theirs in process if ours != theirs}):
                raise RunError(f"After sync {version}, engine-{index} differs from the learner in {', '.join(wrong)}")

    async def logprob_gaps(self, prompts: list[list[int]], sampling: Sampling) -> list[list[float]]:
        """Has every engine continue the prompts, and returns, for each, its tokens' distances from the learner."""
        fleet = self._fleet
        if not sampling.records_kept_sets:
            sampling = replace(sampling, top_p=1.0)  # the learner could not follow the truncation
        requests = [
            fleet.call_all(fleet.engines, "generate", prompt, sampling, _PROBE_TOKENS, seed, True)
            for seed, prompt in enumerate(prompts)
        ]
        gaps = []
        for answers in zip(*await asyncio.gather(*requests), strict=True):
            replies = [reply for reply, _ in answers]
            branches = [[Turn(prompt, reply)] for prompt, reply in zip(prompts, replies, strict=True)]
            ours = (await fleet.call_all(fleet.ranks, "logprobs", branches))[0]
            theirs = [logprob for reply in replies for logprob in reply.logprobs]
            gaps.append([abs(a - b) for a, b in zip(ours, theirs, strict=True)])
        return gaps

    async def probe(self, prompts: list[list[int]], sampling: Sampling, dtype: str) -> float:
        """Stops the run if an engine disagrees with the learner. Returns the worst engine's mean gap."""
        means = [fmean(gaps) for gaps in await self.logprob_gaps(prompts, sampling)]
        for index, mean in enumerate(means):
            if not mean <= PROBE_THRESHOLDS[dtype]:
                raise RunError(
                    f"engine-{index} and the learner disagree on the same weights: their logprobs differ by {mean:.3g} "
                    f"on average, and {dtype} allows {PROBE_THRESHOLDS[dtype]:g}"
                )
        return max(means)
