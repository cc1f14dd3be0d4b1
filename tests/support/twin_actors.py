"""The real actors, over `transfer_twins`."""

import os
from dataclasses import fields
from importlib import import_module

from skyrl_core.inference.engine import EngineSettings
from skyrl_core.runtime.engine_actor import EngineActor
from skyrl_core.runtime.learner_actor import RankActor

TWINS = "tests.support.transfer_twins"


def moved(shard, device):
    """Stands for a move between GPU and host: whoever still reads the old place finds NaN."""
    copy = shard.clone()
    shard._local_tensor.data.fill_(float("nan"))
    return copy


class TwinRank(RankActor):
    def start(self, host, port):
        import_module(TWINS)
        import_module("skyrl_core.learner.parking").moved = moved
        super().start(host, port)


class TwinSettings(EngineSettings):
    def fixed_arguments(self):
        """vLLM refuses its sleeping allocator on a CPU, but not the calls."""
        twins = {"worker_extension_cls": f"{TWINS}.WorkerExtension", "enable_sleep_mode": False}
        return super().fixed_arguments() | twins


class TwinEngine(EngineActor):
    def __init__(self, process, settings):
        super().__init__(
            process, TwinSettings(**{each.name: getattr(settings, each.name) for each in fields(settings)})
        )

    async def start(self, gpus=None):
        assert gpus == [os.environ["CUDA_VISIBLE_DEVICES"]] * self._settings.size
        return await super().start()
