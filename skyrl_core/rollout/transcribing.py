"""Writes a finished group's transcript. Training never depends on it."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from skyrl_core.gateway.chat_log import ChatLog
from skyrl_core.trajectory import Episode, Task
from skyrl_core.transcripts import EpisodeTranscript, GroupTranscript, Transcripts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Played:
    """What only the transcript needs of an episode's last attempt."""

    trial: str
    chat: ChatLog
    details: dict[str, str]


async def write_transcript(
    run_dir: Path, name: str, epoch: int, task: Task, episodes: Sequence[Episode], attempts: Sequence[Played]
) -> None:
    def write() -> None:
        transcribed = [
            EpisodeTranscript(
                played.trial,
                episode.reward,
                episode.treatment,
                episode.error,
                played.chat.transcript(),
                episode.retried,
                {str(key): str(value).encode(errors="replace").decode() for key, value in played.details.items()},
            )
            for episode, played in zip(episodes, attempts, strict=True)
        ]
        now = datetime.now(UTC).isoformat(timespec="seconds")
        Transcripts(run_dir).write(GroupTranscript(name, epoch, task.id, task.evaluation, now, transcribed))

    try:
        await asyncio.to_thread(write)
    except Exception:
        logger.exception("The transcript of %s could not be written", name)
