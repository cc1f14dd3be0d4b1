"""A learner rank as a Ray actor. It runs one call at a time, in order, so that the ranks' collectives always match."""

import os
import shutil
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from skyrl_core.config.schema import Config
from skyrl_core.config.trainer import Fsdp
from skyrl_core.process import collect_less_often, point_gloo_at, redirect_output
from skyrl_core.rollout.spool import read_group
from skyrl_core.training.batch import RankPlan
from skyrl_core.training.layout import Layout
from skyrl_core.training.model_source import ModelSource, has_plain_head, packs
from skyrl_core.trajectory import Branch
from skyrl_core.weight_sync.alarm import Alarm

if TYPE_CHECKING:
    from skyrl_core.learner.learner import LearnerSettings


def learner_settings(config: Config, model: ModelSource, device: str) -> "LearnerSettings":
    from skyrl_core.algorithms.losses import LossSettings
    from skyrl_core.learner.learner import LearnerSettings
    from skyrl_core.learner.logprobs import HeadSettings
    from skyrl_core.learner.sharding import ModelSettings

    def sharded(source: ModelSource, fsdp: Fsdp) -> ModelSettings:
        return ModelSettings(
            source.folder, source.config_overrides, fsdp.fsdp_size, fsdp.reshard_after_forward, fsdp.cpu_offload
        )

    trainer, algorithm, optimizer = config.trainer, config.trainer.algorithm, config.trainer.policy.optimizer_config
    return LearnerSettings(
        policy=sharded(model, trainer.policy.fsdp_config),
        device=device,
        head=HeadSettings(
            config.generator.sampling_params.temperature, trainer.logits_chunk_bytes, has_plain_head(config, model)
        ),
        form="padded" if not packs(config, model) else "tree" if trainer.share_prefixes else "packed",
        sequence_ranks=trainer.policy.sequence_parallel_size,
        loss=LossSettings(
            clip_low=algorithm.eps_clip_low,
            clip_high=algorithm.eps_clip_high,
            clip_reference=algorithm.clip_reference,
            importance_cap=algorithm.tis_imp_ratio_cap if algorithm.use_tis else None,
            kl_coefficient=algorithm.kl_loss_coef if algorithm.use_kl_loss else 0.0,
            entropy_coefficient=algorithm.entropy_loss_coef if algorithm.use_entropy_loss else 0.0,
        ),
        betas=(optimizer.adam_betas[0], optimizer.adam_betas[1]),
        weight_decay=optimizer.weight_decay,
        max_grad_norm=optimizer.max_grad_norm,
        gradient_checkpointing=trainer.gradient_checkpointing,
        save_timeout_sec=trainer.timeouts.learner_sec,
        update_epochs=trainer.update_epochs_per_batch,
        forward_batch_size=trainer.micro_forward_batch_size_per_gpu,
        reference=sharded(model.reference or model, trainer.ref.fsdp_config) if config.uses_reference else None,
    )


class RankActor:
    holds_a_model = True

    def __init__(self, config: Config, model: ModelSource, layout: Layout, rank: int, log_file: Path) -> None:
        redirect_output(log_file)
        collect_less_often()
        self._config, self._model, self._layout, self._rank = config, model, layout, rank
        self._host = ray.util.get_node_ip_address()
        point_gloo_at(self._host)
        self._listener: socket.socket | None = None

    def open_rendezvous(self) -> tuple[str, int]:
        """On rank 0. The socket stays bound, so no other job can take its port."""
        self._listener = socket.create_server((self._host, 0), backlog=1024)
        return self._listener.getsockname()

    def visible_gpu(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def start(self, host: str, port: int) -> None:
        import torch
        import torch.distributed as dist

        from skyrl_core.learner.learner import Learner

        limits, ranks = self._config.trainer.timeouts, self._config.learner_ranks
        timeout = timedelta(seconds=max(limits.startup_sec, limits.learner_sec))
        listening = self._listener.detach() if self._listener else None
        store = dist.TCPStore(host, port, ranks, self._rank == 0, timeout, master_listen_fd=listening, use_libuv=False)
        if self._layout.device == "cuda":
            torch.cuda.set_device(0)  # Ray shows a rank only its own GPU
        backend = "nccl" if self._layout.device == "cuda" else "gloo"
        if backend == "nccl" and self._config.trainer.policy.fsdp_config.cpu_offload:
            backend = "cuda:nccl,cpu:gloo"  # the norm of offloaded gradients is reduced on the host
        dist.init_process_group(backend, store=store, rank=self._rank, world_size=ranks, timeout=timeout)
        self._learner = Learner(learner_settings(self._config, self._model, self._layout.device))
        self._prepare_to_send()

    def _prepare_to_send(self) -> None:
        """Imports vLLM, which takes a while, as the engines are still starting."""
        import torch

        from skyrl_core.weight_sync.sender import RoundedWeights, WeightSender

        layout = self._layout
        weights = RoundedWeights(dict(self._learner.model.named_parameters()), getattr(torch, layout.engine_dtype))
        self._sender = WeightSender(weights, layout.engine_size, layout.transport, self._host, self._rank)

    def connect(self, engines: Sequence[Any], alarm: Alarm) -> dict[str, tuple[int, ...]]:
        return self._sender.connect(engines, alarm)

    def train(self, mini_batches: list[RankPlan], lr: float, stop_file: Path) -> dict[str, float] | None:
        """None if the step was abandoned. That is asked for by a file, since no call gets through meanwhile."""
        from skyrl_core.learner.learner import StepAbandonedError
        from skyrl_core.learner.packing import Sample

        # Each file is read once, and only this rank's episodes are kept.
        group_at = lru_cache(maxsize=1)(read_group)
        planned = sorted((e for plan in mini_batches for batch in plan for e in batch), key=lambda e: e.path)
        samples = {
            e: Sample(
                group_at(Path(e.path)).episodes[e.index].branches,
                e.advantage,
                e.token_weight,
                e.kl_weight,
                e.entropy_weight,
            )
            for e in planned
        }
        loaded = [[[samples[e] for e in batch] for batch in plan] for plan in mini_batches]
        began = time.monotonic()
        try:
            metrics = self._learner.step(loaded, lr, lambda: self._rank == 0 and stop_file.exists())
        except StepAbandonedError:
            return None
        return metrics | self._learner.meter.take(time.monotonic() - began)

    def save(self, folder: Path) -> None:
        self._learner.state.save(folder)

    def load(self, folder: Path) -> None:
        self._learner.state.load(folder)

    def ping(self) -> None:
        self._learner.state.check()

    def logprobs(self, branches: list[Branch]) -> list[float]:
        from skyrl_core.learner.packing import Sample

        return self._learner.logprobs([Sample(branches, 0.0, 0.0)])

    def send_weights(self, version: int, alarm: Alarm) -> None:
        self._sender.send(version, alarm)

    def digests(self, stacks: list[tuple[list[str], int | None]]) -> list[list[str]]:
        return self._sender.digests(stacks)

    def export(self, folder: Path) -> None:
        """The folder appears only when it is whole."""
        partial = folder.with_name(f".{folder.name}.partial")
        if self._rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
        self._learner.export(partial)
        if self._rank == 0:
            self._model.tokenizer().save_pretrained(partial)
            replaced = folder.with_name(f".{folder.name}.replaced")  # a resumed run passes a step again
            shutil.rmtree(replaced, ignore_errors=True)
            if folder.exists():
                folder.rename(replaced)
            partial.rename(folder)
            shutil.rmtree(replaced, ignore_errors=True)
