"""An episode's reward: the weighted sum of its sources, and then the penalties."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from skyrl_core.algorithms.rewards import after_being_cut, as_reward, overlong_penalty, reply_span
from skyrl_core.config.schema import Config
from skyrl_core.errors import ActorLostError
from skyrl_core.extensions import in_own_thread, load_extension
from skyrl_core.gateway.chat_log import ChatLog
from skyrl_core.rollout.judge import Judge
from skyrl_core.rollout.phases import enter_phase
from skyrl_core.trajectory import NON_FINITE_REWARD, SOURCE_ERRORS, Episode, Task

logger = logging.getLogger(__name__)

_POLL_SEC = 0.25
_JUDGE_INSTRUCTIONS = """\
Grade the assistant's part of a conversation by this rubric:

{rubric}

End your answer with a JSON object such as {{"reasoning": "...", "score": 0.5}}, whose score is from 0 to 1."""


@dataclass(frozen=True)
class FinishedEpisode:
    """What a reward function is given."""

    task: Task
    messages: list[dict[str, str]]
    """The chat, each message with `role` and `content`. The last is the policy's."""
    details: dict[str, str]
    """From the environment, such as `ground_truth`."""
    verifier_reward: float

    @property
    def reply(self) -> str:
        return self.messages[-1]["content"]


class Rewarder:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.rewards
        self._overlong_limit = config.overlong_limit
        self.model: Callable[[list[dict[str, str]]], Awaitable[float]] | None = None
        """None while the reward model's actor is away."""
        self._sources: dict[str, Callable[[FinishedEpisode], Awaitable[Any]]] = {}
        if settings.function.path:
            self._function = load_extension("rewards.function.path", settings.function.path)
            self._sources["function"] = self._ask_function
        if settings.model.path:
            self._sources["model"] = self._ask_model
        if settings.judge.rubric:
            self._judge, self._sources["judge"] = Judge(settings.judge), self._ask_judge

    async def reward(self, episode: Episode, task: Task, chat: ChatLog, details: dict[str, str]) -> Episode:
        """A source that fails masks the episode. One that is masked or zeroed already stays as it is."""
        if episode.treatment != "passthrough" or episode.reward is None:
            return episode
        settings, sources = self._settings, {"verifier": episode.reward}
        if self._sources and (messages := chat.conversation()):
            enter_phase("verifying")
            finished = FinishedEpisode(task, messages, details, episode.reward)
            for name, ask in self._sources.items():
                try:
                    sources[name] = as_reward(await ask(finished))
                except Exception:
                    logger.exception("rewards.%s failed on %s", name, task.id)
                    return replace(episode, reward=None, treatment="mask", error=SOURCE_ERRORS[name])
        weights = {name: getattr(settings, name).weight for name in SOURCE_ERRORS} | {
            "verifier": settings.verifier_weight
        }
        reward = score = sum(weights[name] * value for name, value in sources.items())
        if not math.isfinite(score):
            return replace(episode, reward=None, treatment="mask", error=NON_FINITE_REWARD)
        if not task.evaluation:
            overlong, length = settings.overlong, reply_span(episode.branches)
            reward -= overlong_penalty(length, self._overlong_limit, overlong.buffer_tokens, overlong.factor)
            if settings.stop_properly_coef is not None and chat.was_cut:
                reward = after_being_cut(reward, settings.stop_properly_coef)
        return replace(episode, reward=reward, score=score, sources=sources if self._sources else {})

    async def _ask_function(self, episode: FinishedEpisode) -> Any:
        async with asyncio.timeout(self._settings.function.timeout_sec):
            found = await in_own_thread(self._function, episode)
            return await found if inspect.isawaitable(found) else found

    async def _ask_model(self, episode: FinishedEpisode) -> float:
        async with asyncio.timeout(self._settings.model.timeout_sec):
            while True:
                if self.model is not None:
                    with suppress(ActorLostError):  # its successor is asked
                        return await self.model(episode.messages)
                await asyncio.sleep(_POLL_SEC)

    async def _ask_judge(self, episode: FinishedEpisode) -> float:
        material: dict[str, Any] = {"conversation": episode.messages}
        if "ground_truth" in episode.details:
            material["ground_truth"] = episode.details["ground_truth"]
        return await self._judge.ask(_JUDGE_INSTRUCTIONS.format(rubric=self._settings.judge.rubric), material, _score)


def _score(verdict: dict[str, Any]) -> float:
    if not 0 <= (score := float(verdict["score"])) <= 1:
        raise ValueError(f"the score {score} is not from 0 to 1")
    return score
