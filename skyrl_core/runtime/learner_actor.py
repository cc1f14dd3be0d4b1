"""A learner rank as an actor. It runs one call at a time, in order, so that the ranks' collectives always match."""

import os
import re
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from skyrl_core.config.schema import Config
from skyrl_core.errors import ActorLostError, first_cause
from skyrl_core.files import replace_folder
from skyrl_core.models.run_template import save_for_serving
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.layout import Layout
from skyrl_core.process import collect_less_often, point_gloo_at, redirect_output
from skyrl_core.runtime.backend import ActorHandle, ActorProcess
from skyrl_core.scheduling.batch import LearningRates, RankPlan
from skyrl_core.trajectory import Branch
from skyrl_core.weight_sync.abort import AbortSignal
from skyrl_core.weight_sync.placement import Placement, SentTensor

if TYPE_CHECKING:
    from skyrl_core.learner.export import BackgroundExport
    from skyrl_core.learner.learner import Learner, LearnerSettings

# gloo raises a plain RuntimeError, and torch's checkpoints wrap an error in their own. So only the text tells.
_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Dist(Network|Backend)Error|Actor\w+Error|EngineDeadError|by peer")
# What CUDA takes in a process, beside the memory that torch counts.
_LEAST_CONTEXT_BYTES = 2**29


class PeerLostError(ActorLostError):
    """A collective has broken off, as it does when another of its processes dies."""


class StartReport(NamedTuple):
    """Which fast paths a rank has started with, and a sentence for each that it has dropped."""

    fast_paths: str
    notices: list[str]


def collective[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Marks a rank's method that works with other processes. It raises `PeerLostError` if one of them has gone."""

    @wraps(method)
    def run(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return method(*arguments, **keywords)
        except BaseException as error:  # the checkpoints' error is no Exception
            cause = first_cause(error)
            description = f"{type(cause).__name__}: {cause}"
            if _BROKEN_COLLECTIVE.search(description):
                raise PeerLostError(description) from error
            raise

    return run


class RankActor:
    """One process of the learner, with its shard of the models. It imports torch only once it is started."""

    def __init__(self, process: ActorProcess, config: Config, model: ModelSource, layout: Layout, rank: int) -> None:
        if process.log_file:
            redirect_output(process.log_file)
        collect_less_often()
        self._config = config
        self._model = model
        self._layout = layout
        self._rank = rank
        self._host = process.address()
        self._listener: socket.socket | None = None
        self._export: BackgroundExport | None = None
        point_gloo_at(self._host)

    def open_rendezvous(self) -> tuple[str, int]:
        """Returns the address at which the ranks meet. Rank 0 keeps it bound, so no other job can take its port."""
        self._listener = socket.create_server((self._host, 0), backlog=1024)
        return self._listener.getsockname()

    def visible_gpu(self) -> str:
        """Returns this rank's GPU, for an engine that is to share it."""
        return os.environ["CUDA_VISIBLE_DEVICES"]

    @collective
    def start(self, host: str, port: int) -> StartReport:
        """Meets the other ranks, and loads the models."""
        from skyrl_core.learner.flash_kernels import restore_cudnn_attention

        self._join_ranks(host, port)
        self._build_learner()
        if self._layout.roles.engines and not self._config.uses_lora:
            self._prepare_to_send()
        restore_cudnn_attention()
        self._cap_memory()
        paths = self._learner.fast_paths
        return StartReport(paths.summary(), paths.notices)

    def _join_ranks(self, host: str, port: int) -> None:
        import torch
        import torch.distributed as dist

        ranks = self._layout.roles.ranks
        timeout = timedelta(seconds=self._config.trainer.timeouts.collective_sec)
        listening = self._listener.detach() if self._listener else None
        store = dist.TCPStore(host, port, ranks, self._rank == 0, timeout, master_listen_fd=listening, use_libuv=False)
        backend = "gloo"
        if self._layout.device == "cuda":
            torch.cuda.set_device(0)  # a rank sees only its own GPU
            # The norm of offloaded gradients is reduced on the host.
            trainer = self._config.trainer
            backend = "cuda:nccl,cpu:gloo" if trainer.offloads(trainer.policy) else "nccl"
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=ranks, timeout=timeout)

    def _cap_memory(self) -> None:
        """Keeps torch's cache out of the memory that an engine frees after a sync, and needs for its next prefill."""
        import torch

        if self._layout.rank_gpu_share is not None:
            context_share = _LEAST_CONTEXT_BYTES / torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(max(self._layout.rank_gpu_share - context_share, 0.0))

    def _build_learner(self) -> None:
        from skyrl_core.runtime.samples import SampleReader

        self._settings = self._learner_settings()
        self._samples = SampleReader(self._config, self._model)
        self._learner = self._new_learner()

    def _learner_settings(self) -> "LearnerSettings":
        from skyrl_core.runtime.learner_settings import learner_settings

        return learner_settings(self._config, self._model, self._layout.device, self._layout.room)

    def _new_learner(self) -> "Learner":
        from skyrl_core.learner.learner import Learner

        return Learner(self._settings)

    def _prepare_to_send(self) -> None:
        """Imports vLLM, which takes a while, as the engines are still starting."""
        import torch

        from skyrl_core.learner.checkpoint_form import in_checkpoint_form, stored_groups
        from skyrl_core.weight_sync.sender import BroadcastSender, IpcSender
        from skyrl_core.weight_sync.weights import RoundedWeights

        layout = self._layout
        model = self._learner.model
        dtype = getattr(torch, layout.engine_dtype)
        self._sent = RoundedWeights(stored_groups(model), lambda group: in_checkpoint_form(model, group), dtype)
        size = layout.roles.engine_size
        self._senders: dict[str, BroadcastSender | IpcSender] = {
            "nccl": BroadcastSender(self._sent, size, "nccl", self._host, self._rank),
            "gloo": BroadcastSender(self._sent, size, "gloo", self._host, self._rank),
            "ipc": IpcSender(self._sent, size, self._rank),
        }

    @collective
    def train(self, mini_batches: list[RankPlan], rates: LearningRates, stop_file: Path) -> dict[str, float] | None:
        """Takes one step and returns its metrics, or None if the step was abandoned.

        The driver asks for that by making `stop_file`, since no call gets through meanwhile.
        """
        from skyrl_core.learner.learner import StepAbandonedError

        def should_stop() -> bool:
            return self._rank == 0 and stop_file.exists()

        samples = self._samples.read(mini_batches)
        began = time.monotonic()
        try:
            metrics = self._learner.step(samples, rates.policy, should_stop, rates.critic)
        except StepAbandonedError:
            return None
        return metrics | self._learner.meter.take(time.monotonic() - began)

    @collective
    def mean_logprob(self, plan: RankPlan) -> float:
        """Returns the weighted sum of all ranks' logprobs, without training."""
        (micro_batches,) = self._samples.read([plan])
        return self._learner.mean_logprob(micro_batches)

    @collective
    def logprobs(self, branches: list[Branch]) -> list[float]:
        """Returns the learner's logprob of each sampled token."""
        from skyrl_core.learner.packing import Sample

        return self._learner.logprobs([Sample(branches, advantage=0.0, token_weight=0.0)])

    @collective
    def save(self, folder: Path) -> None:
        """Copies the learner's state, and writes it to the folder in the background."""
        self._learner.state.save(folder)

    @collective
    def load(self, folder: Path) -> None:
        """Restores the state that `save` wrote."""
        self._learner.state.load(folder)

    @collective
    def ping(self) -> None:
        """Raises if a save has failed in the background."""
        self._learner.state.check()

    @collective
    def connect(
        self, engines: Sequence[ActorHandle | None], transport: str, abort_signal: AbortSignal
    ) -> list[SentTensor]:
        """Builds the transfer group with each slot's engine, if any. Rank 0 returns the tensors that it will send."""
        self._sender = self._senders[transport]
        self._sender.connect([engine and engine.native for engine in engines], abort_signal)
        return self._sent.describe() if self._rank == 0 else []

    @collective
    def send_weights(self, version: int, abort_signal: AbortSignal) -> None:
        """Sends the weights to the transfer group, whose engines must be paused."""
        self._sender.send(version, abort_signal)

    @collective
    def digests(self, placements: list[list[Placement]]) -> list[list[str]]:
        """Returns the digests that an engine should have of these placements. Both are `[process][tensor]`."""
        return self._sent.digests(placements)

    def make_room(self, keep_weights: bool) -> None:
        """Gives back the GPU memory that the engines need: torch's cache, and if they sleep, the learner's state."""
        if self._layout.engines_sleep:
            if keep_weights:
                self._learner.parking.park_moments()
            else:
                self._learner.parking.park()
        self._release_cache()

    def unpark(self) -> None:
        """Brings the learner's state back from the host. The engines must be asleep."""
        self._learner.parking.unpark()

    def _release_cache(self) -> None:
        import torch

        if self._layout.device == "cuda":
            torch.cuda.ipc_collect()  # a buffer that an engine has read is freed only so
            torch.cuda.empty_cache()

    @collective
    def write_adapter(self, folder: Path) -> list[str]:
        """Writes the LoRA adapter for the engines. Rank 0 returns the digests of what they should then hold."""
        import torch

        from skyrl_core.learner.export import gathered
        from skyrl_core.learner.lora import save_for_engines
        from skyrl_core.weight_sync.digest import digest

        assert self._settings.lora
        weights = gathered(self._learner.optimizer.weights)
        if not weights:  # only rank 0 gets them
            return []
        dtype = getattr(torch, self._layout.engine_dtype)
        return sorted(map(digest, save_for_engines(weights, self._settings.lora, dtype, folder)))

    @collective
    def export(self, folder: Path) -> None:
        """Writes the model in Hugging Face's format. The folder appears only when it is whole."""
        import torch

        dtype = getattr(torch, self._config.trainer.export_dtype)
        partial = folder.with_name(f".{folder.name}.partial")
        if self._rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        self._learner.export(partial, dtype, adapter_only=self._config.exports_only_adapter)
        if self._layout.shares_gpus:
            self._release_cache()
        if self._rank == 0:
            save_for_serving(self._model.tokenizer(), self._model.stop_token_ids, partial)
            replace_folder(folder, partial)

    @collective
    def begin_export(self, folder: Path, reports: list[Path]) -> None:
        """Copies the whole model, and writes it in the background. Each rank makes its report when it has finished."""
        import torch

        from skyrl_core.learner.export import BackgroundExport

        dtype = getattr(torch, self._config.trainer.export_dtype)
        self._export = BackgroundExport(self._learner.model, self._settings.lora, folder, dtype, reports[self._rank])
        if self._layout.shares_gpus:
            self._release_cache()
        if self._rank == 0:
            save_for_serving(self._model.tokenizer(), self._model.stop_token_ids, folder)

    def check_export(self) -> None:
        """Raises if an export has failed in the background. It is apart from `ping`, so that no checkpoint is lost."""
        if self._export:
            self._export.check()
