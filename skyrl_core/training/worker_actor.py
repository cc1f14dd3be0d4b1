"""A rollout worker as a Ray actor."""

import asyncio
import logging
import resource
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray

from skyrl_core.config.schema import Config
from skyrl_core.gateway.template import ChatTemplate
from skyrl_core.process import redirect_output
from skyrl_core.rollout.worker import GroupRequest, RolloutWorker
from skyrl_core.training.model_source import ModelSource
from skyrl_core.trajectory import GroupSummary, Reply


async def _generate(engine: Any, *arguments: Any) -> tuple[Reply, int]:
    call = engine.generate.remote(*arguments)
    try:
        return await call
    except asyncio.CancelledError:
        ray.cancel(call)  # or the engine would go on generating for nobody
        raise


class WorkerActor:
    def __init__(self, log_file: Path) -> None:
        redirect_output(log_file)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s", force=True)
        # A trial takes several descriptors, and the usual soft limit is 1,024.
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    async def start(
        self, config: Config, run_dir: Path, index: int, model: ModelSource, engines: Sequence[Any]
    ) -> None:
        template = ChatTemplate(model.tokenizer(), model.stop_token_ids)
        generators = [partial(_generate, engine) for engine in engines]
        self._worker = RolloutWorker(config, run_dir, index, template, model.context_window, generators)

    async def run_group(self, request: GroupRequest) -> GroupSummary:
        return await self._worker.run_group(request)

    async def open_endpoint(self, several_nodes: bool, file: Path) -> str:
        return self._worker.open_endpoint(ray.util.get_node_ip_address() if several_nodes else "127.0.0.1", file)

    async def set_held(self, held: bool) -> None:
        self._worker.set_held(held)

    async def ping(self) -> int:
        return self._worker.trials_in_flight()

    async def close(self) -> None:
        await self._worker.close()
