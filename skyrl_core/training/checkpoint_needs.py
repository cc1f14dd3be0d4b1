"""Estimates the disk and the memory that a run's checkpoints and exports take."""

import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.models.source import ModelSource
from skyrl_core.placement.roles import training_roles

# fp32 weights and AdamW's two moments.
_BYTES_PER_PARAMETER = 12
# For an episode of which half is sampled, with the kept sets of top_k=20.
_BYTES_PER_WAITING_TOKEN = 43


class CheckpointNeeds(NamedTuple):
    """What checkpoints and exports take, in words, and a warning if the disk has less."""

    description: str
    shortage: str | None


def checkpoint_needs(config: Config, model: ModelSource, tasks: int, step: int = 0) -> CheckpointNeeds:
    """Estimates what a run of this many tasks still writes after `step`, and compares that with the free disk."""
    trainer = config.trainer
    checkpoints, checkpoints_gb = _checkpoints(config, model)
    exports, exports_gb = _exports(config, model, tasks, step)
    needed: dict[int, float] = defaultdict(float)
    shortage = None
    for folder, size in ((trainer.ckpt_path, checkpoints_gb), (trainer.export_path, exports_gb)):
        root = user_path(folder or config.experiments_dir)
        existing = _nearest_existing(root)
        disk = existing.stat().st_dev
        needed[disk] += size
        if (free := shutil.disk_usage(existing).free / 1e9) < needed[disk]:
            shortage = f"Checkpoints and exports need {needed[disk]:.1f} GB, and {root} has {free:.1f} GB free"
    return CheckpointNeeds(f"{checkpoints}\n{exports}", shortage)


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _exports(config: Config, model: ModelSource, tasks: int, step: int) -> tuple[str, float]:
    """Describes the exports, all of which stay, and returns their GB."""
    trainer = config.trainer
    steps = tasks * trainer.epochs // trainer.train_batch_size
    steps = min(steps, trainer.max_steps or steps)
    count = 1 + trainer.keep_best_export
    if (interval := trainer.hf_save_interval) > 0:
        count += max((steps - 1) // interval - step // interval, 0)
    if config.exports_only_adapter:
        size = model.adapter_parameters * 4 / 1e9
    else:
        size = model.parameters * config.export_bytes_per_weight / 1e9
    return f"Exports: {size:.1f} GB each, {count * size:.1f} GB of disk for {count}", count * size


def _checkpoints(config: Config, model: ModelSource) -> tuple[str, float]:
    """Describes the checkpoints, and returns the GB of those that are on the disk at once."""
    trainer = config.trainer
    if trainer.ckpt_interval <= 0:
        return "Checkpoints: none, because trainer.ckpt_interval is not above 0", 0
    roles = training_roles(config)
    parameters = model.trained_parameters
    if roles.learner and roles.learner.has_critic:
        parameters += (model.critic or model).parameters
    size = parameters * _BYTES_PER_PARAMETER / 1e9
    keep = trainer.max_ckpts_to_keep
    disk = size * (max(keep, 1) + 1)
    memory = size / trainer.policy_mesh.shards(roles.ranks) * roles.ranks_per_node
    kept = f"{disk:.1f} GB of disk for {keep} and the next" if keep > 0 else "all kept"
    text = f"Checkpoints: {size:.1f} GB each, {kept}, and {memory:.1f} GB of each learner node's memory while saving"
    if roles.rollout_workers:
        groups = (config.max_staleness + 1) * trainer.train_batch_size
        waiting = groups * config.generator.n_samples_per_prompt * model.context_window * _BYTES_PER_WAITING_TOKEN / 1e9
        text += f"; waiting groups add up to {waiting:.1f} GB to each, if every episode fills its window"
    if trainer.kept_batches.last or trainer.kept_batches.spikes:
        text += f"; batches that are kept for a replay take at most {trainer.kept_batches.max_gb:g} GB"
    return text, disk
