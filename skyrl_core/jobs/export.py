"""Turns a checkpoint into a model's folder. It runs in this process, on the CPU, and needs no Ray."""

import copy
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from skyrl_core.config.load import change_config
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.models.run_template import save_for_serving
from skyrl_core.models.source import ModelSource, find_policy
from skyrl_core.process import stop_phoning_home
from skyrl_core.revisions import pinned
from skyrl_core.storage.checkpoints import Checkpoint, CheckpointStore, DamagedCheckpointError, read_checkpoint
from skyrl_core.storage.reader import RunReader
from skyrl_core.storage.run_files import CONFIG_FILE, checkpoints_root
from skyrl_core.training.inputs import CHAT_TEMPLATE, template_digest

_TEMPLATE_KEY = "custom_chat_template_chat_completion_path"


def is_checkpoint(path: Path) -> bool:
    """Says whether the folder is a checkpoint, whole or not, rather than a model's."""
    return (path / "state.json").exists() and not (path / "config.json").exists()


def find_checkpoint(path: Path) -> Checkpoint:
    """Reads and checks the checkpoint at `path`, or the newest usable one of the run there."""
    if (path / CONFIG_FILE).is_file():
        root = checkpoints_root(path, RunReader(path).config.get("trainer", {}).get("ckpt_path"))
        if latest := CheckpointStore(root).latest():
            return latest
        raise UserError(f"The run in {path} has no checkpoint in {root}")
    try:
        return read_checkpoint(path)
    except DamagedCheckpointError as error:
        raise UserError(f"{path} is neither a run's folder nor a usable global_step_N checkpoint: {error}") from None


def export_checkpoint(checkpoint: Checkpoint, output: Path, overrides: Sequence[str] = ()) -> None:
    """Writes what the run would have exported at that step. The folder appears only when it is whole.

    `overrides` change the run's config, as when its starting model has moved.
    """
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} exists already. Name a new folder, or an empty one.")
    stop_phoning_home()
    config = change_config(copy.deepcopy(checkpoint.state.config), overrides)
    config.sft.enabled = True  # so that nothing is asked of the model that only rollouts need
    model = _starting_model(config, checkpoint)
    if not any(_TEMPLATE_KEY in override for override in overrides):
        _refuse_other_template(checkpoint, model)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{output.name}.partial-", dir=output.parent) as scratch:
        partial = Path(scratch, "policy")
        _write(config, model, checkpoint, partial)
        partial.rename(output)


@contextmanager
def temporary_export(path: Path, parent: Path) -> Iterator[Path]:
    """Yields a whole model's folder, under `parent`, with the weights of the checkpoint at `path`."""
    checkpoint = find_checkpoint(path)
    parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=".export-", dir=parent))
    try:
        export_checkpoint(checkpoint, folder, ["trainer.policy.model.lora.export=merged"])
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _starting_model(config: Config, checkpoint: Checkpoint) -> ModelSource:
    """Finds the model that the run began with, which has the architecture, the tokeniser and the frozen weights."""
    state = checkpoint.state
    remedy = "If it has moved, give `skyrl-core export` its place in trainer.policy.model.path."
    try:
        with pinned(state.inputs.revisions if state.inputs else {}):
            model = find_policy(config, engine_size=1)
    except UserError as error:
        raise UserError(f"{checkpoint.folder} needs the model that its run began with. {error}. {remedy}") from None
    if model.fingerprint() != state.model:
        raise UserError(
            f"{checkpoint.folder} is of another model than {config.trainer.policy.model.path}, or of other "
            f"rope_scaling. {remedy}"
        )
    return model


def _refuse_other_template(checkpoint: Checkpoint, model: ModelSource) -> None:
    """An export is served with its template, so one that was edited since would prompt it as it was never trained."""
    inputs = checkpoint.state.inputs
    if inputs and inputs.rollouts[CHAT_TEMPLATE] != template_digest(model):
        raise UserError(
            f"The chat template has changed since {checkpoint.folder} was trained. Put it back, or give "
            f"`skyrl-core export` the one to use in generator.engine_init_kwargs.{_TEMPLATE_KEY}, or null."
        )


def _write(config: Config, model: ModelSource, checkpoint: Checkpoint, folder: Path) -> None:
    import torch

    from skyrl_core.learner.checkpoint_export import CheckpointedPolicy
    from skyrl_core.runtime.learner_settings import supervised_settings

    trainer = config.trainer
    settings = supervised_settings(config, model, "cpu")
    policy = CheckpointedPolicy(checkpoint.folder / "learner", settings.policy, settings.lora)
    policy.export(folder, getattr(torch, trainer.export_dtype), adapter_only=config.exports_only_adapter)
    save_for_serving(model.tokenizer(), model.stop_token_ids, folder)
