"""Decides what a run goes on from, before any actor starts."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.config.support import under
from skyrl_core.errors import UserError
from skyrl_core.tracking.checkpoints import Checkpoint, DamagedCheckpointError, read_checkpoint
from skyrl_core.tracking.run_folder import RunFolder
from skyrl_core.training.model_source import ModelSource
from skyrl_core.trajectory import Task

logger = logging.getLogger(__name__)

# fp32 weights and AdamW's two moments.
_BYTES_PER_PARAMETER = 12
# A change of these may leave a finished run something to do, or be a reason to refuse it.
_WORTH_A_LOOK = {"trainer.epochs", "trainer.max_steps", "trainer.resume_path", "trainer.policy.model.path"}
_OF_THE_STATE = "optimizer_config.optimizer optimizer_config.optimizer_kwargs.amsgrad"
_SHAPE_THE_STATE = [
    *under("trainer.policy", f"{_OF_THE_STATE} model.lora.rank model.lora.alpha model.lora.target_modules"),
    *under("trainer.critic", f"{_OF_THE_STATE} model.path"),
]
_ESTIMATOR = "trainer.algorithm.advantage_estimator"
_START_ANEW = "To go on from its weights, start a run of another name with an export as the model."


@dataclass(frozen=True)
class Start:
    model: str
    tasks: str
    """Fingerprints, both."""
    checkpoint: Checkpoint | None = None
    keeps_groups: bool = True
    """False where the finished groups were sampled from another distribution than the learner would assume."""


def is_finished(folder: RunFolder) -> bool:
    """Whether the folder holds a completed run that this config does not ask to lengthen."""
    if folder.earlier_status != "completed" or not folder.earlier_config:
        return False
    changes = _changes(folder.earlier_config, folder.config)
    if _WORTH_A_LOOK & changes.keys():
        return False
    _show(changes)
    return True


def find_start(config: Config, folder: RunFolder, model: ModelSource, tasks: Sequence[Task]) -> Start:
    fingerprints = model.fingerprint(), hashlib.sha256(repr([task.id for task in tasks]).encode()).hexdigest()[:16]
    checkpoint = _checkpoint(config, folder)
    if checkpoint is None:
        if folder.earlier_config:
            logger.warning("%s has no checkpoint yet, so the run starts again from step 0", folder.path)
            _show(_changes(folder.earlier_config, folder.config))
        return Start(*fingerprints)
    state, changes = checkpoint.state, _changes(checkpoint.state.config, folder.config)
    if state.model != fingerprints[0]:
        path = _flat(state.config)["trainer.policy.model.path"]
        raise UserError(
            f"The checkpoint {checkpoint.folder} is of another model, or other rope_scaling ({path} as it was then)"
        )
    critic_changed = len({_flat(each)[_ESTIMATOR] == "gae" for each in (state.config, folder.config)}) > 1
    for key in [key for key in _SHAPE_THE_STATE + [_ESTIMATOR] * critic_changed if key in changes]:
        raise UserError(
            f"The checkpoint {checkpoint.folder} does not hold the weights and optimiser state that this run needs "
            f"({key}: {changes[key]}). {_START_ANEW}"
        )
    if "sft.enabled" in changes:
        raise UserError(f"The checkpoint {checkpoint.folder} is of another kind of training. {_START_ANEW}")
    if state.tasks != fingerprints[1] or "trainer.seed" in changes:
        raise UserError(
            f"The checkpoint {checkpoint.folder} has other training tasks or another trainer.seed, so some tasks would "
            f"be repeated and others skipped. {_START_ANEW}"
        )
    if not folder.checkpoints.holds(checkpoint) and folder.checkpoints.steps():
        raise UserError(
            f"{folder.checkpoints.root} has checkpoints of its own by now. Set trainer.resume_mode=latest, "
            "or fork into another trainer.run_name."
        )
    logger.info("Resuming after step %d, from %s", state.step, checkpoint.folder)
    _show(changes)
    return Start(*fingerprints, checkpoint, not any(key.startswith("generator.sampling_params.") for key in changes))


def _checkpoint(config: Config, folder: RunFolder) -> Checkpoint | None:
    if config.trainer.resume_mode == "from_path":
        path = user_path(str(config.trainer.resume_path))
        try:
            return read_checkpoint(path)
        except DamagedCheckpointError as error:
            raise UserError(f"trainer.resume_path={path} is not a usable checkpoint: {error}") from None
    checkpoint = folder.checkpoints.latest()
    # With checkpoints off, starting over would replace the exports, which are all that such a run has.
    never_saved = folder.earlier_config and _flat(folder.earlier_config)["trainer.ckpt_interval"] <= 0
    if checkpoint is None and (folder.had_checkpoint or never_saved):
        raise UserError(
            f"{folder.checkpoints.root} has no checkpoint of the run in {folder.path}, which will not start over. "
            f"If it has any, set trainer.ckpt_path to where they are. {_START_ANEW}"
        )
    return checkpoint


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """A key that an earlier release lacked counts as changed only if it is not at its default."""
    before, after = _flat(Config().model_dump()) | _flat(old), _flat(new)
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return {key: f"{before.get(key)!r} -> {after.get(key)!r}" for key in keys}


def _show(changes: dict[str, str]) -> None:
    for key, change in changes.items():
        logger.warning("Changed: %s: %s", key, change)


def checkpoint_needs(config: Config, model: ModelSource) -> tuple[str, str | None]:
    """What checkpoints take, and a warning if the disk has less."""
    trained = model.trained_parameters + (model.critic or model).parameters * config.uses_critic
    trainer, size = config.trainer, trained * _BYTES_PER_PARAMETER / 1e9
    if trainer.ckpt_interval <= 0:
        return "Checkpoints: none, because trainer.ckpt_interval is not above 0", None
    keep = trainer.max_ckpts_to_keep
    disk, shards = size * (max(keep, 1) + 1), trainer.policy.fsdp_config.fsdp_size
    shards = config.learner_ranks if shards == -1 else min(shards, config.learner_ranks)
    memory = size / shards * trainer.placement.policy_num_gpus_per_node
    kept = f"{disk:.1f} GB of disk for {keep} and the next" if keep > 0 else "all kept"
    text = f"Checkpoints: {size:.1f} GB each, {kept}, and {memory:.1f} GB of each learner node's memory while saving"
    root = user_path(trainer.ckpt_path or config.experiments_dir)
    free = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free / 1e9
    return text, f"Checkpoints need {disk:.1f} GB, and {root} has {free:.1f} GB free" if free < disk else None
