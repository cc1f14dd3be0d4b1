"""Puts a run's newest export at the root of a Hub repository, in one commit."""

import logging
import re
from pathlib import Path

from skyrl_core.config.base import user_path
from skyrl_core.publishing.cards import model_card
from skyrl_core.publishing.hub import HubRepo
from skyrl_core.publishing.run import Run

logger = logging.getLogger(__name__)

# Of an earlier model in the repository. transformers might load them in place of the new ones.
_OLD_WEIGHTS = re.compile(r"(adapter_)?model[^/]*\.safetensors(\.index\.json)?|adapter_config\.json")


def newest_export(run: Run) -> tuple[int, Path] | None:
    """One beyond the run's step is from before a resume that went back."""
    root = user_path(run.config.trainer.export_path or run.path / "exports")
    folders = ((step, root / f"global_step_{step}" / "policy") for step in range(run.step, -1, -1))
    return next((export for export in folders if export[1].is_dir()), None)


def publish_model(run: Run) -> str | None:
    """Returns the model's URL, if there is an export."""
    trainer, export = run.config.trainer, newest_export(run)
    if not export or not trainer.hf_hub_repo_id:
        logger.info("Model: there is no export to upload")
        return None
    step, folder = export
    repo = HubRepo(trainer.hf_hub_repo_id, "model", private=trainer.hf_hub_private, revision=trainer.hf_hub_revision)
    files = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
    card, message = model_card(run, step), f"Step {step} of {run.name}"
    changed = repo.put(files, card, message, replaces=lambda name: bool(_OLD_WEIGHTS.fullmatch(name)))
    logger.info("Model: step %d %s %s", step, "at" if changed else "already at", repo.url)
    return repo.url
